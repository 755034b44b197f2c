"""Detecting that a file has changed, without reading it."""

from collections.abc import Hashable
from pathlib import Path


def get_file_signature(path: Path) -> Hashable | None:
    """Return a cache key that changes when the file is written or replaced, or None if there is no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):  # reading the file reports the cause
        return None
    return path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
