"""Siblings: augmented variants of one source image, which Roboflow names `SOURCE.rf.HASH.jpg`."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_VARIANT_NAME = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+\.\w+")
# A source name on more files than this is generic, such as `image_jpg`, and identifies no source image.
_MAX_VARIANT_COUNT = 50


def group_siblings(file_names: Sequence[str]) -> NDArray[np.int32]:
    """Return (I,) group indices from 0. Siblings share a group; every other image is a singleton."""
    matches = [
        _VARIANT_NAME.fullmatch(name.rpartition("/")[2]) if ".rf." in name else None for name in file_names
    ]
    variant_counts = Counter(match[1] for match in matches if match)
    group_indices: dict[str | int, int] = {}
    keys = (
        match[1] if match and variant_counts[match[1]] <= _MAX_VARIANT_COUNT else index
        for index, match in enumerate(matches)
    )
    return np.array([group_indices.setdefault(key, len(group_indices)) for key in keys], np.int32)
