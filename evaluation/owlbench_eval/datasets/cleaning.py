"""Corrections that apply to the labels of every format. Each one adds a notice with its count."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import fold_case, format_count, format_list, quote_value
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.ids import validate_unique
from owlbench_eval.datasets.model import Dataset, GroundTruth, Id

_SEPARATORS = re.compile(r"(?<=[^\W\d])[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])")  # not those between digits
# With less of its area inside the image, a box cannot match a clipped detection at the highest IoU threshold.
_MIN_VISIBLE_FRACTION = 0.95


@np.errstate(over="ignore")  # of a coordinate such as 1e308, whose box is then outside the image
def clean_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` with unique class names, and without the boxes that no detection can match.

    Raises `InvalidInputError` if it has no images or classes, or its boxes are not in pixels.
    """
    if not dataset.image_ids or not dataset.class_ids:
        missing = "classes" if dataset.image_ids else "images"
        raise InvalidInputError(f"{dataset.source} has no {missing}, so there is nothing to score")
    _validate_pixel_units(dataset)
    dataset = _rename_repeated_classes(_merge_class_spellings(_name_blank_classes(dataset)))
    validate_unique(dataset.class_names, "class names", dataset.source)
    if dataset.is_official and not dataset.federated:  # pycocotools scores every box
        return dataset
    is_empty = (dataset.truth.boxes_xywh[:, 2] == 0) | (dataset.truth.boxes_xywh[:, 3] == 0)
    dataset = _drop_boxes(dataset, is_empty, "with a width or height of 0")
    if dataset.federated:  # the `lvis` package drops only the empty boxes
        return dataset
    dataset = _drop_boxes(dataset, _find_repeated_rows(dataset.truth), "identical to an earlier one")
    return _drop_outside_boxes(dataset)


