"""The disk cache of converted towers. A corrupt entry is converted again."""

import logging
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock

from owlbench._internal.files import StrPath, write_atomic
from owlbench.errors import InvalidInputError, OwlbenchError
from owlbench_server.cache_directory import get_cache_directory
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.models.runtime import ENCODING_VERSION

_FILE_NAMES = ("image.xml", "text.xml", "tokenizer.json", "image.bin", "text.bin")


class TowerPaths(NamedTuple):
    image: Path
    text: Path
    tokenizer: Path


def get_converted_towers(checkpoint: Checkpoint, precision: str, cache: StrPath | None) -> TowerPaths:
    """Return the paths of the converted towers, converting them first if no valid entry exists."""
    name = f"{checkpoint.digest}-{precision}-{ENCODING_VERSION}-{version('openvino')}"
    # A conversion in the default cache directory is reused for any `cache`.
    requested_directory, default_directory = (
        get_cache_directory(root) / "towers" / name for root in (cache, None)
    )
    directory = next(filter(_has_valid_checksum, (requested_directory, default_directory)), None)
    if directory is None:
        directory = requested_directory
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{name}.lock")):
            if not _has_valid_checksum(directory):  # another process may have converted it meanwhile
                _run_export(checkpoint, precision, directory)
    return TowerPaths(*(directory / file for file in _FILE_NAMES[:3]))


def _run_export(checkpoint: Checkpoint, precision: str, directory: Path) -> None:
    """Convert the towers into `directory` in a subprocess, and write their checksum last."""
    logging.getLogger("owlbench").info("Converting %s for this CPU (once)", checkpoint.name)
    shutil.rmtree(
        directory, ignore_errors=True
    )  # unlinked, not overwritten: other processes may mmap the files
    directory.mkdir()
    module = f"{__package__}.openvino_export"
    command = [sys.executable, "-P", "-m", module, str(checkpoint.directory), precision, str(directory)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        shutil.rmtree(directory, ignore_errors=True)
        if process.returncode == 2:
            raise InvalidInputError(process.stdout.strip())
        raise OwlbenchError(f"converting the model into {directory} failed: {process.stderr.strip()[-500:]}")
    write_atomic(directory / "checksum", _compute_checksum(directory))


def _has_valid_checksum(directory: Path) -> bool:
    try:
        return (directory / "checksum").read_bytes() == _compute_checksum(directory)
    except OSError:
        return False


def _compute_checksum(directory: Path) -> bytes:
    digest = xxhash.xxh3_128()
    for name in _FILE_NAMES:
        with (directory / name).open("rb") as file:
            while block := file.read(2**19):
                digest.update(block)
    return digest.hexdigest().encode()
