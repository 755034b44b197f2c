"""The progress callback of long operations, and the `owlbench` logger."""

import logging
from collections.abc import Iterable
from typing import Protocol

logger = logging.getLogger("owlbench")


class Progress(Protocol):
    def __call__[T](self, items: Iterable[T], total: int, description: str) -> Iterable[T]:
        """Yield `items` unchanged, and display how many of `total` have been consumed."""
        ...


def hide_progress[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    return items
