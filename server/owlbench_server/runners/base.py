"""The `ModelRunner` base class: the model interface that `Detector` and the service use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from owlbench._internal.arrays import Embeddings
from owlbench.detections import Detections
from owlbench.encoder import EncoderInfo, make_no_regions_error
from owlbench.errors import OwlbenchError
from owlbench.images import ImageInput
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions
from owlbench.request import DetectionRequest
from owlbench.vocabulary import Vocabulary


class ModelRunner(ABC):
    """A thread-safe model. The `submit_` methods never block, and cancelling their future drops the work."""

    info: EncoderInfo
    capacity: int  # the number of images in flight that keeps the model busy
    batch_callback: Callable[[int], None] | None = None  # called with the size of each forward pass
    _is_closed = False

    @abstractmethod
    def submit_detect(
        self, image: ImageInput, request: DetectionRequest, *, bgr: bool = False
    ) -> Future[Detections]: ...

    @abstractmethod
    def submit_queries(self, vocabulary: Vocabulary) -> Future[Any]:
        """Prepare `vocabulary`. The future raises InvalidInputError if the model cannot use it."""

    @abstractmethod
    def warm_up(self) -> None:
        """Load and run the model now, so that the first request has no start-up latency."""

    def submit_image(self, image: ImageInput, tiles: TileGrid = WHOLE_FRAME) -> Future[Regions]:
        raise make_no_regions_error(self.info)

    def submit_texts(self, texts: Sequence[str]) -> Future[Embeddings]:
        raise make_no_regions_error(self.info)

    def estimate_query_bytes(self, vocabulary: Vocabulary) -> int:
        """Return an upper bound on the memory that `submit_queries` would allocate."""
        return 0

    def close(self) -> None:
        """Refuse further work. A subclass also finishes the work in flight, and stops its threads."""
        self._is_closed = True

    def _validate_open(self) -> None:
        if self._is_closed:
            raise OwlbenchError("the detector is closed")

    def _report_batch(self, size: int) -> None:
        if self.batch_callback:
            self.batch_callback(size)
