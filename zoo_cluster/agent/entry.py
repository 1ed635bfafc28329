"""From a new interpreter to a detached guard with an agent under it."""

import os
import resource
import signal

from ..model.messages import Plan, Seat
from ..system import host, procs
from ..system.guard import guard
from ..system.home import Home
from .supervisor import Supervisor


def main(archive: bytes, argument: tuple[Plan, Seat]) -> None:
    # No setsid: YARN finds an orphan by its session. A group of its own is enough to miss Spark's signals.
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    host.raise_limit(resource.RLIMIT_AS)
    if os.fork():
        os._exit(0)
    home, trouble = None, None
    try:
        home = Home.create()
    except OSError as error:
        trouble = str(error)  # the agent still runs, to tell the driver
    nothing = os.open(os.devnull, os.O_RDWR)
    output = os.open(home.file("node.log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) if home else nothing
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.closerange(3, 64)
    keeper = procs.identity(os.getpid())  # now: by the time the agent asks, its parent may be another
    clean_up = home.remove if home else lambda: None
    guard(lambda: Supervisor(archive, *argument, home, trouble, keeper).run(), clean_up, argument[0]["lease"])