def fold_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case, spaces, hyphens or underscores.

    A name of one character keeps its case, because `a` and `A` are different classes of text or chess piece.
    """
    name = " ".join(name.split())
    return name if len(name) == 1 else fold_case(_SEPARATORS.sub("", name))


def list_unnamed_classes(dataset: Dataset) -> list[str]:
    """Return the placeholder names of the classes that the source does not name."""
    placeholders = map(_format_placeholder, dataset.class_ids)
    return [name for name, other in zip(dataset.class_names, placeholders, strict=True) if name == other]


def _format_placeholder(class_id: Id) -> str:
    return f"unnamed_{class_id}"  # not Ultralytics' `class_0`, which some data sets use as a real name


def _validate_pixel_units(dataset: Dataset) -> None:
    boxes = dataset.truth.boxes_xywh
    if (
        dataset.format != "yolo"
        and dataset.sizes.max() > 1
        and boxes.max(initial=0) <= 1
        and (boxes % 1).any()
    ):
        raise InvalidInputError(
            f"{dataset.source} has no box coordinate above 1, as in {boxes[0].tolist()}, so they are "
            f"fractions; {dataset.format.upper()} boxes are in pixels: multiply them by each image's size"
        )


def _name_blank_classes(dataset: Dataset) -> Dataset:
    names = tuple(
        name.strip() or _format_placeholder(class_id)
        for class_id, name in zip(dataset.class_ids, dataset.class_names, strict=True)
    )
    dataset = replace(dataset, class_names=names)
    if not (unnamed := list_unnamed_classes(dataset)):
        return dataset
    return dataset.add_notices(
        f"The labels have {format_count(len(unnamed), 'class', 'classes')} without a name: "
        f"{format_list(map(quote_value, unnamed))}. Scoring needs no names, but text prompts do."
    )


def _merge_class_spellings(dataset: Dataset) -> Dataset:
    """Merge each class into the spelling of its name that has the most boxes. Equal names stay apart."""
    names, ids, truth = dataset.class_names, dataset.class_ids, dataset.truth
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[fold_class_name(name)].append(index)
    if dataset.federated or len(groups) == len(names):
        return dataset
    box_counts = np.bincount(truth.classes, minlength=len(names))
    targets = np.arange(len(names))  # (C,) the class that each one joins
    for indices in groups.values():
        target = max(indices, key=lambda index: (box_counts[index], names[index].islower()))
        targets[[index for index in indices if names[index] != names[target]]] = target
    is_kept = targets == np.arange(len(names))
    if is_kept.all():
        return dataset
    kept, merged = np.flatnonzero(is_kept), np.flatnonzero(~is_kept)
    descriptions = (
        f"{quote_value(names[index])} ({format_count(box_counts[index], 'box', 'boxes')}) into "
        f"{quote_value(names[targets[index]])}"
        for index in merged
    )
    dataset = replace(
        dataset,
        class_ids=tuple(ids[index] for index in kept),
        class_names=tuple(names[index] for index in kept),
        class_aliases={ids[index]: ids[targets[index]] for index in merged},
        truth=replace(truth, classes=(np.cumsum(is_kept, dtype=np.int32) - 1)[targets][truth.classes]),
    )
    return dataset.add_notices(
        f"Merged {format_count(len(merged), 'class name')} differing only in letter case or spacing: "
        f"{format_list(descriptions)}."
    )


def _rename_repeated_classes(dataset: Dataset) -> Dataset:
    counts = Counter(dataset.class_names)
    names = tuple(
        name if counts[name] == 1 else f"{name} ({class_id})"
        for class_id, name in zip(dataset.class_ids, dataset.class_names, strict=True)
    )
    if not (renamed := [quote_value(name) for name in names if name not in counts]):
        return dataset
    return replace(dataset, class_names=names).add_notices(
        f"{len(renamed):,} classes share their names, and are kept apart by id: {format_list(renamed)}. "
        "To prompt for them, give each its own phrases in a vocabulary."
    )


def _find_repeated_rows(truth: GroundTruth) -> NDArray[np.bool_]:
    """Return the (G,) mask of the rows that equal an earlier row in every column."""
    # Sorting one hash column is much faster than sorting rows, so only rows with equal hashes are compared.
    hashes = truth.images * np.pi + truth.boxes_xywh[:, 0] * np.e + truth.boxes_xywh[:, 1]
    sorted_hashes = np.sort(hashes)
    is_repeated = np.isin(hashes, sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    table = np.column_stack(list(vars(truth.select_rows(is_repeated)).values()))
    first_rows = np.flatnonzero(is_repeated)[np.unique(table, axis=0, return_index=True)[1]]
    is_repeated[first_rows] = False
    return is_repeated


def _drop_outside_boxes(dataset: Dataset) -> Dataset:
    """Drop the boxes wholly outside their image, and count those that are partly outside."""
    boxes, sizes = dataset.truth.boxes_xywh, dataset.sizes[dataset.truth.images]
    visible_fractions = np.ones(len(boxes))
    for axis in 0, 1:
        start, length = boxes[:, axis], boxes[:, axis + 2]
        end = np.minimum(start + length, np.where(sizes[:, axis] > 0, sizes[:, axis], np.inf))
        visible_fractions *= (end - start.clip(0)).clip(0) / length
    # If most boxes are outside, the stated sizes are wrong, not the boxes.
    is_dropped = (visible_fractions == 0) & (2 * np.sum(visible_fractions == 0) <= len(boxes))
    if (is_overhanging := (visible_fractions < _MIN_VISIBLE_FRACTION) & ~is_dropped).any():
        dataset = dataset.add_notices(
            f"Kept {_describe_boxes(dataset, is_overhanging, 'extending beyond the image')}. Detections "
            "that end at the image's edge cannot match these fully; check the boxes and the image sizes."
        )
    return _drop_boxes(dataset, is_dropped, "wholly outside the image")


def _drop_boxes(dataset: Dataset, mask: NDArray[np.bool_], reason: str) -> Dataset:
    if not mask.any():
        return dataset
    dataset = dataset.add_notices(f"Dropped {_describe_boxes(dataset, mask, reason)}.")
    return replace(dataset, truth=dataset.truth.select_rows(~mask))


def _describe_boxes(dataset: Dataset, mask: NDArray[np.bool_], reason: str) -> str:
    names = (quote_value(dataset.file_names[index]) for index in np.unique(dataset.truth.images[mask]))
    count = format_count(int(mask.sum()), "labelled box", "labelled boxes")
    return f"{count} {reason}, in {format_list(names, 3)}"
