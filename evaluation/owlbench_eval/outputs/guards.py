"""The lock, input validation and errors that output files and output directories share."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from owlbench._internal.text import format_list
from owlbench.errors import InvalidInputError, Parameter
from owlbench.vocabulary import Vocabulary


class InputFiles:
    """The files that a command reads, compared by inode. Items that are not existing paths are ignored."""

    def __init__(self, sources: Iterable[object]) -> None:
        self._sources = sources

    def __contains__(self, path: Path) -> bool:
        return os.path.lexists(path) and _get_file_id(path.lstat()) in self._file_ids

    @cached_property
    def _file_ids(self) -> set[int]:
        file_ids = set()
        for source in self._sources:
            if isinstance(source, str | os.PathLike):
                with suppress(OSError, ValueError):
                    file_ids.add(_get_file_id(os.lstat(source)))
                    file_ids.add(_get_file_id(Path(source).stat()))
        return file_ids

    def validate_target(self, path: Path) -> None:
        """Raise InvalidInputError if `path` is an input or a directory, regardless of `overwrite`."""
        if path.is_dir():
            raise InvalidInputError(f"the output file {path} is a directory; choose another output path")
        if path in self:
            raise InvalidInputError(f"this run would replace its input {path}; choose another output path")


def list_example_images(*vocabularies: Vocabulary) -> list[Path | bytes]:
    """Return the images of all examples, which are inputs that no output may replace."""
    groups = (examples for vocabulary in vocabularies for examples in vocabulary.examples.values())
    return [example.image for examples in groups for example in examples]


def make_conflict_error(paths: Sequence[Path]) -> InvalidInputError:
    pronoun = "it" if len(paths) == 1 else "them"
    return InvalidInputError(
        f"this run would replace {format_list(paths)}, which owlbench did not write or which changed since; "
        f"choose another output path, move {pronoun} away, or set ",
        Parameter("overwrite"),
    )


def validate_directory(directory: Path) -> None:
    """Raise InvalidInputError unless `directory` is writable, or can be created."""
    existing_path = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing_path.is_dir():
        raise InvalidInputError(
            f"{existing_path} is not a directory; move it away, or choose another output path"
        )
    if not os.access(existing_path, os.W_OK):
        raise InvalidInputError(f"no write permission for {existing_path}; choose another output path")


@contextmanager
def lock_output(output_path: Path, lock_path: Path) -> Iterator[None]:
    """Acquire `lock_path`, creating its directory. Raises InvalidInputError if it is already locked.

    The operating system releases the lock if the process is killed.
    """
    validate_directory(lock_path.parent)
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except Timeout:
        raise InvalidInputError(
            f"another run is writing to {output_path}; wait for it, or choose another output path"
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot unlink an open file; there, filelock does on release
                lock_path.unlink()


def _get_file_id(status: os.stat_result) -> int:
    return status.st_ino << 64 | status.st_dev
