"""The formats in which tools fill a box's four numbers. A final `n` means fractions of the image size."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from owlbench.boxes import convert_xywh_to_xyxy, convert_xyxy_to_cxcywh, convert_xyxy_to_xywh
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.boxes import validate_boxes
from owlbench_eval.datasets.model import Dataset

Boxes = NDArray[np.float64]  # (N, 4)

_PIXEL_FORMATS = {
    "xywh": "left, top, width, height",
    "xyxy": "two corners (left, top, right, bottom)",
    "cxcywh": "a centre and a size (x, y, width, height)",
    "yxyx": "two corners with y first (top, left, bottom, right)",
}
BOX_FORMATS = _PIXEL_FORMATS | {
    f"{name}n": f"{description} in fractions of the image size"
    for name, description in _PIXEL_FORMATS.items()
}
_LABEL_FORMATS = {"yolo": "cxcywhn", "voc": "xyxy"}
_MAX_FRACTION = 2
_MIN_ORDERED_SHARE = 0.9


def convert_to_xywh(boxes: Boxes, box_format: str, sizes: NDArray[np.number]) -> Boxes:
    """Return `boxes` as xywh in pixels. `sizes` (N, 2), the images', is needed only for fractions."""
    if box_format.startswith("yxyx"):
        boxes = boxes[:, [1, 0, 3, 2]]
    if box_format.startswith("cxcywh"):
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
    elif not box_format.startswith("xywh"):
        boxes = convert_xyxy_to_xywh(boxes)
    return boxes * np.tile(sizes, 2) if box_format.endswith("n") else boxes


def list_possible_formats(boxes: Boxes) -> list[str]:
    """Return the formats that the values of `boxes` allow: fractions are small, and corners are ordered."""
    has_corners = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).sum() >= _MIN_ORDERED_SHARE * len(boxes)
    has_fractions = boxes.max(initial=0) <= _MAX_FRACTION
    return [
        name for name in BOX_FORMATS if (has_corners or "wh" in name) and (has_fractions or name[-1] != "n")
    ]


def get_label_format(dataset: Dataset) -> str:
    """Return the box format that the data set's file format defines."""
    return _LABEL_FORMATS.get(dataset.format, "xywh")


def restore_label_values(dataset: Dataset, rows: NDArray[np.intp] | slice) -> Boxes:
    """Return the four numbers of the ground-truth `rows` as the label files have them."""
    boxes, box_format = dataset.truth.boxes_xywh[rows], get_label_format(dataset)
    if box_format == "xywh":
        return boxes
    if box_format == "xyxy":
        return convert_xywh_to_xyxy(boxes)
    sizes = dataset.sizes[dataset.truth.images[rows]]
    return convert_xyxy_to_cxcywh(convert_xywh_to_xyxy(boxes)) / np.tile(sizes, 2)


def reinterpret_labels(dataset: Dataset, box_format: str) -> Dataset:
    """Return `dataset` with the numbers in its label files read as `box_format`."""
    if box_format == get_label_format(dataset):
        return dataset
    values, sizes = restore_label_values(dataset, slice(None)), dataset.sizes[dataset.truth.images]
    boxes = convert_to_xywh(values, box_format, sizes)
    if box_format.endswith("n") and not sizes.all():
        raise InvalidInputError(
            f"{dataset.source} lacks the `width` and `height` that {box_format} boxes need"
        )
    validate_boxes(
        boxes, f"{dataset.source}, read as {box_format},", lambda index: str(values[index].tolist())
    )
    return replace(dataset, truth=replace(dataset.truth, boxes_xywh=boxes, areas=boxes[:, 2] * boxes[:, 3]))
