"""Conversion of parsed boxes to arrays, and their validation."""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import format_count, format_list
from owlbench.errors import InvalidInputError

Box = tuple[float, float, float, float]


def stack_boxes(boxes: Iterable[Box]) -> NDArray[np.float64]:
    """Return the boxes as an (N, 4) array. `struct` is faster at this than `np.array` and `np.fromiter`."""
    return np.frombuffer(bytearray().join(starmap(struct.Struct("4d").pack, boxes))).reshape(-1, 4)


def enclose_points(coordinates: Sequence[float]) -> Box:
    """Return the xywh box around the points x1, y1, x2, y2, ..."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def enclose_rotated_boxes(
    boxes_xywh: NDArray[np.float64], radians: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the upright boxes around (N, 4) `boxes_xywh`, each rotated about its centre by `radians`."""
    sizes = boxes_xywh[:, 2:]
    extents = np.abs(np.cos(radians))[:, None] * sizes + np.abs(np.sin(radians))[:, None] * sizes[:, ::-1]
    return np.hstack([boxes_xywh[:, :2] + (sizes - extents) / 2, extents])


def validate_boxes(
    boxes_xywh: NDArray[np.float64], source: object, describe_row: Callable[[int], str]
) -> None:
    """Raise `InvalidInputError` if a box has a negative size or a non-finite coordinate."""
    if np.isfinite(boxes_xywh).all() and min(boxes_xywh[:, axis].min(initial=0) for axis in (2, 3)) >= 0:
        return
    is_invalid = ~np.isfinite(boxes_xywh.sum(axis=1)) | (boxes_xywh[:, 2:].min(axis=1) < 0)
    validate_rows(is_invalid, "with a negative size or a non-finite coordinate", source, describe_row)


def validate_rows(
    is_invalid: NDArray[np.bool_], reason: str, source: object, describe_row: Callable[[int], str]
) -> None:
    """Raise `InvalidInputError` for the rows in the mask. `describe_row` locates a row index in `source`."""
    if rows := np.flatnonzero(is_invalid).tolist():
        raise InvalidInputError(
            f"{source} has {format_count(len(rows), 'box', 'boxes')} {reason}: "
            f"{format_list(map(describe_row, rows), separator='; ')}. Correct or remove these"
        )
