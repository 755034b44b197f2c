"""Boxes relative to a crop: edges are in units of the cropped box, whose own edges are at ±0.5."""

import torch
from torch import Tensor

from owlbench.boxes import convert_xyxy_to_cxcywh

UNIT_EDGES = (-0.5, -0.5, 0.5, 0.5)
MIRROR, _FLIP, TRANSPOSE = 1, 2, 4  # the bits of a transform
TRANSFORM_COUNT = 8

_MIN_SIDE = 1e-3  # of the image
_TYPICAL_LOG_SIDE = -2.3


def convert_edges_to_boxes(edges: Tensor, crop_boxes: Tensor) -> Tensor:
    """Return the (N, 4) xyxy boxes for `edges`, inside the image and never empty."""
    centres, sizes = convert_xyxy_to_cxcywh(crop_boxes).split(2, 1)
    starts, ends = (centres.repeat(1, 2) + edges * sizes.repeat(1, 2)).clamp(0, 1).split(2, 1)
    starts = starts.clamp(max=1 - _MIN_SIDE)
    return torch.cat([starts, ends.maximum(starts + _MIN_SIDE)], 1)


def convert_boxes_to_edges(boxes: Tensor, crop_boxes: Tensor) -> Tensor:
    centres, sizes = convert_xyxy_to_cxcywh(crop_boxes).split(2, 1)
    edges: Tensor = (boxes - centres.repeat(1, 2)) / sizes.repeat(1, 2)
    return edges


def transform_edges(edges: Tensor, transform: int) -> Tensor:
    """Return (N, 4) `edges` as they lie in the crops that `transform_crops` returns."""
    left, top, right, bottom = edges.unbind(1)
    if transform & MIRROR:
        left, right = -right, -left
    if transform & _FLIP:
        top, bottom = -bottom, -top
    return torch.stack([top, left, bottom, right] if transform & TRANSPOSE else [left, top, right, bottom], 1)


def transform_crops(crops: Tensor, transform: int) -> Tensor:
    """Return (N, 3, S, S) `crops` mirrored, flipped and then transposed, as the bits of `transform` say."""
    if axes := [axis for axis, bit in ((3, MIRROR), (2, _FLIP)) if transform & bit]:
        crops = crops.flip(axes)
    return crops.transpose(2, 3) if transform & TRANSPOSE else crops


def compute_shape_features(boxes: Tensor) -> Tensor:
    """Return the (N, 2) log size and log aspect ratio of `boxes`, which their square crops do not show."""
    width, height = (boxes[:, 2:] - boxes[:, :2]).clamp(min=_MIN_SIDE).log().unbind(1)
    return torch.stack([(width + height) / 2 - _TYPICAL_LOG_SIDE, width - height], 1)
