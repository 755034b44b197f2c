"""The location and layout of the cache directory, and deletion of its files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from owlbench._internal.files import PARTIAL_FILE_PATTERN, StrPath

# The subdirectories of the cache directory, with a description of their contents.
CACHE_PARTS = {
    "regions": "encoded images",
    "prompts": "encoded prompts",
    "training": "training checkpoints",
    "towers": "converted models",
    "datasets": "downloaded data sets",
}
_ENTRY_FILE_PATTERN = r"[0-9a-f]{2}/[0-9a-f]{30}"
# By part: the names of the directories that owlbench creates, and of the files that it writes below them.
_NAME_PATTERNS = {
    "regions": (r"[0-9a-f]{32}-(\d+x\d+|perceptual1)", _ENTRY_FILE_PATTERN),
    "prompts": (r"[0-9a-f]{32}", _ENTRY_FILE_PATTERN),
    "training": (r"[0-9a-f]{32}", _ENTRY_FILE_PATTERN),
    "towers": (r"[0-9a-f]{32}-.+", r"(image|text)\.(xml|bin)|tokenizer\.json|checksum"),
    "datasets": (
        r"coco-val2017",
        r"val2017/\w[\w.-]*\.jpg|annotations/(instances_val2017\.json|annotations_trainval2017\.zip\.part)"
        r"|\.lock|\.owlbench-download(\.lock|\.part)?",
    ),
}
DOWNLOAD_MARKER = ".owlbench-download"  # only in a directory that the download created

_DOWNLOAD_MARKERS = (DOWNLOAD_MARKER, ".lock")  # the second is version 0.1's


def get_cache_directory(directory: StrPath | None = None) -> Path:
    """Return `directory`, or else OWLBENCH_CACHE, or else the platform's user cache directory."""
    return Path(
        directory or os.environ.get("OWLBENCH_CACHE") or platformdirs.user_cache_dir("owlbench")
    ).expanduser()


def iter_cache_files(root: Path, part: str) -> Iterator[Path]:
    """Yield the files that owlbench wrote in `part`. `root` may also contain the user's `datasets`."""
    pattern = re.compile(f"{_NAME_PATTERNS[part][1]}|(.*/)?{PARTIAL_FILE_PATTERN}")
    for directory, min_mtime in _iter_directories(root, part):
        for path in (Path(parent, name) for parent, _, names in os.walk(directory) for name in names):
            is_match = pattern.fullmatch(path.relative_to(directory).as_posix())
            if is_match and path.is_file() and not path.is_symlink() and path.stat().st_mtime >= min_mtime:
                yield path


def clear_cache_part(root: Path, part: str) -> int:
    """Delete the files of `iter_cache_files` and the emptied directories. Return the bytes freed."""
    freed_bytes = 0
    for path in iter_cache_files(root, part):
        freed_bytes += path.stat().st_size
        path.unlink()
        with suppress(OSError):  # raised by the first directory that is not empty
            for parent in path.relative_to(root / part).parents[:-1]:
                (root / part / parent).rmdir()
    return freed_bytes


def _iter_directories(root: Path, part: str) -> Iterator[tuple[Path, float]]:
    """Yield each directory with the minimum mtime of its cached files: no download precedes its marker."""
    for path in sorted((root / part).glob("*")):
        if not re.fullmatch(_NAME_PATTERNS[part][0], path.name):
            continue
        if part != "datasets":
            yield path, 0
        elif markers := [path / name for name in _DOWNLOAD_MARKERS if (path / name).is_file()]:
            yield path, min(marker.stat().st_mtime for marker in markers)
