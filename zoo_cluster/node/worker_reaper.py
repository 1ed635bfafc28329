"""The parent of one Ray worker: when the worker ends, so does all that it started.

It is a subreaper already, and there is one per worker, so it loads as little as it can.
"""

import os


def main(worker_pid: int, journal: str) -> None:
    try:
        while (ended := os.wait())[0] != worker_pid:
            pass
        _note_exit(journal, os.waitstatus_to_exitcode(ended[1]))
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:  # the worker left nothing behind
        return
    except KeyboardInterrupt:  # the signal that our parent's death sends
        pass
    from .linux import procs

    procs.kill_descendants()
    procs.reap()


def _note_exit(journal: str, exit_code: int) -> None:
    """Does what `worker_journal.append` does, without its imports."""
    try:
        os.write(os.open(journal, os.O_WRONLY | os.O_APPEND), b'{"exit_code": %d}\n' % exit_code)
    except OSError:  # the worker has run no task
        return
