"""The parent of one Ray worker: when the worker ends, so does all that it started.

It is a subreaper already, and there is one per worker, so it loads as little as it can.
"""

import os


def main(worker_pid: int) -> None:
    try:
        while os.wait()[0] != worker_pid:
            pass
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:  # the worker left nothing behind
        return
    except KeyboardInterrupt:  # the signal that our parent's death sends
        pass
    from .linux import procs

    procs.kill_descendants()
    procs.reap()
