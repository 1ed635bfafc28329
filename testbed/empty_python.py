"""Makes a Python for executors that has no library, and cannot see the driver's. The lab runs it with the driver's.

    python empty_python.py FOLDER [PYTHON]

FOLDER gets an empty `venv`, and two commands. `hide COMMAND...` covers this environment, HOME and the working folder,
but for what Spark cannot run without, and PYTHON. `python` is the venv's, hidden in a mount namespace of its own.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HIDE = """#!/bin/bash
set -e
export PATH={venv}/bin:$PATH:/usr/bin:/bin
kept=({kept})
# A descriptor still leads to a folder once that is covered.
for folder in "${{kept[@]}}"; do exec {{descriptor}}<"$folder" && descriptors+=($descriptor); done
for folder in {hidden}; do [[ ! -d $folder ]] || mount -t tmpfs tmpfs "$folder"; done
for index in "${{!kept[@]}}"; do
  descriptor=${{descriptors[index]}}
  mkdir -p "${{kept[index]}}"
  mount --no-canonicalize --bind "/proc/self/fd/$descriptor" "${{kept[index]}}"
  exec {{descriptor}}<&-
done
exec "$@"
"""


def main(folder, host_python=None):
    folder = Path(folder)
    base = os.path.realpath(sys.executable)  # Python 3.10 would link the new venv to this one
    subprocess.run([base, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    hidden = {Path.home(), Path.cwd()} - {Path("/"), Path("/tmp"), Path("/var/tmp")}
    needed = {Path(sys.base_prefix), Path(__file__).resolve().parent}  # the latter has the script for fake GPUs
    if host_python:
        needed |= {Path(host_python).absolute().parents[1], Path(host_python).resolve().parents[1]}
    if sys.prefix != sys.base_prefix or host_python:
        hidden.add(Path(sys.prefix))
        needed.discard(Path(sys.prefix))
    if pyspark := importlib.util.find_spec("pyspark"):
        needed.add(Path(pyspark.origin).parent)
    if java := os.environ.get("JAVA_HOME") or shutil.which("java"):
        needed.add(Path(java) if os.path.isdir(java) else Path(java).resolve().parents[1])
    kept = sorted(each for each in needed if any(each.is_relative_to(cover) for cover in hidden))
    scripts = {
        "hide": HIDE.format(
            venv=folder / "venv", kept=shlex.join(map(str, kept)), hidden=shlex.join(map(str, sorted(hidden)))
        ),
        "python": f'#!/bin/bash\nexec /usr/bin/unshare --mount {folder}/hide {folder}/venv/bin/python "$@"\n',
    }
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


if __name__ == "__main__":
    main(*sys.argv[1:])
