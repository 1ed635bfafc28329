"""Lets a file system upload a checkpoint by itself.

Ray calls pyarrow.fs.copy_files. With a file system in Python, that copies each chunk twice, sends nothing while it
reads, and ignores an error from `close`.
"""

import functools
import os
from typing import Any

import pyarrow.fs

from ..node.ray import patches


@functools.cache
def divert_to(handler_class: Any) -> None:
    """Has that class's `upload` copy local files to its file systems. Every other copy stays PyArrow's."""
    if not patches.CHECKPOINT_UPLOAD.available():
        return
    plain_copy_files = pyarrow.fs.copy_files

    @functools.wraps(plain_copy_files)
    def copy_files(
        source: Any, destination: Any, source_filesystem: Any = None, destination_filesystem: Any = None, **options: Any
    ) -> None:
        handler: Any = getattr(destination_filesystem, "handler", None)
        is_local = source_filesystem is None or isinstance(source_filesystem, pyarrow.fs.LocalFileSystem)
        if isinstance(handler, handler_class) and is_local and os.path.exists(source):
            handler.upload(os.path.abspath(source), os.fspath(destination))
        else:
            plain_copy_files(source, destination, source_filesystem, destination_filesystem, **options)

    pyarrow.fs.copy_files = copy_files
