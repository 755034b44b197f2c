"""Scaling 16-bit samples to 8 bits. Cameras save 10, 12 or 14 bits in them, and rarely record which."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

_MAX_HOT_PIXEL_FRACTION = 0.001
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# With the opposite byte order, Pillow's decoder keeps the low byte of each sample.
_LOW_BYTE_RAW_MODES = {
    f"{channels};16{order}": f"{channels};16{opposite_order}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, opposite_order in _OPPOSITE_BYTE_ORDERS.items()
}


def scale_to_8_bits(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Return (H, W) or (H, W, C) `samples` from 0 to 65,535, scaled from the smallest depth that fits."""
    if samples.ndim == 3 and samples.shape[2] == 4:  # alpha has its own depth
        return np.dstack([scale_to_8_bits(samples[:, :, :3]), scale_to_8_bits(samples[:, :, 3])])
    shifted = samples >> (estimate_bit_depth(Image.fromarray((samples >> 8).astype(np.uint8))) - 8)
    return np.asarray(np.minimum(shifted, 255, out=shifted), np.uint8)


def estimate_bit_depth(high_bytes: Image.Image) -> int:
    """Return 8, 10, 12, 14 or 16: the fewest bits that hold every sample, except for rare saturated ones."""
    counts = np.reshape(high_bytes.histogram(), (-1, 256))[:3].sum(axis=0)
    if counts[255] < _MAX_HOT_PIXEL_FRACTION * counts.sum():
        counts[255] = 0
    bit_count = int(np.flatnonzero(counts).max(initial=0)).bit_length()
    return 8 + bit_count + bit_count % 2


def has_16_bit_colour(image: Image.Image) -> bool:
    """Return whether `image` is an unloaded 16-bit colour PNG or TIFF. Pillow keeps only its high bytes."""
    tiles = getattr(image, "tile", [])
    return bool(tiles) and _get_decoder_arguments(tiles[0])[0] in _LOW_BYTE_RAW_MODES


def decode_low_bytes(image: ImageFile.ImageFile) -> NDArray[np.uint8]:
    """Return the (H, W, C) low bytes of an image that `has_16_bit_colour`."""
    for index, tile in enumerate(image.tile):
        raw_mode, *arguments = _get_decoder_arguments(tile)
        image.tile[index] = tile._replace(args=(_LOW_BYTE_RAW_MODES[raw_mode], *arguments))
    return np.asarray(image)


def _get_decoder_arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)
