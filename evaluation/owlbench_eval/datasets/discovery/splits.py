"""Detection of a path's format, and selection of one of its splits."""

from pathlib import Path

from owlbench._internal.files import OUTPUT_MARKER
from owlbench._internal.text import format_list, format_suggestion, quote_value
from owlbench.errors import InvalidInputError, Parameter
from owlbench_eval.datasets.discovery.coco import find_coco_file_sources, find_coco_sources
from owlbench_eval.datasets.discovery.unsupported import validate_supported_format
from owlbench_eval.datasets.discovery.voc import find_voc_file_sources, find_voc_sources
from owlbench_eval.datasets.discovery.yolo import (
    find_unnamed_yolo_sources,
    find_yolo_file_sources,
    find_yolo_sources,
)
from owlbench_eval.datasets.download import COCO_VAL
from owlbench_eval.datasets.formats.json_file import MalformedJsonError
from owlbench_eval.datasets.paths import list_children
from owlbench_eval.datasets.source import Source
from owlbench_eval.progress import logger

_MAX_DEPTH = 2  # of a data set below the directory, as in download/VOCdevkit/VOC2007
_MAX_SUBDIRECTORIES = 50  # more than this are not splits
_VALIDATION_NAMES = ("val", "valid", "validation")


def find_source(path: Path, split: str | None) -> tuple[str | None, Source]:
    """Return the name of the split that matches `split` (None if `split` is), and its source.

    Raises `InvalidInputError` unless exactly one source matches.
    """
    sources = _find_all_sources(path)
    if split is None:
        names = list(sources)
    else:
        names = [split] if split in sources else [name for name in sources if is_split_alias(split, name)]
    if len({sources[name] for name in names}) == 1:
        return (None if split is None else names[0]), sources[names[0]]
    choices = format_list(map(quote_value, names or sources), 20)
    if names:
        raise InvalidInputError(f"{path} has several splits: {choices}; choose one with ", Parameter("split"))
    message = f"{path} has no split {quote_value(split)}"
    if len(sources) == 1:
        raise InvalidInputError(f"{message}, only {choices}; omit ", Parameter("split"))
    raise InvalidInputError(f"{message}; set ", Parameter("split"), f" to one of {choices}")


def _find_all_sources(path: Path) -> dict[str, Source]:
    if not path.exists():
        hint = format_suggestion(str(path), [COCO_VAL], cutoff=0.5)
        raise InvalidInputError(
            f"{path} does not exist{hint}; pass a data set's directory or annotation file"
        )
    if not path.is_dir():
        validate_supported_format(path)
        return find_voc_file_sources(path) or find_yolo_file_sources(path) or find_coco_file_sources(path)
    errors: list[MalformedJsonError] = []
    if not (sources := _search_directory(path, _MAX_DEPTH, errors)):
        sources = {} if errors else find_unnamed_yolo_sources(path)
    if not sources:
        validate_supported_format(path)
        hint = "pass COCO JSON, YOLO (data.yaml, obj.data, or a directory with classes.txt) or Pascal VOC XML"
        raise InvalidInputError(f"found no labels in {path}; {errors[0] if errors else hint}")
    for message in dict.fromkeys(map(str, errors)):
        logger.warning("Skipped a file that may be a split: %s", message)
    return sources


def _search_directory(directory: Path, depth: int, errors: list[MalformedJsonError]) -> dict[str, Source]:
    """Return the sources in `directory` by split name, or else those up to `depth` levels below it."""
    sources = (
        find_coco_sources(directory, errors) or find_yolo_sources(directory) or find_voc_sources(directory)
    )
    if len(sources) == 1:  # the directory's name is an alias of its only split, as in `chess/test`
        return sources | dict.fromkeys([directory.absolute().name], *sources.values())
    if sources or not depth:
        return sources
    subdirectories = [
        path
        for path in list_children(directory, "*")
        if path.is_dir() and path.name != "__MACOSX" and not (path / OUTPUT_MARKER).exists()  # archived runs
    ]
    for path in subdirectories if len(subdirectories) <= _MAX_SUBDIRECTORIES else ():
        nested = _search_directory(path, depth - 1, errors)
        is_single = len(set(nested.values())) == 1
        sources |= {
            path.name if is_single else f"{path.name}/{name}": source for name, source in nested.items()
        }
    return sources


def is_split_alias(requested: str, name: str) -> bool:
    """Return whether `requested` selects `name`, as `val` does `valid`, `val2017` or `lvis_v1_val`."""
    requested, base_name = requested.casefold(), name.rpartition("/")[2].casefold()
    prefix = base_name.rpartition("_")[2] if base_name.startswith("lvis_") else base_name.rstrip("0123456789")
    return requested in (name.casefold(), base_name, prefix) or (
        requested in _VALIDATION_NAMES and prefix in _VALIDATION_NAMES
    )
