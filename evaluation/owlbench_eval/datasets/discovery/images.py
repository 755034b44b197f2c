"""Resolution of a data set's file names to image files."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from owlbench._internal.text import fold_case, format_count, format_list
from owlbench.errors import InvalidInputError, Parameter
from owlbench_eval.datasets.model import Dataset
from owlbench_eval.datasets.paths import MAX_LISTED_FILES, normalize_separators, remove_image_suffix

_CONVENTIONAL_NAMES = ("images", "JPEGImages", "Images", "img", "imgs", "data", "coco")
_SAMPLE_SIZE = 16  # file names that are looked up to rank the candidate directories


class ImagesNotFoundError(InvalidInputError):
    """Some or all of a data set's image files are not in the directories that were searched."""


def list_image_directories(label_directory: Path, split: str) -> list[Path]:
    """Return the conventional image directories for the labels in `label_directory`, most likely first."""
    names = [
        *(f"{name}/{split}" for name in _CONVENTIONAL_NAMES),
        f"{split}/images",
        split,
        *_CONVENTIONAL_NAMES,
    ]
    parent = label_directory.resolve().parent
    return [label_directory, *(base / name for base in (label_directory, parent) for name in names), parent]


class _FileIndex:
    """Cached directory listings, for lookups that ignore case, Unicode normalization and image extension."""

    def __init__(self) -> None:
        self._names: dict[tuple[Path, str], set[str]] = {}
        self._folded_names: dict[tuple[Path, str], dict[str, list[str]]] = {}

    def find_file(self, directory: Path, name: str) -> str | None:
        """Return the relative name of the file in `directory` that matches `name`, if exactly one does."""
        parent, slash, base_name = name.rpartition("/")
        key = directory, parent + slash
        if key not in self._names:
            try:
                with os.scandir(directory / key[1]) as entries:
                    self._names[key] = {entry.name for entry in entries if entry.is_file()}
            except OSError, ValueError:
                self._names[key] = set()
        if base_name in self._names[key]:
            return name
        if key not in self._folded_names:
            self._folded_names[key] = {}
            for file_name in self._names[key]:
                if (stem := remove_image_suffix(file_name)) != file_name:
                    for alias in file_name, stem:
                        self._folded_names[key].setdefault(fold_case(alias), []).append(file_name)
        folded = self._folded_names[key]
        matches = folded.get(fold_case(base_name)) or folded.get(
            fold_case(remove_image_suffix(base_name)), []
        )
        return key[1] + matches[0] if len(matches) == 1 else None


def locate_images(dataset: Dataset, directories: Sequence[Path], *, required: bool) -> Dataset:
    """Return `dataset` with the best of `directories` as `image_folder`, and the file names on disk.

    Raises `ImagesNotFoundError` if an image is missing and `required` is true.
    """
    file_index = _FileIndex()
    # A backslash is Windows' separator, unless a file has it in its name.
    names = tuple(
        normalize_separators(name)
        if "\\" in name and not any(file_index.find_file(directory, name) for directory in directories)
        else name
        for name in dataset.file_names
    )
    best = _select_directory(names, directories, file_index)
    if best is None:
        if not required:
            return replace(dataset, file_names=names)
        existing = dict.fromkeys(directory for directory in directories if directory.is_dir())
        raise ImagesNotFoundError(
            f"cannot find the images of {dataset.source} ({format_list(names)}) in "
            f"{format_list(existing or directories)}; pass their directory as ",
            Parameter("images"),
        )
    directory, part_count = best
    files = [file_index.find_file(directory, _keep_last_parts(name, part_count)) for name in names]
    if len(set(files)) < len(files):  # a.png may substitute for a.jpg, unless the data set also lists a.png
        match_counts = Counter(dict(zip(names, files, strict=True)).values())
        files = [
            file if match_counts[file] == 1 or file == _keep_last_parts(name, part_count) else None
            for name, file in zip(names, files, strict=True)
        ]
    missing = [name for name, file in zip(names, files, strict=True) if file is None]
    if missing and required:
        raise ImagesNotFoundError(
            f"{format_count(len(missing), 'image')} of {dataset.source} cannot be found in {directory}: "
            f"{format_list(missing, MAX_LISTED_FILES)}. Add the files, or pass their directory as ",
            Parameter("images"),
        )
    names = tuple(file or name for name, file in zip(names, files, strict=True))
    return replace(dataset, image_folder=directory, file_names=names)


def _select_directory(
    names: Sequence[str], directories: Sequence[Path], file_index: _FileIndex
) -> tuple[Path, int] | None:
    """Return the directory with the most matches, and the number of trailing path parts to keep (0: all).

    Leading parts may be dropped because labelling tools often write paths of the machine that they ran on.
    """
    sample = names[:: max(1, len(names) // _SAMPLE_SIZE)]
    best, best_count = None, 0
    for part_count in 0, *range(max(name.count("/") for name in sample), 0, -1):
        if part_count and len({_keep_last_parts(name, part_count) for name in names}) < len(set(names)):
            break  # different images would resolve to one file
        for directory in directories:
            match_count = sum(
                file_index.find_file(directory, _keep_last_parts(name, part_count)) is not None
                for name in sample
            )
            if match_count == len(sample):
                return directory, part_count
            if match_count > best_count:
                best, best_count = (directory, part_count), match_count
    return best


def _keep_last_parts(name: str, part_count: int) -> str:
    return "/".join(name.split("/")[-part_count:]) if part_count else name
