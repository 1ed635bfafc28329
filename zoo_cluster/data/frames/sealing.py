"""Encrypts blocks, where Spark encrypts what it writes to executors' disks. Spark's tasks and Ray's both run it.

A block is sealed by the task that makes it, and opened by the one that reads it. So a store holds only ciphertext. The
key is made in the user's process, and travels with the tasks' code and arguments, which reach no disk in plain text.

A sealed block is a nonce, the block under AES-256-GCM, and the tag.
"""

import io
import os
from typing import Any

from ...wire.errors import ClusterError

KEY_BYTES = 32
NONCE_BYTES = 12
TAG_BYTES = 16
_CHUNK_BYTES = 2**24
_SLACK_BYTES = 15  # older releases of `cryptography` want room for one more block of AES


def _cipher(key: bytes, nonce: bytes) -> Any:
    try:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    except ImportError as error:
        raise ClusterError(
            f"With spark.io.encryption.enabled the executors need the library cryptography ({error}). "
            "Install it there, or leave the setting environment at auto."
        ) from None
    return Cipher(algorithms.AES(key), modes.GCM(nonce))


class SealingWriter(io.RawIOBase):
    """Writes to `sink`, which it leaves open."""

    def __init__(self, sink: Any, key: bytes) -> None:
        nonce = os.urandom(NONCE_BYTES)
        self._encryptor = _cipher(key, nonce).encryptor()
        self._sink = sink
        sink.write(nonce)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _CHUNK_BYTES):
            self._sink.write(self._encryptor.update(view[start : start + _CHUNK_BYTES]))
        return len(view)

    def finish(self) -> None:
        self._sink.write(self._encryptor.finalize() + self._encryptor.tag)


def unseal(sealed: Any, key: bytes) -> Any:
    """Returns an Arrow buffer. Raises OSError for a copy that is damaged, so that the caller tries another."""
    import pyarrow as pa

    view = memoryview(sealed).cast("B")
    if len(view) < NONCE_BYTES + TAG_BYTES:
        raise OSError("the block is cut short")
    decryptor = _cipher(key, bytes(view[:NONCE_BYTES])).decryptor()
    from cryptography.exceptions import InvalidTag

    body = view[NONCE_BYTES:-TAG_BYTES]
    block = pa.allocate_buffer(len(body) + _SLACK_BYTES)
    target = memoryview(block).cast("B")
    for start in range(0, len(body), _CHUNK_BYTES):
        decryptor.update_into(body[start : start + _CHUNK_BYTES], target[start:])
    try:
        decryptor.finalize_with_tag(bytes(view[-TAG_BYTES:]))
    except InvalidTag:
        raise OSError("the block is damaged") from None
    return block.slice(0, len(body))
