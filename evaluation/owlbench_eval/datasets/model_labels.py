"""Detection of uncorrected labels that `owlbench detect` exported."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from owlbench.boxes import convert_xywh_to_xyxy
from owlbench_eval.datasets.formats.json_file import decode_json
from owlbench_eval.datasets.model import Dataset, Results

_JOURNAL_PATTERN = "detections*.jsonl*"  # the current journal, and those of earlier runs
_TOLERANCE_PIXELS = 0.05

_Row = tuple[int, float, float, float, float]  # class index, and a box rounded as the export rounds it


class _Detection(msgspec.Struct, gc=False):
    class_id: int
    box: tuple[float, float, float, float]  # xyxy


class _Record(msgspec.Struct, gc=False):
    width: int
    height: int
    detections: list[_Detection]


def determine_origin(dataset: Dataset, source: Path) -> Dataset:
    """Return `dataset` with `origin` set by comparing its labels with any journals beside `source`."""
    directory = source.resolve() if source.is_dir() else source.resolve().parent
    directories = [directory, *([directory.parent] if dataset.format == "yolo" else [])]
    journals = [path for parent in directories for path in parent.glob(_JOURNAL_PATTERN) if path.is_file()]
    if not journals or dataset.format == "voc" or not len(dataset.truth.images):
        return dataset
    label_rows: list[list[_Row]] = [[] for _ in dataset.image_ids]
    truth, sizes = dataset.truth, dataset.sizes.tolist()
    boxes = convert_xywh_to_xyxy(truth.boxes_xywh).tolist()
    for image, class_index, box in zip(truth.images.tolist(), truth.classes.tolist(), boxes, strict=True):
        label_rows[image].append(_round_row(class_index, box, sizes[image], dataset.format))
    labels = Counter(tuple(sorted(rows)) for rows in label_rows)
    for path in journals:
        unchanged = labels & Counter(_read_journal(path, dataset.format))
        if unchanged == labels:
            return replace(dataset, origin="model")
        if any(unchanged):  # some image's boxes come from this journal, so the differences are corrections
            dataset = replace(dataset, origin="other")
    return dataset


def is_model_output(dataset: Dataset, results: Results | None = None) -> bool:
    """Return whether the labels are an uncorrected export. Without a journal, this needs `results`."""
    if dataset.origin == "unverified" and results is not None:
        top_k = np.bincount(dataset.truth.images, minlength=1).max()
        rows = np.flatnonzero(rank_scores(results.images, results.scores) < top_k)
        return _has_same_boxes(dataset, results) or _has_same_boxes(dataset, results.select_rows(rows))
    return dataset.origin == "model"


def _read_journal(path: Path, format: str) -> Iterator[tuple[_Row, ...]]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # a truncated line, or another program's file
                record = decode_json(line, _Record, path, "a record of `detect`")
                size = record.width, record.height
                yield tuple(
                    sorted(_round_row(row.class_id, row.box, size, format) for row in record.detections)
                )


def _round_row(class_index: int, box_xyxy: Iterable[float], size: Iterable[int], format: str) -> _Row:
    left, top, right, bottom = box_xyxy
    if format == "coco":
        return class_index, round(left, 3), round(top, 3), round(right, 3), round(bottom, 3)
    width, height = (max(side, 1) for side in size)
    centre = round((left + right) / 2 / width, 6), round((top + bottom) / 2 / height, 6)
    return class_index, *centre, round((right - left) / width, 6), round((bottom - top) / height, 6)


def rank_scores(groups: NDArray[np.int32], scores: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the (N,) rank of each row by descending score, from 0 in each group."""
    order = np.lexsort((-scores, groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _has_same_boxes(dataset: Dataset, results: Results) -> bool:
    """Return whether the labels are, for each class, exactly the detections above some threshold."""
    truth = dataset.truth
    label_counts = np.bincount(truth.classes, minlength=len(dataset.class_ids))
    rows = np.flatnonzero(rank_scores(results.classes, results.scores) < label_counts[results.classes])
    if not len(rows) or len(rows) != len(truth.images):
        return False
    # An export lists each image's boxes by descending score, and both sorts are stable.
    rows = rows[np.lexsort((-results.scores[rows], results.classes[rows], results.images[rows]))]
    label_rows = np.lexsort((truth.classes, truth.images))
    return (
        np.array_equal(results.images[rows], truth.images[label_rows])
        and np.array_equal(results.classes[rows], truth.classes[label_rows])
        and np.allclose(results.boxes_xywh[rows], truth.boxes_xywh[label_rows], 0, _TOLERANCE_PIXELS)
    )
