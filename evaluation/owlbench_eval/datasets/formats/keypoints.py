"""Classification of YOLO rows as polygons or as boxes with keypoints, which have the same syntax.

Without visibility flags, the rows' log odds of being a pose decide. A pose's points are uniform in its box,
in any order. A polygon's are uniform in a box of unknown size, in an order that seldom crosses an edge.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MAX_SAMPLED_ROWS = 200
_MAX_POINTS = 100  # of a row; the crossing test is quadratic in them
_MAX_VALUE = 2**31
_MIN_SIZE = 1e-4  # as a fraction of the image size
_MARGIN = 0.1  # how far a keypoint may be outside its box, and a box outside its image, relative to the box
# The remaining constants are log odds.
_MAX_POLYGON_TOTAL, _MIN_POSE_TOTAL = -1, 3  # a total between these is ambiguous
_MAX_PER_ROW = 6
_OUTSIDE_PENALTY = 25  # per box size beyond the margin
_PER_CROSSING = 2
_PER_ORDERED_VERTEX = 0.7  # random points seldom form an outline, and less so with each one after the third
_PER_EQUAL_LENGTH = 0.7  # a data set has one keypoint count, but any number of vertices
_UNEQUAL_LENGTH_PENALTY = 6


def detect_keypoints(rows: Sequence[Sequence[float]]) -> bool | None:
    """Return whether `rows`, without their classes, are each a box and keypoints; None if ambiguous."""
    lengths = set(map(len, rows))
    sample = [np.array(row) for row in rows[:: math.ceil(len(rows) / _MAX_SAMPLED_ROWS) or 1]]
    if not sample or not all((np.abs(row) < _MAX_VALUE).all() for row in sample):
        return False
    if len(lengths) == 1 and are_rotated_boxes(np.array(sample)):
        return False
    strides = [2]
    if all(length % 3 == 1 for length in lengths):  # x, y, and a visibility flag or a confidence
        flags = np.concatenate([row[6::3] for row in sample])
        if np.isin(flags, (0, 1, 2)).all() and (flags == 2).any():
            return True
        strides = [3] if np.isin(flags, (0, 1)).all() else [2, 3]
    total = max(sum(_compute_log_odds(row, stride) for row in sample) for stride in strides)
    total += _compute_spread_log_odds(np.array([row[:4] for row in sample]))
    if len(lengths) > 1:
        return total - _UNEQUAL_LENGTH_PENALTY >= _MIN_POSE_TOTAL
    total += _PER_EQUAL_LENGTH * (len(sample) - 1)
    return None if _MAX_POLYGON_TOTAL < total < _MIN_POSE_TOTAL else total > 0


def are_rotated_boxes(rows: NDArray[np.float64]) -> bool:
    """Return whether each of the (N, V) `rows` is four corners whose diagonals bisect each other."""
    return rows.shape[1] in (8, 9) and np.allclose(
        rows[:, :2] + rows[:, 4:6], rows[:, 2:4] + rows[:, 6:8], 0, 1e-3
    )


def _compute_log_odds(row: NDArray[np.float64], stride: int) -> float:
    """Return the log odds that `row` is a box and keypoints of `stride` values, and not a polygon."""
    centre, size = row[:2], row[2:4].clip(_MIN_SIZE)
    vertices, keypoints = _get_points(row, 2), _get_points(row[4:], stride)
    is_labelled = keypoints.max(axis=1) > 0  # an unlabelled keypoint is at 0 or -1
    keypoints = keypoints[is_labelled]
    offsets = np.abs(keypoints - centre).max(axis=0, initial=0)
    overhang = np.maximum(offsets - size / 2, np.abs(centre - 0.5) + size / 2 - 0.5) / size
    extent = np.ptp(vertices, axis=0).clip(_MIN_SIZE)
    point_count = len(keypoints) + 2
    log_odds = (
        (point_count - 1) * np.log(extent / np.maximum(size, 2 * offsets)).sum()
        + 2 * math.log(point_count * (point_count - 1))
        - _OUTSIDE_PENALTY * (overhang - _MARGIN).clip(0).sum()
        + (_PER_CROSSING * _count_crossings(vertices) or -_PER_ORDERED_VERTEX * (len(vertices) - 3))
    )
    return float(np.clip(log_odds, -_MAX_PER_ROW, _MAX_PER_ROW))


def _compute_spread_log_odds(boxes: NDArray[np.float64]) -> float:
    """Return the log odds that the (N, 4) values are boxes: a polygon's first two vertices correlate."""
    spreads = np.std([boxes[:, 2:] - boxes[:, :2], boxes[:, 2:]], axis=1).clip(_MIN_SIZE)
    log_ratio = np.log(spreads[0] / spreads[1]).sum()
    return float(np.clip(log_ratio, -_MAX_PER_ROW, _MAX_PER_ROW)) * max(len(boxes) - 2, 0) / 2


def _get_points(values: NDArray[np.float64], stride: int) -> NDArray[np.float64]:
    """Return the (K, 2) coordinates in `values`, which has `stride` values for each point."""
    return values[: min(len(values) // stride, _MAX_POINTS) * stride].reshape(-1, stride)[:, :2]


def _count_crossings(vertices: NDArray[np.float64]) -> int:
    """Return the number of pairs of edges that cross in the polygon with (K, 2) `vertices`."""
    normals = (np.roll(vertices, -1, axis=0) - vertices)[:, ::-1] * (1, -1)
    sides = np.sign(((vertices - vertices[:, None]) * normals[:, None]).sum(axis=2).round(9))
    straddles = sides * np.roll(sides, -1, axis=1) < 0  # (K, K) edge j has an end on each side of edge i
    return int((straddles & straddles.T).sum()) // 2
