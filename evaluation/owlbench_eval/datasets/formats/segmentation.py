"""The bounding box of a COCO `segmentation`: polygons, or a run-length encoding (RLE) of a mask."""

from typing import Annotated

import msgspec
import numpy as np

from owlbench_eval.datasets.formats.boxes import Box, enclose_points

_Side = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class _Rle(msgspec.Struct):
    size: tuple[_Side, _Side]  # height, width
    counts: list[int] | str  # alternating runs of 0 and 1, in column-major order


_DECODER = msgspec.json.Decoder(list[float | list[float | list[float]]] | _Rle | None, strict=False)


def compute_segmentation_box(segmentation_json: msgspec.Raw) -> Box | None:
    """Return the xywh box, or None for an empty segmentation. Raises `ValueError` for a malformed one."""
    segmentation = _DECODER.decode(segmentation_json)
    if isinstance(segmentation, _Rle):
        return _compute_rle_box(segmentation)
    coordinates = np.concatenate([[], *map(np.ravel, segmentation or ())])
    if len(coordinates) % 2:
        raise ValueError("a polygon has an odd number of coordinates")
    return enclose_points(coordinates.tolist()) if len(coordinates) else None


def _compute_rle_box(rle: _Rle) -> Box | None:
    height, width = rle.size
    counts = _decompress_counts(rle.counts) if isinstance(rle.counts, str) else rle.counts
    if min(counts, default=0) < 0 or sum(counts) != height * width:
        raise ValueError(f"the RLE `counts` do not add up to its `size`, {height} × {width}")
    runs = np.cumsum(counts)[: len(counts) // 2 * 2].reshape(-1, 2)  # (R, 2) start and stop of each run of 1
    runs = runs[runs[:, 0] < runs[:, 1]]
    if not len(runs):
        return None
    x, y = np.divmod(runs - [0, 1], height)  # of each run's first and last pixel
    top, bottom = (0, height - 1) if (x[:, 0] < x[:, 1]).any() else (y.min(), y.max())
    return x.min(), top, x.max() - x.min() + 1, bottom - top + 1


def _decompress_counts(text: str) -> list[int]:
    """Decode pycocotools' string: signed integers of 5 bits per character, least significant first.

    From the fourth on, each is the difference from the count two before it.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - ord("0")
        value, shift = value | (bits & 0b11111) << shift, shift + 5
        if not bits & 0b100000 or shift > 64:
            value -= (bits >> 4 & 1) << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
