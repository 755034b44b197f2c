"""Perceptual hashes, which recognise an image after recompression, resizing or conversion.

A hash is a 16 × 16 greyscale thumbnail. The usual 64-bit hashes cannot tell one camera's frames apart.
Vocabulary files store these hashes: a change to the computation needs a new `TOKEN_PREFIX`.
"""

import base64
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from owlbench.encoder import EncodedImage
from owlbench.errors import InvalidImageError
from owlbench.images import open_image

TOKEN_PREFIX = "p1:"

_SIDE = 16
_TOKEN = re.compile(TOKEN_PREFIX + r"([A-Za-z0-9+/]{342}==)")
# The distance between two hashes is their largest difference in grey level.
_COPY_DISTANCE = 2  # recompression stays within this
_RESAMPLED_DISTANCE = 8  # resizing stays within this, but so do some frames of a fixed camera
_MIN_RUNNER_UP_RATIO = 16  # so beyond _COPY_DISTANCE, the second nearest hash must be this much further away
_CANDIDATE_COUNT = 4
_CHUNK_ROWS = 512


def compute_perceptual_hash(source: EncodedImage) -> bytes | None:
    """Return the image's hash, or None if it cannot be read."""
    try:
        image = open_image(source)
        greyscale = image.decode_pixels(min_size=(16 * _SIDE, 16 * _SIDE)).convert("L")
    except InvalidImageError:
        return None
    # A reduced JPEG's size is rounded up; `box` excludes that padding.
    reduction = round(image.header.width / greyscale.width)
    box = (0, 0, image.header.width / reduction, image.header.height / reduction)
    return greyscale.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box).tobytes()


def encode_token(perceptual_hash: bytes) -> str:
    """Return the hash as an entry of `Vocabulary.fitted_on`."""
    return TOKEN_PREFIX + base64.b64encode(perceptual_hash).decode()


def decode_tokens(fitted_on: Iterable[str]) -> list[bytes]:
    """Return the perceptual hashes among the entries of `Vocabulary.fitted_on`."""
    return [base64.b64decode(match[1]) for token in fitted_on if (match := _TOKEN.fullmatch(token))]


def find_copies(hashes: Sequence[bytes], references: Sequence[bytes]) -> NDArray[np.bool_]:
    """Return (N,) whether each of `hashes` matches one of `references`, which must not be empty."""
    pixels, reference_pixels = (
        np.frombuffer(b"".join(group), np.uint8).reshape(-1, _SIDE**2).astype(np.float32) - 128
        for group in (hashes, references)
    )
    half_norms = np.square(reference_pixels).sum(axis=1) / 2
    candidate_count = min(_CANDIDATE_COUNT, len(references))
    is_copy = np.zeros(len(hashes), bool)
    for start in range(0, len(hashes), _CHUNK_ROWS):
        rows = pixels[start : start + _CHUNK_ROWS]
        # The Euclidean nearest neighbours, from one matrix product, are the candidates.
        order = np.argpartition(half_norms - rows @ reference_pixels.T, candidate_count - 1)
        differences = reference_pixels[order[:, :candidate_count]] - rows[:, None]
        distances = np.sort(np.abs(differences).max(axis=2))
        runner_up = distances[:, min(1, candidate_count - 1)]
        tolerance = (runner_up / _MIN_RUNNER_UP_RATIO).clip(_COPY_DISTANCE, _RESAMPLED_DISTANCE)
        is_copy[start : start + _CHUNK_ROWS] = distances[:, 0] <= tolerance
    return is_copy
