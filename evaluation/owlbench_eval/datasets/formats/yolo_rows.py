"""The rows of YOLO label files: a class, then a box, a polygon, or a box and its keypoints."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import format_count, quote_value
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.boxes import enclose_points
from owlbench_eval.datasets.formats.keypoints import detect_keypoints
from owlbench_eval.datasets.source import YoloSource

MAX_CLASS_COUNT = 100_000
# Labelling tools let boxes extend outside the image. Coordinates beyond this margin are pixels.
_COORDINATE_MARGIN = 1


def parse_label_files(
    paths: Sequence[Path | None], texts: Sequence[str], source: YoloSource
) -> tuple[NDArray[np.float64], list[str]]:
    """Return (G, 6) rows of file index, class id and xywh box in fractions, and notices about the reading."""
    lines = [
        (index, line_number, line)
        for index, text in enumerate(texts)
        for line_number, line in enumerate(text.splitlines(), 1)
        if line.partition("#")[0].strip()
    ]
    rows: list[list[float]] = []
    with _locate_error(paths, lines, rows):
        rows.extend(_parse_numbers(line) for _, _, line in lines)
    long_rows = [row[1:] for row in rows if len(row) > 6]
    has_keypoints = detect_keypoints(long_rows) if source.has_keypoints is None else source.has_keypoints
    if has_keypoints is None:
        raise InvalidInputError(
            f"the label rows for {source.paths[0]} may be polygons, or boxes with keypoints; "
            "add `task: segment` or `task: pose` to data.yaml"
        )
    class_ids = source.class_names or range(MAX_CLASS_COUNT)
    boxes: list[tuple[float, ...]] = []
    with _locate_error(paths, lines, boxes):
        boxes.extend(_convert_row(row[:5] if has_keypoints else row, class_ids) for row in rows)
    notices = []
    if long_rows and not has_keypoints:
        notices.append(
            f"Read {format_count(len(long_rows), 'polygon or rotated box', 'polygons or rotated boxes')} "
            "as the upright box around each."
        )
    elif long_rows and not source.has_keypoints:
        notices.append(
            f"Read {format_count(len(long_rows), 'label row')} as a box and its keypoints, although no "
            "`kpt_shape` says so. If they are polygons, add `task: segment` to data.yaml."
        )
    return np.column_stack([[index for index, _, _ in lines], np.reshape(boxes, (-1, 5))]), notices


@contextmanager
def _locate_error(
    paths: Sequence[Path | None], lines: Sequence[tuple[int, int, str]], outputs: Sequence[object]
) -> Iterator[None]:
    """Convert a `ValueError` to an error that names the first of `lines` with no entry in `outputs`."""
    try:
        yield
    except ValueError as error:
        index, line_number, line = lines[len(outputs)]
        raise InvalidInputError(f"{paths[index]}, line {line_number}, {quote_value(line)}: {error}") from None


def _parse_numbers(line: str) -> list[float]:
    try:
        numbers = list(map(float, line.partition("#")[0].split()))
    except ValueError:
        raise ValueError("expected a class number, then numbers like 0.25, separated by spaces") from None
    if len(numbers) < 5:
        raise ValueError("expected `class x y width height`, or a class and a polygon's points")
    return numbers


def _convert_row(row: list[float], class_ids: Container[int]) -> tuple[float, ...]:
    """Return a row's class id and xywh box in fractions, or raise `ValueError` with the reason."""
    class_id, *coordinates = row
    if not class_id.is_integer() or int(class_id) not in class_ids:
        raise ValueError(f"class {class_id:g} has no name; class ids start at 0, in the order of the names")
    extra = coordinates.pop() if len(coordinates) % 2 else 0.0  # a confidence or a track id
    if not all(-_COORDINATE_MARGIN <= value <= 1 + _COORDINATE_MARGIN for value in coordinates):
        raise ValueError("coordinates must be fractions from 0 to 1; divide pixels by the image's size")
    if len(coordinates) > 4:
        return class_id, *enclose_points(coordinates)
    if not (0 <= extra <= 1 or extra.is_integer()):
        raise ValueError(
            "the last number is neither a confidence from 0 to 1 nor a track id; if it is an angle, "
            "write the rotated box's corners: `class x1 y1 x2 y2 x3 y3 x4 y4`"
        )
    x, y, width, height = coordinates
    if width < 0 or height < 0:
        raise ValueError("a box cannot have a negative size; correct or remove it")
    return class_id, x - width / 2, y - height / 2, width, height
