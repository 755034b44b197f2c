"""The content of a results file in its own terms, before it is matched with a data set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench_eval.datasets.model import Id


@dataclass(frozen=True, eq=False)
class ResultsTable:
    """N detections on K images and L classes. A key is an id or a name, as the file has it."""

    source: str
    image_keys: Sequence[Id]  # (K,)
    class_keys: Sequence[Id]  # (L,)
    images: NDArray[np.int32]  # (N,) indices into image_keys
    classes: NDArray[np.int32]  # (N,) indices into class_keys
    boxes: NDArray[np.float64]  # (N, 4)
    scores: NDArray[np.float64]  # (N,)
    box_format: str | None = None  # None for a `bbox`, which tools fill in several formats
    file_names: Sequence[Id] | None = None  # (K,)
    class_names: Sequence[Id] | None = None  # (L,)
    sizes: NDArray[np.float64] | None = None  # (K, 2) width and height as stated; 0 where not
    lists_images: bool = False  # image_keys has every processed image, even one without detections
    has_class_indices: bool = False  # class_keys are positions in the model's class list, from 0
    polygon_boxes: NDArray[np.float64] | None = None  # (N, 4) where the rows could also be polygons
    notices: tuple[str, ...] = ()


class KeyEncoder(dict[Id, int]):
    """Map each key to its index, in the order of first appearance."""

    def __missing__(self, key: Id) -> int:
        self[key] = len(self)
        return self[key]

    def encode_keys(self, keys: Sequence[Id]) -> NDArray[np.int32]:
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))
