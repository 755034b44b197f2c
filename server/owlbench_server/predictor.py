"""The `Predictor` protocol, and its implementation on `detect_many`. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import TYPE_CHECKING, Any, Protocol, cast

from owlbench.detection_batch import DetectionBatch
from owlbench.detections import Detections
from owlbench.encoder import EncodedImage
from owlbench.errors import InvalidImageError
from owlbench.request import DetectionRequest

if TYPE_CHECKING:
    from owlbench.client import Client
    from owlbench_server.detector import Detector

# One batch per request, all for the same consecutive images; or the error of a single image.
Prediction = Sequence[DetectionBatch] | InvalidImageError
# Passes through an iterator that has one item per image, to report progress.
Tracker = Callable[[Iterator[Any]], Iterable[Any]]


class Predictor(Protocol):
    """Maps images and vocabularies to detections, whatever the model and wherever it runs."""

    def predict(
        self, images: Iterable[EncodedImage], requests: Sequence[DetectionRequest], track: Tracker = iter
    ) -> Iterator[Prediction]:
        """Yield the predictions for `images` in order, in bounded memory. `requests` share their `tiles`."""
        ...


@dataclass(frozen=True)
class PerImagePredictor:
    """Runs any model, in process or on a server, once for each image and request."""

    detector: "Detector | Client"

    def predict(
        self, images: Iterable[EncodedImage], requests: Sequence[DetectionRequest], track: Tracker = iter
    ) -> Iterator[Prediction]:
        streams = [
            self.detector.detect_many(
                stream, vocabulary=request.vocabulary, return_errors=True, **request.options.to_dict()
            )
            for stream, request in zip(tee(images, len(requests)), requests, strict=True)
        ]
        for results in track(zip(*streams, strict=True)):
            errors = [result for result in results if isinstance(result, InvalidImageError)]
            yield (
                errors[0]
                if errors
                else [*map(DetectionBatch.from_detections, cast(list[Detections], results))]
            )
