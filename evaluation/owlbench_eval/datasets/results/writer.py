"""Writing results in COCO's format: a JSON list of detections that use the data set's ids."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from owlbench._internal.files import StrPath, open_atomic
from owlbench._internal.text import escape_surrogates
from owlbench_eval.datasets.formats.boxes import Box
from owlbench_eval.datasets.model import Dataset, Id, Results

BATCH_SIZE = 512  # rows: few Python objects exist at once, so they stay in the CPU cache


class PlainRow(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: Box
    score: float


def write_results(path: StrPath, dataset: Dataset, results: Results) -> None:
    """Write `results` atomically. `read_results` returns the same values in the same order."""
    image_ids, class_ids = _escape_ids(dataset.image_ids), _escape_ids(dataset.class_ids)
    with open_atomic(Path(path)) as file:
        file.write(b"[")
        for start in range(0, len(results.scores), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            rows = map(
                PlainRow,
                image_ids[results.images[batch]].tolist(),
                class_ids[results.classes[batch]].tolist(),
                results.boxes_xywh[batch].tolist(),
                results.scores[batch].tolist(),
                strict=False,
            )
            file.write(b",\n" if start else b"")
            file.write(memoryview(msgspec.json.encode(list(rows)))[1:-1])
        file.write(b"]\n")


def _escape_ids(ids: Iterable[Id]) -> NDArray[np.object_]:
    """Return `ids` as valid Unicode: an id may be the stem of a file name that is not UTF-8."""
    return np.array([escape_surrogates(each) if isinstance(each, str) else each for each in ids], object)
