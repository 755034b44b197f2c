"""Admission control: the bound on accepted work. Only the event loop's thread changes its state."""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable

from owlbench.errors import OverloadedError, UnavailableError

_PUSHBACK_RANGE_MS = (20, 2000)


class QueueFullError(OverloadedError):
    def __init__(self, pushback_ms: int) -> None:
        super().__init__(f"the server's queue is full; try again in {pushback_ms} ms")
        self.pushback_ms = pushback_ms


class Admission:
    """Counts the admitted requests that have no reply yet, and their bytes."""

    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.request_count = 0
        self.byte_count = 0
        self.closed = asyncio.Event()
        self.max_requests = max_requests
        self._max_bytes = max_bytes
        self._drained = asyncio.Event()
        self._reference_counts: Counter[Hashable] = Counter()  # of the reservations
        self._mean_latency = 0.0  # seconds, a moving average

    def has_capacity(self, size: int, unsent_bytes: int = 0) -> bool:
        return self.request_count < self.max_requests and self._has_byte_capacity(size, unsent_bytes)

    def validate_capacity(self, size: int = 0, unsent_bytes: int = 0) -> None:
        self.validate_open()
        if not self.has_capacity(size, unsent_bytes):
            raise self._make_queue_full_error()

    def admit_request(self, size: int, unsent_bytes: int = 0) -> "Ticket":
        """Count a complete request of `size` bytes, or raise QueueFullError or UnavailableError.

        `unsent_bytes`, the replies that its client has not read, count against the limit for this request
        only.
        """
        self.validate_capacity(size, unsent_bytes)
        self.request_count += 1
        self.byte_count += size
        return Ticket(self, size, unsent_bytes)

    def validate_open(self) -> None:
        if self.closed.is_set():
            raise UnavailableError("the server is stopping")

    async def drain_requests(self) -> None:
        """Reject new requests, and wait until the admitted ones have finished."""
        self.closed.set()
        if self.request_count:
            self._drained.clear()
            await self._drained.wait()

    def _has_byte_capacity(self, size: int, unsent_bytes: int) -> bool:
        # An empty queue admits a request of any size: otherwise no retry of it could ever succeed.
        used_bytes = self.byte_count + unsent_bytes
        return used_bytes == 0 or used_bytes + size <= self._max_bytes

    def _make_queue_full_error(self) -> QueueFullError:
        # About a quarter of a full queue finishes within this delay.
        low, high = _PUSHBACK_RANGE_MS
        return QueueFullError(min(max(round(self._mean_latency * 1000 / 4), low), high))

    def _add_reservation(self, key: Hashable, size: int, unsent_bytes: int) -> None:
        if key not in self._reference_counts:
            is_only_request = self.request_count == 1 and not unsent_bytes
            if not (is_only_request or self._has_byte_capacity(size, unsent_bytes)):
                raise self._make_queue_full_error()
            self.byte_count += size
        self._reference_counts[key] += 1

    def _release_reservation(self, key: Hashable, size: int) -> None:
        self._reference_counts[key] -= 1
        if not self._reference_counts[key]:
            del self._reference_counts[key]
            self.byte_count -= size

    def _remove_request(self, size: int, latency: float) -> None:
        self.request_count -= 1
        self.byte_count -= size
        self._mean_latency += (latency - self._mean_latency) / 8
        if not self.request_count:
            self._drained.set()


class Ticket:
    """One admitted request."""

    def __init__(self, admission: Admission, size: int, unsent_bytes: int) -> None:
        self._admission = admission
        self._size = size
        self._unsent_bytes = unsent_bytes
        self._reservations: list[tuple[Hashable, int]] = []
        self._admission_time = time.perf_counter()

    def reserve_bytes(self, size: int, key: Hashable = None) -> None:
        """Count memory that the request will allocate, or raise. Requests with an equal `key` share it."""
        key = object() if key is None else key
        self._admission._add_reservation(key, size, self._unsent_bytes)
        self._reservations.append((key, size))

    def release(self) -> None:
        for key, size in self._reservations:
            self._admission._release_reservation(key, size)
        self._admission._remove_request(self._size, time.perf_counter() - self._admission_time)
