"""A *parcel* is a set of files that goes to a node as one: a library, a package of own code, or an added file.

On a stream it is a payload with the list of its entries, then the files' bytes back to back in payloads of any size,
and then the SHA-256 of all that. `tarfile` would take five times as long for the thousands of small files in a library.
Files keep their times, so the bytecode that comes with them stays valid.

On a node a parcel is a folder with its files, its list and its digest. So a node can pass it on as it has got it.
"""

import errno
import hashlib
import io
import json
import mmap
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..wire.codec import ProtocolError
from ..wire.messages.environment import Digest
from ..wire.stream import CHUNK_BYTES, Payload, Stream

FILES = "files"
_LIST = "list.json"
_DIGEST = "sha256"


class Entry(NamedTuple):
    """A file, a folder or a symbolic link. It is a tuple because a parcel may have a million."""

    name: str  # its path in the parcel
    mode: int
    size: int = 0
    mtime_ns: int = 0
    target: str = ""  # of a link


class Edited(NamedTuple):
    """A file that is sent with other bytes in some places."""

    path: str
    edit: Callable[[mmap.mmap], None]  # changes a private mapping of it


Contents = dict[Entry, str | Edited]  # with the path from which each is read


def entry_of(name: str, status: os.stat_result) -> Entry:
    if stat.S_ISDIR(status.st_mode):
        return Entry(name, stat.S_IFDIR)
    return Entry(name, status.st_mode, status.st_size, status.st_mtime_ns)


def size_of(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def key_of(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]


# Sending.


def send(stream: Stream, contents: Contents, known_digest: str | None = None) -> None:
    """Raises, also in the receiver, if a file is no longer as its entry says."""
    listing = json.dumps(list(contents)).encode()
    digest = hashlib.sha256(listing)
    stream.send_payload(listing)
    for chunk in _chunks(contents):
        if known_digest is None:
            digest.update(chunk)
        stream.send_payload(chunk)
    stream.send(Digest(known_digest or digest.hexdigest()))


def send_stored(stream: Stream, folder: str) -> None:
    """Sends the source's digest, so the receiver also finds what has happened to the files on this disk."""
    contents: Contents = {entry: os.path.join(folder, FILES, entry.name) for entry in read_entries(folder)}
    with open(os.path.join(folder, _DIGEST)) as file:
        send(stream, contents, file.read())


def _chunks(contents: Contents) -> Iterator[memoryview]:
    """Gathers small files. Each chunk is valid only until the next."""
    buffer = memoryview(bytearray(CHUNK_BYTES))
    filled = 0
    for entry, origin in contents.items():
        if not entry.size:
            continue
        with _reading(entry, origin) as read_into:
            remaining = entry.size
            while remaining and (count := read_into(buffer[filled : filled + remaining])):
                remaining -= count
                filled += count
                if filled == CHUNK_BYTES:
                    yield buffer
                    filled = 0
    yield buffer[:filled]


@contextmanager
def _reading(entry: Entry, origin: str | Edited) -> Iterator[Callable[[memoryview], int]]:
    path = origin if isinstance(origin, str) else origin.path
    with open(path, "rb", buffering=0) as file:
        if isinstance(origin, str):
            yield file.readinto
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as content:
                origin.edit(content)
                yield lambda buffer: io.BytesIO(content.read(len(buffer))).readinto(buffer)
        _require_unchanged(entry, path, os.fstat(file.fileno()))


def _require_unchanged(entry: Entry, path: str, status: os.stat_result) -> None:
    if (status.st_size, status.st_mtime_ns) != (entry.size, entry.mtime_ns):
        raise OSError(errno.ESTALE, "This file has changed since it was offered to the nodes", path)


# Receiving.


def receive(stream: Stream, folder: str, on_progress: Callable[[int], None]) -> None:
    """Fills a new folder. After an error that holds a part, and the caller must remove it."""
    listing = bytearray(stream.receive(Payload).size)
    stream.read_into(listing)
    entries = [Entry(*fields) for fields in json.loads(listing)]
    digest = hashlib.sha256(listing)
    writer = _write_files(_make_empty(folder), entries)
    next(writer)
    received = 0
    try:
        while isinstance(item := stream.receive(Payload | Digest), Payload):
            for chunk in stream.read_chunks(item):
                digest.update(chunk)
                writer.send(chunk)
            received += item.size
            on_progress(received)
    finally:
        writer.close()
    if item.sha256 != digest.hexdigest() or received != size_of(entries):
        raise ProtocolError("what has arrived does not match its checksum")
    with open(os.path.join(folder, _LIST), "wb") as list_file, open(os.path.join(folder, _DIGEST), "w") as digest_file:
        list_file.write(listing)
        digest_file.write(item.sha256)


def _write_files(root: str, entries: list[Entry]) -> Generator[None, memoryview, None]:
    """Takes the bytes in chunks."""
    chunk = memoryview(b"")
    for entry, path in _making_folders(root, entries):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 | entry.mode & 0o100)
        try:
            remaining = entry.size
            while remaining:
                chunk = chunk or (yield)
                count = os.write(descriptor, chunk[:remaining])
                remaining -= count
                chunk = chunk[count:]
            os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
        finally:
            os.close(descriptor)
    while True:
        yield


