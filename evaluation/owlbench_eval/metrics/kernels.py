"""Compilation of numba kernels, and their execution on a thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import cast

import numba
import numpy as np

from owlbench._internal.arrays import Floats, Indices
from owlbench_server.cores import count_usable_cores

_MAX_THREADS = 8
_MIN_PARALLEL_DETECTIONS = 30_000  # below this, starting threads costs more than it saves


def compile_kernel[F: Callable[..., object]](function: F) -> F:
    """Compile `function` without the GIL. Not `parallel`: its idle threads spin, and slow the encoder."""
    return cast(F, numba.njit(function, nogil=True, cache=True, error_model="numpy"))


@cache
def _count_threads() -> int:
    return min(_MAX_THREADS, count_usable_cores())


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_count_threads()) as executor:
        return list(executor.map(function, items))


def run_over_groups(starts: Indices, function: Callable[..., None], *arguments: object) -> None:
    """Call `function(first, stop, *arguments)` on ranges of groups with about equal item counts.

    `starts` (G + 1,) has the offset of each group.
    """
    group_count = len(starts) - 1
    if starts[-1] < _MIN_PARALLEL_DETECTIONS:
        function(0, group_count, *arguments)
        return
    boundaries = np.searchsorted(starts, np.linspace(0, starts[-1], 2 * _count_threads() + 1)[1:-1]).tolist()
    map_in_threads(
        lambda bounds: function(*bounds, *arguments), list(pairwise(sorted({0, *boundaries, group_count})))
    )


@compile_kernel
def compute_iou(a: Floats, i: int, b: Floats, j: int, crowd: bool, pad: float) -> float:
    """Return the IoU of the xywh boxes a[i] and b[j]; with `crowd`, the intersection over a[i]'s area.

    `pad` is added to each side length; VOC uses 1 pixel.
    """
    width = min(a[i, 0] + a[i, 2], b[j, 0] + b[j, 2]) - max(a[i, 0], b[j, 0]) + pad
    height = min(a[i, 1] + a[i, 3], b[j, 1] + b[j, 3]) - max(a[i, 1], b[j, 1]) + pad
    if width <= 0 or height <= 0:
        return 0.0
    intersection: float = width * height
    area: float = (a[i, 2] + pad) * (a[i, 3] + pad)
    union: float = area + (b[j, 2] + pad) * (b[j, 3] + pad) - intersection
    return intersection / (area if crowd else union)
