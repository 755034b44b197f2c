"""Stable orderings in linear time. Group g of an ordering is `order[starts[g]:starts[g + 1]]`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.arrays import Floats, Indices
from owlbench_eval.metrics.kernels import compile_kernel, run_over_groups


class Ordering(NamedTuple):
    order: Indices
    starts: Indices


def sort_by_group(groups: Indices, group_count: int, indices: Indices | None = None) -> Ordering:
    """Sort `indices` (default: all) stably by `groups[index]`, which must be below `group_count`."""
    indices = np.arange(len(groups), dtype=np.int32) if indices is None else indices
    ordering = Ordering(np.empty_like(indices), np.zeros(group_count + 1, np.int32))
    _sort_by_counting(np.ascontiguousarray(groups, np.int32), indices, *ordering)
    return ordering


def sort_by_group_and_score(
    groups: Indices, group_count: int, scores: Floats, indices: Indices | None = None
) -> Ordering:
    """Sort `indices` (default: all) stably by group, then by descending score."""
    ordering = sort_by_group(groups, group_count, indices)
    run_over_groups(
        ordering.starts, _sort_by_radix, np.ascontiguousarray(scores, np.float64).view(np.int64), *ordering
    )
    return ordering


@compile_kernel
def _sort_by_counting(groups: Indices, indices: Indices, order: Indices, starts: Indices) -> None:
    for position in indices:
        starts[groups[position]] += 1
    for group in range(1, len(starts)):
        starts[group] += starts[group - 1]
    for index in range(len(indices) - 1, -1, -1):
        group = groups[indices[index]]
        starts[group] -= 1
        order[starts[group]] = indices[index]


@compile_kernel
def _sort_by_radix(
    first: int, stop: int, score_bits: NDArray[np.int64], order: Indices, starts: Indices
) -> None:
    max_group_size = 0
    for group in range(first, stop):
        max_group_size = max(max_group_size, starts[group + 1] - starts[group])
    keys, items = np.empty((2, max_group_size), np.int64), np.empty((2, max_group_size), np.int64)
    offsets = np.empty((1, 256), np.int64)
    for group in range(first, stop):
        start, count = starts[group], starts[group + 1] - starts[group]
        is_sorted, varying_bits = True, 0
        for i in range(count):
            bits = score_bits[order[start + i]]
            # Sign and magnitude become an integer that decreases with the score; -0.0 equals 0.0.
            keys[0, i] = bits & 0x7FFF_FFFF_FFFF_FFFF if bits < 0 else -bits
            items[0, i] = order[start + i]
            is_sorted &= i == 0 or keys[0, i - 1] <= keys[0, i]
            varying_bits |= keys[0, i] ^ keys[0, 0]
        if is_sorted:
            continue
        buffer = 0
        for shift in range(0, 64, 8):
            if varying_bits >> shift & 255 == 0:
                continue
            sign = 128 if shift == 56 else 0
            for digit in range(256):
                offsets[0, digit] = 0
            for i in range(count):
                offsets[0, keys[buffer, i] >> shift & 255 ^ sign] += 1
            total = 0
            for digit in range(256):
                offsets[0, digit], total = total, total + offsets[0, digit]
            for i in range(count):
                digit = keys[buffer, i] >> shift & 255 ^ sign
                slot = offsets[0, digit]
                keys[1 - buffer, slot], items[1 - buffer, slot] = keys[buffer, i], items[buffer, i]
                offsets[0, digit] = slot + 1
            buffer = 1 - buffer
        for i in range(count):
            order[start + i] = items[buffer, i]