def _making_folders(root: str, entries: list[Entry]) -> Iterator[tuple[Entry, str]]:
    """Yields each file with its path below `root`, and makes all else. Links come last, so nothing follows one."""
    made = {root}
    for entry in sorted(entries, key=lambda entry: bool(entry.target)):
        if os.path.isabs(entry.name) or os.pardir in entry.name.split("/"):
            raise ProtocolError(f"{entry.name} is outside its parcel")
        path = f"{root}/{entry.name}"
        _make_folder(path if stat.S_ISDIR(entry.mode) else path.rpartition("/")[0], made)
        if entry.target:
            if not os.path.lexists(path):
                os.symlink(entry.target, path)
        elif not stat.S_ISDIR(entry.mode):
            yield entry, path


def _make_folder(path: str, made: set[str]) -> None:
    """Unlike `makedirs` it stops at the root, so it cannot bring back a depot that is being removed."""
    if path not in made:
        _make_folder(path.rpartition("/")[0], made)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        made.add(path)


def _make_empty(folder: str) -> str:
    """Returns the place for the files."""
    os.mkdir(folder, 0o700)
    os.mkdir(os.path.join(folder, FILES), 0o700)
    return os.path.join(folder, FILES)


# On one disk.


def read_entries(folder: str) -> list[Entry]:
    with open(os.path.join(folder, _LIST), "rb") as file:
        return [Entry(*fields) for fields in json.load(file)]


def link_files(folder: str, root: str) -> None:
    """Makes a stored parcel's files appear below `root` too, in place of any that are there. That takes no space."""
    for entry, path in _making_folders(root, read_entries(folder)):
        original = f"{folder}/{FILES}/{entry.name}"
        try:
            os.link(original, path)
        except FileExistsError:
            if not os.path.samefile(original, path):
                os.link(original, f"{path}.new")
                os.replace(f"{path}.new", path)


def move_files(folder: str, root: str) -> None:
    """Moves a stored parcel's files below `root`, where it finds them from then on. A new folder moves in one step."""
    files = os.path.join(folder, FILES)
    _merge(files, root)
    os.symlink(root, files)


def _merge(source: str, target: str) -> None:
    for entry in list(os.scandir(source)):
        path = os.path.join(target, entry.name)
        try:
            os.replace(entry.path, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            _merge(entry.path, path)
    os.rmdir(source)


def clone(folder: str, new_folder: str) -> None:
    """Shares a parcel that another depot on this disk has."""
    link_files(folder, _make_empty(new_folder))
    for entry in read_entries(folder):
        if entry.size:
            path = f"{new_folder}/{FILES}/{entry.name}"
            _require_unchanged(entry, path, os.stat(path))
    for name in (_LIST, _DIGEST):
        os.link(os.path.join(folder, name), os.path.join(new_folder, name))
