"""The second-stage weights that clients have uploaded. Only the event loop's thread uses them."""

import re

from cachetools import LRUCache

from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError, OwlbenchError
from owlbench.rpc.vocabulary_serialization import deserialize_weights
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary.second_stage import NetworkWeights

_MIN_ENTRY_BYTES = 2**16  # counted for smaller weights, so that the entry count is bounded too


class WeightsMissingError(OwlbenchError):
    def __init__(self, digest: str, server_id: str) -> None:
        super().__init__(
            f"the server does not hold the second stage's weights (digest {digest}); "
            "repeat the request with vocabulary.second_stage.weights set"
        )
        self.server_id = server_id


class WeightsCache:
    """Weights by digest, within `max_bytes`. The least recently used are evicted."""

    def __init__(self, max_bytes: int, server_id: str) -> None:
        self._server_id = server_id
        self._entries: LRUCache[str, NetworkWeights] = LRUCache(
            max_bytes, lambda weights: max(len(weights.data), _MIN_ENTRY_BYTES)
        )

    @property
    def byte_count(self) -> float:
        return self._entries.currsize

    def receive_weights(self, message: pb.SecondStage) -> NetworkWeights:
        """Verify and store the weights in `message` or, if it has none, look up its digest."""
        if message.HasField("weights"):
            weights = deserialize_weights(message)
            return self._entries.setdefault(weights.digest, weights)
        if not re.fullmatch("[0-9a-f]{64}", message.digest):
            raise InvalidInputError(
                "a second stage needs its weights, or their SHA-256 in lower-case hexadecimal as its digest, "
                f"not {quote_value(message.digest)}"
            )
        if message.digest not in self._entries:
            raise WeightsMissingError(message.digest, self._server_id)
        return self._entries[message.digest]
