"""The attempts of one call: what each sends, and when. The clients add only the I/O."""

from typing import Self

import grpc

from owlbench.rpc import serialization
from owlbench.rpc.calls import Call, serialize_weights_field
from owlbench.rpc.retry import RetryPolicy, RetryState, read_trailers
from owlbench.rpc.uploads import WeightUploads

_POLL_SECONDS = 0.02  # while another call uploads the weights that this one needs
_MAX_REFUSALS = 3  # then a call carries the weights regardless of other calls, so that it cannot starve


class Attempts[R]:
    """A context manager. Wait for `delay`, send `make_request()`, and report the reply or the error."""

    def __init__(self, call: Call[R], policy: RetryPolicy, uploads: WeightUploads) -> None:
        self.call = call
        self.delay = 0.0
        self.retry_state = RetryState(policy, call.image_name)
        self._policy = policy
        self._uploads = uploads
        self._digest = call.weights.digest if call.weights else ""
        self._refusal_count = 0  # for missing weights, which do not count as retries
        self._completed_count = 0  # of uploads, when the last attempt was sent
        self._has_claim = self._carries_weights = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release_claim(None)

    def make_request(self) -> bytes | None:
        """Return the next attempt's request, or None to wait for `delay` again."""
        if not self.call.weights:
            return self.call.request
        self._completed_count = self._uploads.completed_count
        self._has_claim = self._uploads.claim_upload(self._digest)
        self._carries_weights = self._has_claim or self._refusal_count >= _MAX_REFUSALS
        if self._carries_weights:
            return self.call.request + serialize_weights_field(self.call.weights)
        remaining_seconds = self.retry_state.get_remaining_seconds()
        has_time = remaining_seconds is None or remaining_seconds > 0
        if self._refusal_count and has_time and self._uploads.is_in_flight(self._digest):
            self.delay = _POLL_SECONDS
            return None
        return self.call.request

    def parse_reply(self, reply: bytes) -> R:
        self._policy.has_connected = True
        response = self.call.response_type.FromString(reply)
        if self._has_claim:
            self._release_claim(response.server_id)
        return self.call.parse_response(response)

    def record_failure(self, error: grpc.RpcError) -> None:
        """Set `delay`, or raise the matching OwlbenchError if there is to be no further attempt."""
        self._release_claim(None)
        trailers = read_trailers(error)
        is_refusal = trailers.get(serialization.ERROR_KIND_KEY) == serialization.WEIGHTS_ERROR
        if is_refusal and self._digest and not self._carries_weights:
            server_id = trailers.get(serialization.SERVER_ID_KEY, "")
            self._uploads.start_round(self._digest, server_id, self._completed_count)
            self._refusal_count += 1
            self.delay = 0.0
        else:
            self.delay = self.retry_state.get_retry_delay(error)

    def _release_claim(self, server_id: str | None) -> None:
        if self._has_claim:
            self._has_claim = False
            self._uploads.finish_upload(self._digest, server_id)
