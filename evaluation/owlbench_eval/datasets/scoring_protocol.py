"""What the COCO and LVIS scoring protocols differ in, and the labels that LVIS adds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ScoringProtocol:
    name: str
    max_detections: int  # the default limit
    # True: the limit counts an image's detections of all classes, and is fixed.
    # False: it counts each class apart, and is raised if an image has more objects.
    has_image_limit: bool
    frequencies: tuple[str, ...] = ()  # the values of a class's `frequency`, each with its own mean AP
    recall_metrics: tuple[str, ...] = ("AR100", "ARs", "ARm", "ARl")  # AR100 is at the actual limit

    @property
    def frequency_metrics(self) -> tuple[str, ...]:
        return tuple(f"AP{frequency}" for frequency in self.frequencies)

    @property
    def ap_metrics(self) -> tuple[str, ...]:
        return "AP", "AP50", "AP75", "APs", "APm", "APl", *self.frequency_metrics


COCO = ScoringProtocol(
    "COCO", 100, has_image_limit=False, recall_metrics=("AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
)
LVIS = ScoringProtocol("LVIS", 300, has_image_limit=True, frequencies=("r", "c", "f"))


@dataclass(frozen=True, eq=False)
class FederatedLabels:
    """The image-level labels of a federated data set, in which each image is checked for a few classes."""

    # (I, C) every object of the class in the image has a box, including where it is verified to have none.
    # Elsewhere, an unmatched detection is neither true nor false.
    exhaustive: NDArray[np.bool_]
    frequencies: NDArray[np.str_]  # (C,) one of LVIS.frequencies, or "" if unknown

    def get_frequency_masks(self) -> dict[str, NDArray[np.bool_]]:
        """Return the (C,) class masks of APr, APc and APf, by name."""
        return dict(
            zip(LVIS.frequency_metrics, self.frequencies == np.array(LVIS.frequencies)[:, None], strict=True)
        )

    def remap_classes(self, new_indices: NDArray[np.integer], class_count: int) -> FederatedLabels:
        """Return the labels with class c at `new_indices[c]`: -1 drops it, and equal indices merge classes.

        A class that no index maps to is unverified in every image.
        """
        exhaustive = np.zeros((len(self.exhaustive), class_count), bool)
        frequencies = np.full(class_count, "")
        for index in np.flatnonzero(new_indices >= 0)[::-1]:  # the first of merged classes sets the frequency
            exhaustive[:, new_indices[index]] |= self.exhaustive[:, index]
            frequencies[new_indices[index]] = self.frequencies[index]
        return FederatedLabels(exhaustive, frequencies)
