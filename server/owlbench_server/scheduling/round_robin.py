"""An executor that interleaves generators on one thread, one step at a time."""

from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress


class RoundRobinExecutor:
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    def submit[T](self, steps: Generator[None, None, T]) -> Future[T]:
        """Return a future of the generator's return value. Cancelling it prevents the next step."""
        future: Future[T] = Future()
        self._executor.submit(self._run_step, steps, future)
        return future

    def close(self) -> None:
        self._executor.shutdown()

    def _run_step[T](self, steps: Generator[None, None, T], future: Future[T]) -> None:
        if future.cancelled():
            return
        with suppress(InvalidStateError):  # cancelled during this step
            try:
                next(steps)
                self._executor.submit(self._run_step, steps, future)
            except StopIteration as stop:
                future.set_result(stop.value)
            except Exception as error:
                future.set_exception(error)
