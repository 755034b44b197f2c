"""The images that the first stage learns from: the training images, and optionally augmented copies."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from owlbench._internal.arrays import Indices, Mask
from owlbench_eval.inference import DatasetRunner


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """J images: the I training images in their order, followed by any copies. All regions are cached."""

    runner: DatasetRunner
    originals: Indices  # (J,) indices into the I training images

    @classmethod
    def from_runner(cls, runner: DatasetRunner) -> Self:
        return cls(runner, np.arange(len(runner), dtype=np.int32))

    @property
    def original_mask(self) -> Mask:
        """(J,) False for the copies, which are never scored as validation."""
        return np.asarray(self.originals == np.arange(len(self.originals)))

    def expand_mask(self, image_mask: Mask) -> Mask:
        """Return the (J,) mask of the images in the (I,) `image_mask` and of their copies."""
        return image_mask[self.originals]
