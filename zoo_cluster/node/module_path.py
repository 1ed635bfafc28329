"""The PYTHONPATH with which a node imports what its Spark task, or the driver, would import. That process runs this.

Python puts PYTHONPATH before site-packages. So it is the place for what is before them here: py-files, a PEX's wheels,
pyspark.zip. A folder that comes after them would move to the front, and could hide a newer library there.
"""

import os
import pkgutil
import site
import subprocess
import sys
import sysconfig
from importlib.machinery import PathFinder

_PRINT_PATH = "import os,sys;sys.stdout.buffer.write(os.fsencode('\\0'.join(['',*sys.path,''])))"


def for_new_interpreter() -> str:
    site_folders = _site_folders()
    entries = _entries()
    first_site = next((index for index, entry in enumerate(entries) if entry in site_folders), len(entries))
    early = entries[:first_site]
    late = entries[first_site:]
    if site_folders.issuperset(late):
        return os.pathsep.join(early)
    found_anyway = site_folders | _path_of_new_interpreter(early)  # with the folders that .pth files name
    appended = [entry for entry in late if entry not in found_anyway]
    if any(_would_hide(entry, late[: late.index(entry)]) for entry in appended):
        # Only if need be, because site-packages then also come before the virtualenv of a runtime_env.
        return os.pathsep.join(entries)
    return os.pathsep.join(early + appended)


def _entries() -> list[str]:
    """Returns the usable entries of `sys.path`, without the standard library's."""
    standard = {sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")}
    standard |= {os.path.join(folder, "lib-dynload") for folder in standard}
    entries = [os.path.abspath(entry) for entry in sys.path if not entry.endswith(".jar")]
    return [entry for entry in dict.fromkeys(entries) if entry not in standard and os.path.exists(entry)]


def _site_folders() -> set[str]:
    own = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages()}
    return own.union(site.getsitepackages())


def _path_of_new_interpreter(python_path: list[str]) -> set[str]:
    """Asks one, because a .pth file may run code. The separators keep apart whatever that code prints."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(python_path)}
    ended = subprocess.run([sys.executable, "-c", _PRINT_PATH], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    return set(os.fsdecode(ended.stdout).split("\0"))


def _would_hide(folder: str, earlier_folders: list[str]) -> bool:
    return any(PathFinder.find_spec(module.name, earlier_folders) for module in pkgutil.iter_modules([folder]))
