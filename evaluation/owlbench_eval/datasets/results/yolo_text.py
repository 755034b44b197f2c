"""Directories of YOLO predictions: a text file per image, whose lines end in a confidence."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.files import read_text
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.boxes import enclose_points, stack_boxes
from owlbench_eval.datasets.formats.keypoints import are_rotated_boxes
from owlbench_eval.datasets.results.table import KeyEncoder, ResultsTable

_LAYOUT = "`class x y width height confidence`, in fractions of the image size"
_MIN_VALUE, _MAX_VALUE = -1, 2  # a rotated box or a keypoint may extend past the image; pixels go further
_MIN_INSIDE_SHARE = 0.9  # of a pose's keypoints, within its box
_KEYPOINT_MARGIN = 0.1  # of the box size


def parse_text_files(directory: Path, names: Sequence[str]) -> ResultsTable:
    """Return the table of the files `names` in `directory`, as Ultralytics' `save_txt` writes them."""
    rows_by_file = [_parse_file(directory / name) for name in names]
    rows = [row for file_rows in rows_by_file for row in file_rows]
    encoder = KeyEncoder()
    classes = encoder.encode_keys([int(row.pop(0)) for row in rows])
    if all(len(row) > 5 and row[-1].is_integer() for row in rows) and any(row[-1] > 1 for row in rows):
        rows = [row[:-1] for row in rows]  # a tracker's ids, or the visibility flags of labels
    if not all(min(row) >= _MIN_VALUE and max(row) <= _MAX_VALUE for row in rows):
        raise InvalidInputError(f"{directory} has values in pixels or percent; each line should be {_LAYOUT}")
    lengths = {len(row) for row in rows}
    is_pose = len(lengths) == 1 and _is_pose(np.array(rows), directory)
    has_paired_coordinates = all(length % 2 for length in lengths)
    if not is_pose and not has_paired_coordinates:
        _raise_no_confidence(directory)

    def build_boxes(has_keypoints: bool) -> NDArray[np.float64]:
        return stack_boxes(
            (row[0] - row[2] / 2, row[1] - row[3] / 2, row[2], row[3])
            if has_keypoints or len(row) == 5
            else enclose_points(row[:-1])
            for row in rows
        )

    stems = [name[: -len(".txt")] for name in names]
    return ResultsTable(
        str(directory),
        stems,
        list(encoder),
        np.arange(len(names), dtype=np.int32).repeat(list(map(len, rows_by_file))),
        classes,
        build_boxes(is_pose),
        np.array([row[-1] for row in rows], np.float64),
        box_format="xywhn",
        file_names=stems,
        has_class_indices=True,
        polygon_boxes=build_boxes(False) if is_pose and has_paired_coordinates else None,
    )


def _parse_file(path: Path) -> list[list[float]]:
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            row = list(map(float, fields))
        except ValueError:
            row = []
        if len(row) == 2 and row[0].is_integer():
            continue  # Ultralytics writes only the class and the confidence for an empty mask
        if len(row) < 5 or not row[0].is_integer():
            raise InvalidInputError(f"{path}, line {line_number}, {quote_value(line)}: expected {_LAYOUT}")
        rows.append(row)
    return rows


def _is_pose(rows: NDArray[np.float64], directory: Path) -> bool:
    """Return whether the (N, V) `rows` could be a box, keypoints of 2 or 3 values, and a confidence."""
    if are_rotated_boxes(rows):
        return False

    def measure_inside_share(keypoint_values: NDArray[np.float64], stride: int) -> float:
        if not keypoint_values.size or keypoint_values.shape[1] % stride:
            return 0
        points = keypoint_values.reshape(len(rows), -1, stride)[..., :2]
        is_inside = abs(points - rows[:, None, :2]) <= rows[:, None, 2:4] * (0.5 + _KEYPOINT_MARGIN)
        return float((is_inside.all(axis=2) | ~points.any(axis=2)).mean())  # a hidden keypoint is at 0, 0

    with_confidence, without_confidence = (
        max(measure_inside_share(values, stride) for stride in (2, 3))
        for values in (rows[:, 4:-1], rows[:, 4:])
    )
    if without_confidence >= _MIN_INSIDE_SHARE > with_confidence:
        _raise_no_confidence(directory)
    return with_confidence > 0.5


def _raise_no_confidence(directory: Path) -> NoReturn:
    raise InvalidInputError(
        f"{directory} has lines without a confidence, which AP ranks detections by. Run Ultralytics with "
        "`save_conf=True`; if these files are the labels, give them before the results"
    )
