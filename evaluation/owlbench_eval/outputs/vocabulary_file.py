"""An output vocabulary file. It has no directory of its own, so its last line holds its checksum."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import xxhash

from owlbench._internal.files import StrPath, read_text, write_atomic
from owlbench.errors import InvalidInputError, Parameter
from owlbench.vocabulary import Vocabulary
from owlbench.vocabulary.file import format_vocabulary
from owlbench_eval.outputs.guards import InputFiles, lock_output, make_conflict_error
from owlbench_eval.progress import logger

_CHECKSUM_PREFIX = "# owlbench tune replaces this file only while it matches this checksum: "


@contextmanager
def open_vocabulary_file(
    path: StrPath, *, inputs: Iterable[object] = (), overwrite: bool = False, parameter: str = "out"
) -> Iterator[Callable[[Vocabulary], None]]:
    """Lock and validate `path`, and yield a function that writes it. Non-path `inputs` are ignored."""
    file = Path(path)
    if file.is_dir():
        raise InvalidInputError(
            Parameter(parameter), f" {file} is a directory; name a file, such as {file / 'tuned.yaml'}"
        )
    InputFiles(inputs).validate_target(file)
    with lock_output(file, file.with_name(f".{file.name}.lock")):
        if os.path.lexists(file) and not overwrite and not _is_replaceable(file):
            raise make_conflict_error([file])
        written = b""

        def write_vocabulary(vocabulary: Vocabulary) -> None:
            nonlocal written
            written = _write_vocabulary(file, vocabulary, written)

        yield write_vocabulary


def _write_vocabulary(path: Path, vocabulary: Vocabulary, interim_content: bytes) -> bytes:
    """Write `vocabulary`, and return its bytes. Back up all but `interim_content` as `NAME.previous-N`."""
    content = _append_checksum(format_vocabulary(vocabulary), path).encode()
    if path.is_file() and path.read_bytes() not in (b"", content, interim_content):
        candidates = (path.with_name(f"{path.name}.previous-{number}") for number in count(1))
        backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        shutil.copy2(path, backup_path)
        logger.info("The previous vocabulary is backed up as %s", backup_path)
    write_atomic(path, content)
    return content


def _append_checksum(text: str, path: Path) -> str:
    """Return `text` with a checksum line. It covers the file name, so that a renamed copy is protected."""
    return f"{text}{_CHECKSUM_PREFIX}{xxhash.xxh3_64_hexdigest(os.fsencode(path.name) + text.encode())}\n"


def _is_replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        text = read_text(path)
        if not text or text == _append_checksum(text.rpartition(_CHECKSUM_PREFIX)[0], path):
            return True
        # Version 0.1 wrote no checksum. Only `tune` writes `fitted_on`, and a backup is kept.
        vocabulary = Vocabulary.load(path)
    except InvalidInputError:
        return False
    name_matches = vocabulary.name.removesuffix("-tuned") == path.stem.removesuffix("-tuned")
    return bool(vocabulary.fitted_on) and name_matches and not has_yaml_comment(text)


def has_yaml_comment(text: str) -> bool:
    return bool(re.search(r"(^|\s)#", text))
