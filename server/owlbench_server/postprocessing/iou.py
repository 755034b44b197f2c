"""Intersection over union, in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_iou(first: Sequence[Tensor], second: Sequence[Tensor], is_crowd: Tensor | None = None) -> Tensor:
    """Return the IoU of two sets of boxes, each passed as its left, top, right and bottom, which broadcast.

    Where `is_crowd`, the result is the fraction of `first` that lies inside `second`.
    """
    width, height = (
        first[axis + 2].minimum(second[axis + 2]).sub_(first[axis].maximum(second[axis])).clamp_(min=0)
        for axis in (0, 1)
    )
    intersection = width.mul_(height)
    first_area, second_area = ((box[2] - box[0]).mul_(box[3] - box[1]) for box in (first, second))
    union = (first_area + second_area).sub_(intersection)
    return intersection / (union if is_crowd is None else torch.where(is_crowd, first_area, union)).clamp_(
        min=1e-30
    )
