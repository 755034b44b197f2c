"""Detecting copies, re-saves, mirror images and adjacent video frames by the correlation of thumbnails."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from owlbench.errors import InvalidImageError
from owlbench.images import open_image
from owlbench_eval.metrics.kernels import map_in_threads

Thumbnails = NDArray[np.float32]  # (I, side, side, 3), each with mean 0 and norm 1; all 0 for a blank image

SAME_SCENE_CORRELATION = 0.95
SAME_IMAGE_CORRELATION = 0.998

_THUMBNAIL_SIDE = 24
_CHUNK_ROWS = 512


def load_thumbnails(paths: Sequence[Path]) -> Thumbnails:
    thumbnails = np.array(map_in_threads(_load_thumbnail, paths), np.float32)
    return thumbnails.reshape(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE, 3)


def iter_similar_pairs(
    first: Thumbnails, second: Thumbnails, min_correlation: float
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield, in chunks, indices into `first` and `second` of the pairs that correlate, mirrored or not."""
    unmirrored, mirrored = (images.reshape(len(second), -1).T for images in (second, second[:, :, ::-1]))
    for start in range(0, len(first), _CHUNK_ROWS):
        chunk = first[start : start + _CHUNK_ROWS].reshape(-1, len(unmirrored))
        rows, columns = np.nonzero(np.maximum(chunk @ unmirrored, chunk @ mirrored) >= min_correlation)
        yield start + rows, columns


def _load_thumbnail(path: Path) -> NDArray[np.float32]:
    side = _THUMBNAIL_SIDE
    try:
        image = open_image(path).decode_pixels(min_size=(4 * side, 4 * side))
    except InvalidImageError:  # encoding reports unreadable images, after it has cached the others
        image = Image.new("RGB", (1, 1))
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32)
    centred: NDArray[np.float32] = pixels - pixels.mean(axis=(0, 1))
    return centred / max(float(np.linalg.norm(centred)), 1.0)
