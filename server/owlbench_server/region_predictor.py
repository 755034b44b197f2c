"""The encode-then-decode predictor: each image is encoded once, and decoded for every request."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, groupby, islice, repeat, tee
from typing import Any

from owlbench._internal.pipelining import map_pipelined
from owlbench.encoder import EncodedImage, Encoder
from owlbench.errors import InvalidImageError
from owlbench.images import open_image
from owlbench.regions import Regions
from owlbench.request import DetectionRequest
from owlbench_server.postprocessing.decode import validate_score_count
from owlbench_server.postprocessing.queries import make_queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.predictor import Prediction, Tracker
from owlbench_server.second_stage.crops import decode_crop_source
from owlbench_server.second_stage.decode import decode_request

_BATCH_REGION_COUNT = 16 * 576
_THREAD_COUNT = 2  # most of decoding's operations are too small for torch to parallelise


@dataclass(frozen=True)
class RegionPredictor:
    """Takes regions from `encoder`, which may be a cache, and decodes them on `device`."""

    encoder: Encoder
    device: str = "cpu"

    def predict(
        self, images: Iterable[EncodedImage], requests: Sequence[DetectionRequest], track: Tracker = iter
    ) -> Iterator[Prediction]:
        tiles = requests[0].options.tiles
        region_count = self.encoder.info.regions * tiles.view_count
        queries = [make_queries(request.vocabulary, self.encoder, self.device) for request in requests]
        validate_score_count(region_count, max(len(entry.vectors) for entry in queries))

        needs_sources = any(request.vocabulary.second_stage for request in requests)
        source_images: Iterator[EncodedImage] = repeat(b"")
        encoder_images = images
        if needs_sources:  # a reusable `images` stays as it is, since a cache lookup saves hashing
            encoder_images, source_images = (
                tee(images) if isinstance(images, Iterator) else (images, iter(images))
            )

        def decode_batch(items: Sequence[Any], batch_images: Sequence[EncodedImage]) -> Prediction:
            if isinstance(items[0], InvalidImageError):
                return items[0]
            try:
                sources = [
                    decode_crop_source(open_image(each), tiles) for each in batch_images if needs_sources
                ]
            except InvalidImageError as error:  # the file has changed since it was encoded
                return error
            regions = RegionBatch.from_regions(items, self.device)
            return [
                decode_request(regions, request_queries, request, sources, self.encoder.info.precision)
                for request_queries, request in zip(queries, requests, strict=True)
            ]

        # A second stage takes one image at a time, which bounds the decoded pixels.
        encoded = track(self.encoder.embed_images(encoder_images, tiles))
        batches = batch_regions(encoded, _BATCH_REGION_COUNT if needs_sources else region_count)
        with ThreadPoolExecutor(_THREAD_COUNT, "owlbench-decode") as executor:
            yield from map_pipelined(
                lambda items: executor.submit(decode_batch, items, [*islice(source_images, len(items))]),
                batches,
                _THREAD_COUNT + 1,
            )


def batch_regions[T: Regions | InvalidImageError](
    items: Iterable[T], region_count: int
) -> Iterator[tuple[T, ...]]:
    """Yield consecutive images of `region_count` regions each in batches, and each error alone."""
    for is_error, group in groupby(items, lambda item: isinstance(item, InvalidImageError)):
        yield from batched(group, 1 if is_error else math.ceil(_BATCH_REGION_COUNT / region_count))
