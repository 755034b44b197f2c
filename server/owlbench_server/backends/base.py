"""The `Backend` protocol: the interface to a runtime that executes the two towers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from owlbench_server.preprocessing.views import View


class TowerOutput(NamedTuple):
    """The image tower's outputs for V square views of R regions, in float32 on the model's device."""

    boxes_cxcywh: Tensor  # (V, R, 4) as fractions of the view
    embeddings: Tensor  # (V, R, D)
    shift: Tensor  # (V, R)
    scale: Tensor  # (V, R)


class Backend(Protocol):
    """Executes the image and text towers. Implementations are thread-safe."""

    tokenizer_json: str
    worker_count: int  # the optimal number of concurrent calls to run_images
    batch_size: int  # the optimal number of views per call

    def run_images(self, views: Sequence[View], *, throughput_mode: bool) -> TowerOutput:
        """Run the image tower on `views`. `throughput_mode` means that other workers are busy too."""
        ...

    def run_texts(self, token_ids: NDArray[np.int64]) -> NDArray[np.float32]: ...

    def warm_up(self) -> None:
        """Compile and run the image tower, so that the first calls have no start-up latency."""
        ...
