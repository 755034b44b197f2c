"""Pairing of a YOLO split's images with their label files."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from owlbench._internal.text import fold_case, format_count, format_list, quote_value
from owlbench.errors import InvalidInputError, Parameter
from owlbench.images import IMAGE_SUFFIXES
from owlbench_eval.datasets.discovery.images import ImagesNotFoundError
from owlbench_eval.datasets.discovery.unsupported import validate_supported_format
from owlbench_eval.datasets.formats.yolo import is_label_file
from owlbench_eval.datasets.paths import (
    MAX_LISTED_FILES,
    list_children,
    list_files,
    list_tails,
    normalize_separators,
    read_lines,
    remove_image_suffix,
)
from owlbench_eval.datasets.source import YoloSource

# What scripts leave between the stem and `.txt`, and the prefix that Label Studio gives an uploaded file.
_NAME_AFFIXES = re.compile(r"^[0-9a-f]{8}(-|__)|\.(txt|xml|json)$")


def resolve_entry(entry: str, base_directories: Sequence[Path]) -> Path:
    """Resolve a path from a YOLO file, dropping leading parts until it, or its label directory, exists.

    Exports write paths such as `../train/images`, `data/train.txt` and `C:/...`.
    """
    if "\0" in entry:
        raise InvalidInputError(
            f"{quote_value(entry)} in {base_directories[-1]} is not a valid path; correct it"
        )
    entry = normalize_separators(entry)
    tails = list_tails(entry)
    # `images` alone must not substitute for a missing `val/images`.
    tails = [tail for index, tail in enumerate(tails) if not index or tail != "images" or entry[0] == "/"]
    candidates = [
        Path(os.path.normpath(base.absolute() / tail))
        for tail in (entry, *tails)
        for base in base_directories
    ]
    return next(
        (path for path in candidates if any(map(Path.exists, _list_label_directories(path)))), candidates[0]
    )


def pair_label_files(source: YoloSource, image_directory: Path | None) -> tuple[Path, dict[str, Path | None]]:
    """Return the images' expected root directory, and each image's label file by its name below that root.

    `image_directory` is listed instead of the directories that `source` names.
    """
    label_files: dict[Path, Path | None] = {}
    roots: list[Path] = []
    for path in (Path(os.path.normpath(path.absolute())) for path in source.paths):
        if path.suffix.lower() == ".txt":
            pairs = _find_label_files(_read_image_list(path, source.base_directories))
            roots += {image.parent for image in pairs}
            # Other splits may share the label directory, so an orphan matters only if an image has no file.
            for directory in sorted({image.parent for image, file in pairs.items() if not file}):
                entries = list_children(image_directory or directory, *(f"*{s}" for s in IMAGE_SUFFIXES))
                sibling_pairs = _find_label_files(directory / entry.name for entry in entries)
                _validate_no_orphans(directory, {*pairs.values(), *sibling_pairs.values()}, recursive=False)
        else:
            roots.append(path)
            names = list_files(image_directory or path, IMAGE_SUFFIXES)
            if not names and not image_directory:
                raise ImagesNotFoundError(
                    f"found no images in {path}; pass their directory as ", Parameter("images")
                )
            pairs = _find_label_files(path / name for name in names)
            _validate_no_orphans(path, set(pairs.values()), recursive=True)
        label_files |= pairs
    root = Path(os.path.commonpath(roots))
    if not any(label_files.values()):
        validate_supported_format(root.parent / "labelTxt")
        raise InvalidInputError(
            f"found no label files for the {format_count(len(label_files), 'image')} in {root}; put a .txt "
            "file beside each image, or in a directory `labels` that mirrors `images`"
        )
    return root, {image.relative_to(root).as_posix(): file for image, file in label_files.items()}


def _find_label_files(images: Iterable[Path]) -> dict[Path, Path | None]:
    """Return each image's label file: the one with its stem, or else the only misnamed one that fits it."""
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.parent].append(image)
    pairs: dict[Path, Path | None] = {}
    for directory, members in images_by_directory.items():
        parents = reversed(_list_label_directories(directory))
        files = {path.stem: path for parent in parents for path in list_children(parent, "*.txt")}
        stems = [remove_image_suffix(image.name) for image in members]
        unpaired_files = {stem: files[stem] for stem in files.keys() - stems}
        misnamed = defaultdict(list)
        for stem, path in unpaired_files.items():
            for key in {fold_case(stem), _normalize_stem(stem)}:
                misnamed[key].append(path)
        for image, stem in zip(members, stems, strict=True):
            pairs[image] = files.get(stem) or unpaired_files.get(image.name)
            if not pairs[image] and len(candidates := misnamed[fold_case(stem).strip()]) == 1:
                pairs[image] = candidates[0]
    return pairs


def _normalize_stem(stem: str) -> str:
    return remove_image_suffix(_NAME_AFFIXES.sub("", fold_case(unquote(stem)))).strip()


def _read_image_list(path: Path, base_directories: Sequence[Path]) -> Iterator[Path]:
    entries = [normalize_separators(line).rpartition("/") for line in read_lines(path)]
    if not entries:
        raise InvalidInputError(f"{path} lists no images; choose another split")
    directories = {
        parent: resolve_entry(parent or ".", (path.parent, *base_directories))
        for parent in {entry[0] for entry in entries}
    }
    return (directories[parent] / name for parent, _, name in entries)


def _list_label_directories(image_directory: Path) -> list[Path]:
    """Return the candidate label directories for `image_directory`, most likely first."""
    parts = image_directory.parts
    mirrored = [
        Path(*parts[:index], name, *parts[index + 1 :])
        for index in reversed(range(len(parts)))
        if parts[index].lower() in ("images", "jpegimages")
        for name in ("labels", "Labels")
    ]
    return [*mirrored, image_directory]


def _validate_no_orphans(
    image_directory: Path, paired_files: Container[Path | None], *, recursive: bool
) -> None:
    """Raise `ImagesNotFoundError` for label files without an image, which would be dropped silently."""
    directory = next(filter(Path.is_dir, _list_label_directories(image_directory)), image_directory)
    names = (
        list_files(directory, {".txt"}) if recursive else [p.name for p in list_children(directory, "*.txt")]
    )
    unpaired = [name for name in names if directory / name not in paired_files]
    if orphans := [name for name in unpaired if is_label_file(directory / name)]:
        raise ImagesNotFoundError(
            f"the images of {format_count(len(orphans), 'label file')} in {directory} are missing: "
            f"{format_list(orphans, MAX_LISTED_FILES)}. Add the images, rename each file "
            "after its image, or remove it"
        )
