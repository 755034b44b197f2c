"""Division of an image into overlapping tiles, and merging of the tiles' regions."""

import math
from itertools import product

import torch
from torch import Tensor

from owlbench.options import WHOLE_FRAME, TileGrid

Window = tuple[float, float, float, float]  # xyxy as fractions of the image

_TILE_OVERLAP = 0.25  # of a tile's side
_EDGE_MARGIN = 0.01  # of a tile's side: a box within this distance of an edge counts as truncated


def compute_windows(grid: TileGrid) -> list[Window]:
    """Return the window of the whole frame, then those of the tiles in row-major order."""
    whole_frame: Window = (0, 0, 1, 1)
    if grid == WHOLE_FRAME:
        return [whole_frame]
    spans = product(_compute_spans(grid.rows), _compute_spans(grid.columns))
    return [whole_frame, *((left, top, right, bottom) for (top, bottom), (left, right) in spans)]


def compute_required_size(grid: TileGrid, side: int) -> tuple[int, int]:
    """Return the image width and height at which a tile is `side` pixels wide and high."""
    return math.ceil(side * _compute_length_in_tiles(grid.columns)), math.ceil(
        side * _compute_length_in_tiles(grid.rows)
    )


def drop_truncated_boxes(boxes: Tensor, grid: TileGrid) -> Tensor:
    """Return (B, V, R, 4) `boxes` in image fractions, zeroed where a tile's inner edge truncates them.

    Such a box covers part of an object. A neighbouring tile contains the whole object or, if the object is
    larger than the overlap, the whole frame does.
    """
    view_windows = boxes.new_tensor(compute_windows(grid))[:, None]  # (V, 1, 4)
    starts, ends = view_windows[..., :2], view_windows[..., 2:]
    margin = _EDGE_MARGIN * (ends - starts)
    is_truncated = (boxes[..., :2] < starts + margin) & (starts > 0) | (boxes[..., 2:] > ends - margin) & (
        ends < 1
    )
    return torch.where(is_truncated.any(-1, keepdim=True), 0.0, boxes)


def discount_tile_scores(shift: Tensor, scale: Tensor) -> Tensor:
    """Return (B, V, R) shifts that halve the odds of every score in a tile.

    Tiles multiply the opportunities for a false positive, and have less context than the whole frame.
    """
    discounted = shift.clone()
    discounted[:, 1:] -= math.log(2) / scale[:, 1:].clamp(min=1e-6)
    return discounted


def _compute_length_in_tiles(tile_count: int) -> float:
    return tile_count - (tile_count - 1) * _TILE_OVERLAP


def _compute_spans(tile_count: int) -> list[tuple[float, float]]:
    total = _compute_length_in_tiles(tile_count)
    return [
        (index * (1 - _TILE_OVERLAP) / total, (index * (1 - _TILE_OVERLAP) + 1) / total)
        for index in range(tile_count)
    ]
