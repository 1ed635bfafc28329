"""Adds bytecode to the installed pyspark.zip, from which Spark's Python workers import. Each compiles it otherwise.

It changes the environment, which benchmarks share. So only CI does it.
"""

import importlib.util
import marshal
import shutil
from pathlib import Path
from zipfile import ZipFile

UNCHECKED_HEADER = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + bytes(8)
ARCHIVE = Path(importlib.util.find_spec("pyspark").origin).parent / "python/lib/pyspark.zip"

with ZipFile(ARCHIVE) as archive:
    names = archive.namelist()
if "pyspark/__init__.pyc" not in names:
    draft = shutil.copy(ARCHIVE, f"{ARCHIVE}.new")  # the archive may be a hard link into uv's cache
    with ZipFile(draft, "a") as archive:
        for name in names:
            if name.endswith(".py") and "/tests/" not in name:
                code = compile(archive.read(name), f"{ARCHIVE}/{name}", "exec", dont_inherit=True)
                archive.writestr(f"{name}c", UNCHECKED_HEADER + marshal.dumps(code))
    Path(draft).replace(ARCHIVE)
