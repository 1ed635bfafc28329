"""A node's log files: read in bounded pieces, and kept from growing without end."""

import os
from contextlib import suppress

from ..system.home import Home

OUTPUT = "node.log"
FIRST = (OUTPUT, "raylet.err", "gcs_server.err", "raylet.out", "gcs_server.out")
OUTPUT_LIMIT = 4 * 2**20
FOLDER_LIMIT, FILE_COUNT_LIMIT = 512 * 2**20, 4000


class Logs:
    def __init__(self, home: Home) -> None:
        self._output, self._folder = home.file(OUTPUT), home.file("ray/session_latest/logs")

    def _files(self) -> list[tuple[str, str, os.stat_result]]:
        """Those that explain a failure first, then the newest."""
        paths = {OUTPUT: self._output}
        for sub in ("", "old"):
            with suppress(OSError):
                paths |= {entry.name: entry.path for entry in os.scandir(f"{self._folder}/{sub}") if entry.is_file()}
        found = []
        for name, path in paths.items():
            with suppress(OSError):
                found.append((name, path, os.stat(path)))
        return sorted(found, key=lambda f: (FIRST.index(f[0]) if f[0] in FIRST else len(FIRST), -f[2].st_mtime))

    def read(self, cursor: dict[str, int], each: int, total: int, only: tuple[str, ...] = ("",)) -> dict[str, str]:
        """The end of what is new since `cursor`, which is moved on. `only` holds prefixes of names."""
        texts = {}
        for name, path, status in self._files():
            size, seen = status.st_size, cursor.get(name, 0)
            if size == seen or total <= 0 or not name.startswith(only):
                continue
            start = max(seen if seen < size else 0, size - min(each, total))
            with suppress(OSError), open(path, "rb") as file:
                data = os.pread(file.fileno(), size - start, start)
                cursor[name], total = size, total - len(data) - len(name)
                cut = start > (seen if seen < size else 0)
                texts[name] = ("[...]\n" if cut else "") + data.decode(errors="replace")
        return texts

    def trim(self) -> None:
        """Ray rotates each file, but keeps those of every worker that ever ran."""
        with suppress(OSError), open(self._output, "r+b") as file:
            if os.fstat(file.fileno()).st_size > OUTPUT_LIMIT:
                file.seek(-OUTPUT_LIMIT // 4, os.SEEK_END)
                rest = file.read()
                file.truncate(0)
                os.pwrite(file.fileno(), rest, 0)
        size = 0
        for count, (name, path, status) in enumerate(self._files()):
            size += status.st_size
            pid = name.partition(".")[0].replace("_", "-").rpartition("-")[2]
            in_use = not pid.isdigit() or os.path.exists(f"/proc/{pid}")
            if (size > FOLDER_LIMIT or count > FILE_COUNT_LIMIT) and not in_use:
                with suppress(OSError):
                    os.unlink(path)
