"""The image tower's output, which is independent of the prompts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench.images import ImageHeader


@dataclass(frozen=True, eq=False)
class Regions:
    """One image's R regions. A query `q` scores `sigmoid((embeddings @ q + shift) * scale)` on them."""

    boxes: NDArray[np.float32]  # (R, 4) xyxy as fractions of the upright image, not yet clipped
    embeddings: NDArray[np.float16]  # (R, D) unit vectors
    shift: NDArray[np.float32]  # (R,)
    scale: NDArray[np.float32]  # (R,)
    width: int  # of the upright image, in pixels
    height: int
    orientation: int = 1  # the EXIF orientation that was applied to the file's pixels

    @property
    def header(self) -> ImageHeader:
        return ImageHeader(self.width, self.height, self.orientation)
