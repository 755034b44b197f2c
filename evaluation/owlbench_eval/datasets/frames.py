"""The coordinate frame of an image's labels: upright, or as stored before EXIF orientation is applied."""

import numpy as np
from numpy.typing import NDArray

from owlbench.images import ImageHeader

Size = tuple[int, int] | NDArray[np.int64]  # width and height as the labels state them; 0 where they do not


def fits_frame(stated_wh: Size, header: ImageHeader) -> bool:
    """Return whether `stated_wh` is the image's upright or stored size. A dimension of 0 or less matches."""
    return _is_same_size(stated_wh, header.width, header.height) or _is_stored_frame(stated_wh, header)


def to_label_frame[F: (np.float32, np.float64)](
    boxes_xyxy: NDArray[F], stated_wh: Size, header: ImageHeader
) -> NDArray[F]:
    """Transform (N, 4) boxes from upright pixels to the frame of the labels."""
    if not _is_stored_frame(stated_wh, header):
        return boxes_xyxy
    return _transpose_boxes(_flip_boxes(boxes_xyxy, header))


def to_upright[F: (np.float32, np.float64)](
    boxes_xyxy: NDArray[F], stated_wh: Size, header: ImageHeader
) -> NDArray[F]:
    """Transform (N, 4) boxes from the frame of the labels to upright pixels."""
    if not _is_stored_frame(stated_wh, header):
        return boxes_xyxy
    return _flip_boxes(_transpose_boxes(boxes_xyxy), header)


def _is_same_size(stated_wh: Size, width: int, height: int) -> bool:
    return all(
        stated <= 0 or stated == actual for stated, actual in zip(stated_wh, (width, height), strict=True)
    )


def _is_stored_frame(stated_wh: Size, header: ImageHeader) -> bool:
    # Orientations 2 to 4 keep the size, so both frames match, and upright takes precedence.
    return (
        header.orientation >= 5
        and not _is_same_size(stated_wh, header.width, header.height)
        and _is_same_size(stated_wh, header.height, header.width)
    )


def _transpose_boxes[F: (np.float32, np.float64)](boxes_xyxy: NDArray[F]) -> NDArray[F]:
    return boxes_xyxy[:, [1, 0, 3, 2]]


def _flip_boxes[F: (np.float32, np.float64)](upright_xyxy: NDArray[F], header: ImageHeader) -> NDArray[F]:
    """Apply the flips that follow the transposition in EXIF orientations 5 to 8."""
    boxes = upright_xyxy.copy()
    if header.orientation in (6, 7):
        boxes[:, [0, 2]] = header.width - boxes[:, [2, 0]]
    if header.orientation in (7, 8):
        boxes[:, [1, 3]] = header.height - boxes[:, [3, 1]]
    return boxes
