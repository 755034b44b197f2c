"""A semaphore whose acquisitions have weights, such as byte counts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WeightedSemaphore:
    """Grants weights in FIFO order. A weight above `capacity` waits until it is the only one acquired."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._acquired_weight = 0
        self._condition = threading.Condition()
        self._fairness_lock = threading.Lock()  # so that small weights cannot starve a large one

    def acquire(self, weight: int) -> None:
        with self._fairness_lock, self._condition:
            self._condition.wait_for(
                lambda: not self._acquired_weight or self._acquired_weight + weight <= self._capacity
            )
            self._acquired_weight += weight

    def release(self, weight: int) -> None:
        with self._condition:
            self._acquired_weight -= weight
            self._condition.notify()

    @contextmanager
    def hold_weight(self, weight: int) -> Iterator[None]:
        self.acquire(weight)
        try:
            yield
        finally:
            self.release(weight)
