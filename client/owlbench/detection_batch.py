"""The detections of several images, as every predictor returns them."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from owlbench.detections import Detections
from owlbench.request import DetectionRequest


@dataclass(frozen=True, eq=False)
class DetectionBatch:
    """N detections on B images, ordered by image and then by descending score."""

    counts: NDArray[np.int64]  # (B,) detections on each image
    sizes: NDArray[np.int64]  # (B, 2) width and height of the upright image
    truncated: NDArray[np.bool_]  # (B,) whether top_k dropped detections that reached their threshold
    class_indices: NDArray[np.int32]  # (N,) into the vocabulary's classes
    scores: NDArray[np.float32]  # (N,)
    boxes: NDArray[np.float32]  # (N, 4) xyxy in pixels of the upright image
    region_indices: NDArray[np.int64] | None = None  # (N,) where the detections were decoded from regions

    @classmethod
    def from_detections(cls, detections: Detections) -> Self:
        """Return a batch of one image. `detections.class_ids` must index the vocabulary's classes."""
        return cls(
            np.array([len(detections)]),
            np.array([(detections.width, detections.height)]),
            np.array([detections.truncated]),
            detections.class_ids.astype(np.int32),
            detections.scores,
            detections.boxes,
        )

    def get_image_slices(self) -> list[slice]:
        """Return each image's rows in the (N,) arrays."""
        return [slice(*bounds) for bounds in pairwise(accumulate(self.counts.tolist(), initial=0))]

    def split_by_image(self, request: DetectionRequest, revision: str) -> list[Detections]:
        """Return each image's `Detections`, labelled by `request` and the model's `revision`."""
        class_names, class_indices = list(request.vocabulary.classes), self.class_indices.tolist()
        labels = [class_names[index] for index in class_indices]
        class_ids = np.array([request.class_ids[index] for index in class_indices], np.int64)
        images = zip(self.get_image_slices(), self.sizes.tolist(), self.truncated.tolist(), strict=True)
        return [
            Detections(
                boxes=self.boxes[rows],
                scores=self.scores[rows],
                labels=labels[rows],
                class_ids=class_ids[rows],
                width=width,
                height=height,
                revision=revision,
                vocabulary_hash=request.hash,
                truncated=truncated,
            )
            for rows, (width, height), truncated in images
        ]
