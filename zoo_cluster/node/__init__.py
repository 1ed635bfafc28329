"""Shipped to every node: the agent, and all that it starts. Until Ray is there, it has only the standard library.

Spark task                 task.py, executor.py
  guard                    entry.py, linux/guard.py
    agent                  supervisor.py, node.py
      fork server          forkserver.py
        Ray runner         ray_runner.py, with Ray's GCS and raylet below it
        hook runner        hook.py
        Ray's tools        tools/
        worker reaper      worker_reaper.py
          Ray worker       ray/worker.py
"""
