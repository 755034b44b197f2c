"""Directory listings, list files and file names, independent of the operating system that wrote them."""

import os
from collections.abc import Container
from fnmatch import fnmatchcase
from pathlib import Path

from owlbench._internal.files import read_text, walk_files
from owlbench.images import IMAGE_SUFFIXES

MAX_LISTED_FILES = 1_000  # in one error message
_MAX_TAIL_PARTS = 32
_SPLIT_PATTERNS = ("train*", "val*", "test*")


def list_files(directory: Path, suffixes: Container[str]) -> list[str]:
    """Return the sorted relative names of the non-hidden files with one of `suffixes`, at any depth."""
    return sorted(walk_files(directory, suffixes)) if directory.is_dir() else []


def list_children(directory: Path, *patterns: str) -> list[Path]:
    """Return the non-hidden entries whose lower-cased names match a glob, in the order of `patterns`."""
    try:
        names = sorted(entry.name for entry in os.scandir(directory) if not entry.name.startswith("."))
    except OSError, ValueError:
        return []
    return [directory / name for pattern in patterns for name in names if fnmatchcase(name.lower(), pattern)]


def list_other_splits(path: Path) -> list[Path]:
    """Return the COCO files that may be other splits: `../SPLIT/NAME`, and `*SPLIT*.json` beside `path`."""
    path = path.resolve()
    candidates = [directory / path.name for directory in list_children(path.parent.parent, *_SPLIT_PATTERNS)]
    candidates += list_children(path.parent, *(f"*{pattern}.json" for pattern in _SPLIT_PATTERNS))
    return [other for other in dict.fromkeys(candidates) if other != path and other.is_file()]


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of a text file, stripped."""
    return [entry for line in read_text(path).splitlines() if (entry := line.strip())]


def normalize_separators(name: str) -> str:
    return name.replace("\\", "/")


def list_tails(path: str) -> list[str]:
    """Return the trailing parts of a POSIX path, longest first: `a/b` and `b` for `../a/b`."""
    parts = [part for part in path.split("/") if part not in ("", ".", "..")][-_MAX_TAIL_PARTS:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def remove_image_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in IMAGE_SUFFIXES else name
