"""Size-limited file reads, atomic writes and directory walking."""

import os
import shutil
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from owlbench.errors import InvalidInputError

StrPath = str | os.PathLike[str]
OUTPUT_MARKER = ".owlbench-output"  # marks a directory that contains owlbench's outputs, and no inputs
PARTIAL_FILE_PATTERN = r"\.[0-9a-f]{32}\.partial"  # the name of `open_atomic`'s temporary file


def read_bytes(path: StrPath, limit: int | None = None) -> bytes:
    """Return a file's content. Raise InvalidInputError if it is unreadable or over `limit` bytes."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if limit is None:
                return file.read()
            # A pipe or device reports a size of 0, so it is read up to the limit.
            data = file.read(size or limit + 1) if size <= limit else b""
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:  # a null character in `path`
        raise InvalidInputError(f"cannot read {str(path)!r}: {error}") from error
    if max(size, len(data)) > limit:
        raise InvalidInputError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    return data


def read_text(path: StrPath, limit: int | None = None) -> str:
    """Return a UTF-8 file's text without its byte-order mark, or raise InvalidInputError."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def copy_mode(source: Path, destination: Path) -> None:
    """Copy the permissions of `source` to `destination`, if `source` exists and the file system has any."""
    with suppress(OSError):
        shutil.copymode(source, destination)


@contextmanager
def open_atomic(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, with the same permissions, if the block succeeds.

    `durable=False` skips the fsync, for caches that detect corrupt entries.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial_path.open("xb") as file:
            copy_mode(path, partial_path)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str) -> None:
    """Write `content` to `path`. A crash or a full disk leaves the previous file unchanged."""
    with open_atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def walk_files(
    directory: Path,
    suffixes: Container[str],
    is_excluded: Callable[[Path], bool] = lambda _: False,
    visited: set[Path] | None = None,
) -> Iterator[str]:
    """Yield the relative POSIX names of the files below `directory` with one of the lower-case `suffixes`.

    The order is depth-first by name. Hidden entries, pipes and devices are skipped, as are subdirectories
    that `is_excluded` or that are in `visited`, the resolved directories walked so far, which stops symbolic
    link cycles. A broken link is yielded, so that reading it reports the error.
    """
    visited = set() if visited is None else visited
    visited.add(directory.resolve())
    with os.scandir(directory) as scan:
        entries = sorted(
            (entry.name, entry.is_dir())
            for entry in scan
            if not entry.name.startswith(".")
            and (entry.is_file() or entry.is_dir() or not Path(entry).exists())
        )
    for name, is_directory in entries:
        if not is_directory:
            if name[name.rfind(".") :].lower() in suffixes:
                yield name
        elif not is_excluded(path := directory / name) and path.resolve() not in visited:
            yield from (
                f"{name}/{relative_name}"
                for relative_name in walk_files(path, suffixes, is_excluded, visited)
            )
