"""Conversion of an image to the square views that the tower takes, matching the checkpoint's processor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from owlbench.images import ImageHeader, OpenImage
from owlbench.options import TileGrid
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.preprocessing.tiles import Window, compute_required_size, compute_windows

View = NDArray[Any]  # (S, S, 3) RGB from 0 to 255

# JPEGs reduce by halves, and a quarter of a 12-megapixel photo is 750 pixels high: just short of 768.
_MIN_DECODE_SCALE = 0.97


@dataclass(frozen=True, eq=False)
class Views:
    """The tower inputs of one image: the whole frame, then each tile."""

    pixels: list[View]
    extents: list[Window]  # each view's window in the image; above 1 where it is padded
    header: ImageHeader


def make_blank_view(checkpoint: Checkpoint, precision: str) -> View:
    """Return a view of zeros: uint8, or float32 to match OWLv2's processor, which does not round."""
    is_unrounded = checkpoint.model_type == "owlv2" and precision == "float32"
    return np.zeros(
        (checkpoint.image_size, checkpoint.image_size, 3), np.float32 if is_unrounded else np.uint8
    )


def make_views(image: OpenImage, grid: TileGrid, checkpoint: Checkpoint, precision: str) -> Views:
    """Decode `image`, and return its views for `grid`.

    Unless `precision` is float32, a large JPEG is decoded at a reduced size close to the tower's input size.
    """
    side, is_exact = checkpoint.image_size, precision == "float32"
    pil_image = image.decode_pixels(
        None if is_exact else compute_required_size(grid, round(side * _MIN_DECODE_SCALE))
    )
    width, height = pil_image.size
    pixels: list[View] = []
    extents = []
    for window in compute_windows(grid):
        left, top = int(window[0] * width), int(window[1] * height)
        right, bottom = max(left + 1, round(window[2] * width)), max(top + 1, round(window[3] * height))
        tile = pil_image.crop((left, top, right, bottom)) if pixels else pil_image
        if checkpoint.model_type == "owlv2":
            view = _pad_and_resize(np.asarray(tile), side)
            pixels.append(view if is_exact else view.round().astype(np.uint8))
            padded_side = max(right - left, bottom - top)
            right, bottom = left + padded_side, top + padded_side
        else:
            pixels.append(
                _resize_to_square(tile, side, checkpoint.image_processor.resample, is_exact=is_exact)
            )
        extents.append((left / width, top / height, right / width, bottom / height))
    return Views(pixels, extents, image.header)


def estimate_peak_bytes(header: ImageHeader, checkpoint: Checkpoint) -> int:
    """Return an upper bound on the bytes that `make_views` allocates: the decoded image and its copies."""
    return header.width * header.height * (24 if checkpoint.model_type == "owlv2" else 14)


def _resize_to_square(pil_image: Image.Image, side: int, resample: int, *, is_exact: bool) -> View:
    if is_exact or resample != Image.Resampling.BICUBIC:
        return np.asarray(pil_image.resize((side, side), resample))
    # torch has Pillow's filter in SIMD form: five times as fast, and off by one in a few values per thousand.
    pixels = torch.from_numpy(np.array(pil_image))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(pixels, (side, side), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def _pad_and_resize(pixels: NDArray[np.uint8], side: int) -> View:
    """Preprocess as OWLv2 does: pad with black to a square, blur against aliasing, and sample bilinearly."""
    padded_side = max(pixels.shape[:2])
    long_axis = int(pixels.shape[1] == padded_side)  # goes first, so that the image only ever shrinks
    values: NDArray[Any] = pixels
    for axis in (long_axis, 1 - long_axis):
        transposed = values.swapaxes(0, axis)
        resized = _build_resampling_matrix(len(transposed), padded_side, side) @ transposed.reshape(
            len(transposed), -1
        )
        values = resized.reshape(side, -1, 3).swapaxes(0, axis)
    return np.ascontiguousarray(values)


def _build_resampling_matrix(length: int, padded_length: int, side: int) -> Any:
    """Return the sparse (side, length) matrix that pads, blurs and samples one axis. Padding is implicit."""
    from scipy.sparse import csr_array

    factor = padded_length / side
    sigma = max((factor - 1) / 2, 1e-9)
    radius = int(4 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    kernel /= kernel.sum()
    lower_index, fraction = np.divmod((np.arange(side)[:, None] + 0.5) * factor - 0.5, 1)
    weights = (1 - fraction) * np.append(kernel, 0) + fraction * np.append(0, kernel)
    taps = np.abs(lower_index.astype(int) + np.arange(-radius, radius + 2))
    taps = np.abs(padded_length - 1 - np.abs(padded_length - 1 - taps)).clip(
        max=padded_length - 1
    )  # mirrored at both ends
    is_inside = taps < length
    return csr_array(
        (weights[is_inside], (is_inside.nonzero()[0], taps[is_inside])), (side, length), dtype=np.float32
    )
