"""Retry with exponential backoff, and the mapping from gRPC statuses to owlbench's errors."""

import random
import re
import time
from dataclasses import dataclass

import grpc

from owlbench import errors
from owlbench.rpc import serialization

_INITIAL_BACKOFF_SECONDS = 0.1  # doubles after each failure
_MAX_BACKOFF_SECONDS = 2.0
_DEFAULT_RETRIES = 8  # about nine seconds, longer than a server restart
_RETRIES_BEFORE_FIRST_REPLY = 4  # a wrong address is likelier than a restart

# gRPC reports a connection that is lost during a call as any of these.
_TRANSIENT_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN)
# The balancer's message for a server whose health is NOT_SERVING, and the messages of that server.
_NOT_SERVING = re.compile("backend unhealthy|the server is (still loading|stopping)")


@dataclass
class RetryPolicy:
    """The timeout and retry limit that one client's calls share."""

    server: str
    timeout: float | None
    retries: int | None
    has_connected: bool = False  # whether any call has succeeded

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < 1e9:
            raise errors.InvalidInputError(f"timeout must be seconds above 0, or None, not {self.timeout!r}")
        if self.retries is not None and self.retries < 0:
            raise errors.InvalidInputError(f"retries must be 0 or more, not {self.retries!r}")


def read_trailers(error: grpc.RpcError) -> dict[str, str]:
    return dict(iter(error.trailing_metadata() or ()))  # type: ignore[arg-type]


class RetryState:
    """The deadline and failure count of one call, across its attempts."""

    def __init__(self, policy: RetryPolicy, image_name: str | None) -> None:
        self._policy = policy
        self._image_name = image_name
        self._start_time = time.monotonic()
        self._failure_count = 0

    def get_remaining_seconds(self) -> float | None:
        timeout = self._policy.timeout
        return None if timeout is None else timeout - (time.monotonic() - self._start_time)

    def get_retry_delay(self, error: grpc.RpcError) -> float:
        """Record a failed attempt, and return the seconds to wait before the next.

        Raises the matching OwlbenchError if `error` is not transient, or if no retries or time remain.
        """
        code, details = error.code(), error.details() or ""
        trailers = read_trailers(error)
        kind = trailers.get(serialization.ERROR_KIND_KEY)
        retries = self._policy.retries
        if retries is None:
            server_exists = self._policy.has_connected or kind or _NOT_SERVING.search(details)
            retries = _DEFAULT_RETRIES if server_exists else _RETRIES_BEFORE_FIRST_REPLY
        backoff = min(_INITIAL_BACKOFF_SECONDS * 2.0 ** min(self._failure_count, 16), _MAX_BACKOFF_SECONDS)
        pushback_ms = int(trailers.get(serialization.PUSHBACK_KEY, 0))
        delay = max(backoff, pushback_ms / 1000) * random.uniform(1, 1.25)
        self._failure_count += 1
        remaining_seconds = self.get_remaining_seconds()
        if (
            code in _TRANSIENT_CODES
            and self._failure_count <= retries
            and (remaining_seconds is None or delay < remaining_seconds)
        ):
            return delay
        raise self._make_error(code, details, kind) from None

    def _make_error(self, code: grpc.StatusCode, details: str, kind: str | None) -> errors.OwlbenchError:
        server = self._policy.server
        if kind == serialization.IMAGE_ERROR:
            return errors.InvalidImageError(f"{self._image_name}: " if self._image_name else "", details)
        if kind == serialization.OVERLOADED_ERROR:
            return errors.OverloadedError(f"{server} is overloaded: {details}")
        match code:
            case grpc.StatusCode.INVALID_ARGUMENT:
                return errors.InvalidInputError(details)
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return errors.InvalidInputError(f"the request is too large for {server}: {details}")
            case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
                return errors.AuthError(
                    f"{server} refused the call: {details}; set OWLBENCH_TOKEN or `token`"
                )
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return errors.DeadlineError(f"{server} did not answer in time ({self._policy.timeout} s)")
            case grpc.StatusCode.UNIMPLEMENTED:
                return errors.UnavailableError(
                    f"{server} is not an owlbench server, or its release is too old for this call: {details}"
                )
            case _ if _NOT_SERVING.search(details):
                return errors.UnavailableError(f"{server} is loading its model or stopping; try again soon")
            case _ if code in _TRANSIENT_CODES:
                return errors.UnavailableError(
                    f"cannot reach {server}; check that `owlbench serve` runs there, and that both ends "
                    f"agree on TLS and certificates ({details})"
                )
        return errors.ServerError(f"{server} failed with {code.name}: {details}")
