"""Receiving a client's vocabulary that has a second stage or example boxes."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from owlbench.encoder import Encoder
from owlbench.rpc.vocabulary_serialization import deserialize_vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary import Vocabulary
from owlbench.vocabulary.second_stage import NetworkWeights
from owlbench_server.example_resolver import ExampleResolver, Resolution, count_example_views
from owlbench_server.service.admission import Ticket
from owlbench_server.service.weights_cache import WeightsCache


class VocabularyReceiver:
    def __init__(self, encoder: Encoder, weights_cache: WeightsCache) -> None:
        self._info = encoder.info
        self._resolver = ExampleResolver(encoder)
        self._weights_cache = weights_cache
        # Not the loop's default executor, whose threads would all wait behind one long resolution.
        self._executor = ThreadPoolExecutor(1, "owlbench-examples")

    async def receive_vocabulary(self, message: pb.Vocabulary, ticket: Ticket) -> Resolution:
        """Return the vocabulary in `message`, with its weights attached and its examples resolved."""
        weights = None
        if message.HasField("second_stage"):
            # Before the first `await`, so that a stream's next item finds the weights.
            weights = self._weights_cache.receive_weights(message.second_stage)
            ticket.reserve_bytes(len(weights.data), weights.digest)  # the request may outlive an eviction
        vocabulary = await asyncio.to_thread(_parse_vocabulary, message, weights)
        if resolution := self._resolver.get_cached(vocabulary):
            return resolution
        region_bytes = self._info.regions * self._info.dimension * 2  # float16
        ticket.reserve_bytes(count_example_views(vocabulary) * region_bytes, vocabulary.hash)
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(
                self._executor.submit(self._resolver.resolve_examples, vocabulary, cancelled)
            )
        finally:
            cancelled.set()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def needs_receiver(message: pb.Vocabulary) -> bool:
    return message.HasField("second_stage") or bool(message.examples or message.example_images)


def _parse_vocabulary(message: pb.Vocabulary, weights: NetworkWeights | None) -> Vocabulary:
    vocabulary = deserialize_vocabulary(message, weights=weights)
    _ = vocabulary.hash  # slow the first time, so kept off the event loop
    return vocabulary
