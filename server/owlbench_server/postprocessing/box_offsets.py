"""The targets of R-CNN's box regression."""

import torch
from torch import Tensor


def compute_box_offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return (N, 4) offsets from xyxy `boxes` to `targets`: centre shift over size, and log size ratio."""
    sizes, shifts = boxes[:, 2:] - boxes[:, :2], targets - boxes
    return torch.cat(
        [(shifts[:, :2] + shifts[:, 2:]) / 2 / sizes, ((targets[:, 2:] - targets[:, :2]) / sizes).log()], 1
    )
