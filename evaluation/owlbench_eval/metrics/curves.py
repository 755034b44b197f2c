"""Precision-recall curves at one IoU, and operating points on them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.arrays import Counts, Floats, Indices
from owlbench_eval.metrics.kernels import compile_kernel
from owlbench_eval.metrics.matching import Matches

Outcomes = NDArray[np.int8]  # one per ranked detection
TRUE, FALSE, IGNORED = 1, 0, -1

RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False)
class OperatingPoints:
    """Per-class counts of the detections with a score of at least `threshold`, at IoU 0.5.

    All arrays are (C,). Rates are NaN where undefined.
    """

    threshold: Floats
    true: Counts
    false: Counts
    objects: Counts

    @property
    def precision(self) -> Floats:
        return _divide_counts(self.true, self.true + self.false)

    @property
    def recall(self) -> Floats:
        return _divide_counts(self.true, self.objects)

    @property
    def f1(self) -> Floats:
        return _divide_counts(2 * self.true, (self.true + self.false + self.objects) * (self.objects > 0))

    def pool_classes(self) -> OperatingPoints:
        """Return the counts summed over the classes, as a single class."""
        true, false, objects = (counts.sum(keepdims=True) for counts in (self.true, self.false, self.objects))
        return OperatingPoints(np.array([np.nan]), true, false, objects)


def compute_precision_curves(matches: Matches) -> Floats:
    """Return (C, 101) interpolated precision at RECALLS and IoU 0.5. A row's mean is the class's AP50."""
    return interpolate_precision(matches.starts, get_outcomes(matches), matches.objects, RECALLS)[0]


def compute_operating_points(matches: Matches, thresholds: Floats) -> OperatingPoints:
    """Return the operating point of each class c at the score threshold `thresholds[c]`."""
    return _compute_points(matches, np.array(thresholds, np.float64), search=False)


def find_best_thresholds(matches: Matches) -> OperatingPoints:
    """Return each class's operating point with the maximum F1.

    Its threshold is the midpoint to the next lower score, or NaN if the class has no true positive.
    """
    return _compute_points(matches, np.full(len(matches.starts) - 1, np.nan), search=True)


def interpolate_precision(
    starts: Indices, outcomes: Outcomes, objects: Counts, recalls: Floats
) -> tuple[Floats, Floats]:
    """Return the (C, R) maximum precision at or above each of `recalls`, and the (C,) exact areas."""
    precisions, areas = np.zeros((len(objects), len(recalls))), np.zeros(len(objects))
    _interpolate_classes(starts, outcomes, objects, recalls, precisions, areas)
    precisions[objects == 0] = areas[objects == 0] = np.nan
    return precisions, areas


def _divide_counts(numerator: Counts, denominator: Counts) -> Floats:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def get_outcomes(matches: Matches, indices: NDArray[np.intp] | slice = slice(None)) -> Outcomes:
    """Return TRUE, FALSE or IGNORED at IoU 0.5 for the detections at `indices`."""
    hit, ignored = (bits[indices].astype(np.int8) & 1 for bits in (matches.hits, matches.ignored))
    return hit - (~hit & (ignored | ~matches.sizes[indices].view(np.int8)) & 1)


def _compute_points(matches: Matches, thresholds: Floats, *, search: bool) -> OperatingPoints:
    true, false = np.zeros((2, len(thresholds)), np.int64)
    objects = matches.objects
    _count_at_thresholds(
        matches.starts, matches.scores, get_outcomes(matches), objects, search, thresholds, true, false
    )
    return OperatingPoints(thresholds, true, false, objects)


@compile_kernel
def _count_at_thresholds(
    starts: Indices,
    scores: Floats,
    outcomes: Outcomes,
    objects: Counts,
    search: bool,
    thresholds: Floats,
    true: Counts,
    false: Counts,
) -> None:
    """Write the counts at `thresholds` to `true` and `false`; with `search`, also the best-F1 thresholds."""
    for c in range(len(objects)):
        true_count, false_count, best_ratio = 0, 0, 0.0
        for d in range(starts[c], starts[c + 1]):
            true_count += outcomes[d] == TRUE
            false_count += outcomes[d] == FALSE
            is_last = d + 1 == starts[c + 1]
            if not search:
                if scores[d] < thresholds[c]:
                    break
                true[c], false[c] = true_count, false_count
            elif (is_last or scores[d + 1] < scores[d]) and true_count / (
                true_count + false_count + objects[c]
            ) > best_ratio:
                best_ratio, true[c], false[c] = (
                    true_count / (true_count + false_count + objects[c]),
                    true_count,
                    false_count,
                )
                thresholds[c] = scores[d] if is_last else (scores[d] + scores[d + 1]) / 2


@compile_kernel
def _interpolate_classes(
    starts: Indices,
    outcomes: Outcomes,
    objects: Counts,
    recalls: Floats,
    precisions: Floats,
    areas: Floats,
) -> None:
    for c in range(len(objects)):
        hit_count, detection_count, envelope, point = 0, 0, 0.0, len(recalls) - 1
        for d in range(starts[c], starts[c + 1]):
            hit_count += outcomes[d] == TRUE
            detection_count += outcomes[d] != IGNORED
        for d in range(starts[c + 1] - 1, starts[c] - 1, -1):
            if outcomes[d] == TRUE:
                while point >= 0 and recalls[point] > hit_count / objects[c]:
                    precisions[c, point] = envelope
                    point -= 1
                envelope = max(envelope, hit_count / detection_count)
                areas[c] += envelope / objects[c]
                hit_count -= 1
            detection_count -= outcomes[d] != IGNORED
        for index in range(point + 1):
            precisions[c, index] = envelope
