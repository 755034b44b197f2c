"""Conversion between box formats. Each function takes a (..., 4) NumPy array or tensor, and returns a copy.

xyxy is left, top, right, bottom; xywh is left, top, width, height; cxcywh is centre x and y, width, height.
The loops go over the two axes because NumPy is slow on an innermost dimension of 2.
"""

from typing import Any


def convert_xyxy_to_xywh[Array: Any](boxes: Array) -> Array:
    converted: Array = boxes * 1
    for axis in 0, 1:
        converted[..., axis + 2] -= boxes[..., axis]
    return converted


def convert_xywh_to_xyxy[Array: Any](boxes: Array) -> Array:
    converted: Array = boxes * 1
    for axis in 0, 1:
        converted[..., axis + 2] += boxes[..., axis]
    return converted


def convert_xyxy_to_cxcywh[Array: Any](boxes: Array) -> Array:
    converted = convert_xyxy_to_xywh(boxes)
    converted[..., :2] = (boxes[..., :2] + boxes[..., 2:]) / 2
    return converted


def convert_cxcywh_to_xyxy[Array: Any](boxes: Array) -> Array:
    converted: Array = boxes * 1
    converted[..., :2] -= boxes[..., 2:] / 2
    converted[..., 2:] = boxes[..., :2] + boxes[..., 2:] / 2
    return converted
