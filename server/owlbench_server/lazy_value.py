"""Thread-safe lazy initialisation."""

import threading
from collections.abc import Callable


class LazyValue[T]:
    """Calls `factory` once, on the first call, and returns the cached result afterwards."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._values: list[T] = []
        self._lock = threading.Lock()

    def __call__(self) -> T:
        with self._lock:
            if not self._values:
                self._values.append(self._factory())
            return self._values[0]

    def get_if_initialized(self) -> T | None:
        with self._lock:
            return self._values[0] if self._values else None
