"""An ordered map with a bounded number of pending futures."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from owlbench.errors import InvalidImageError


def map_pipelined[T, R](
    submit: Callable[[T], Future[R]], items: Iterable[T], max_in_flight: int
) -> Iterator[R | InvalidImageError]:
    """Yield the result of `submit(item)` for each item, in order, with at most `max_in_flight` pending.

    An InvalidImageError is yielded as the result. Any other error is raised, and cancels the pending futures.
    """
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            while pending and (len(pending) >= max_in_flight or pending[0].done()):
                yield _get_result(pending.popleft())
        while pending:
            yield _get_result(pending.popleft())
    finally:
        for future in pending:
            future.cancel()


def _get_result[R](future: Future[R]) -> R | InvalidImageError:
    try:
        return future.result()
    except InvalidImageError as error:
        return error.with_traceback(None)
