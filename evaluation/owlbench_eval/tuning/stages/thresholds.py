"""The stage that chooses each class's score threshold, from out-of-fold matches on any set of images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Indices
from owlbench.vocabulary import Vocabulary
from owlbench_eval.metrics import Matches, compute_operating_points, find_best_thresholds
from owlbench_eval.metrics.curves import FALSE, TRUE, Outcomes, get_outcomes
from owlbench_eval.report.tuning_schema import TargetEvidence, TargetStatus
from owlbench_eval.statistics.bootstrap import count_support
from owlbench_eval.tuning.options import Target

_MIN_CLUSTER_COUNT = 3  # with fewer, the out-of-fold scores do not predict those of the final fit
_MIN_BOX_COUNT = 10  # for a class's own threshold, unless its rate exceeds the target by the margin
_POOLING_BOX_COUNT = 30  # with this many boxes, a class's own and the pooled threshold weigh equally
_MARGIN_STANDARD_ERRORS = 1.0  # the threshold at which a rate just equals the target often misses it later


@dataclass(frozen=True)
class ThresholdSelection:
    """Thresholds by class name. A class that is omitted keeps its threshold."""

    best_f1: Mapping[str, float]
    selected: Mapping[str, float]  # for the target; without one, `best_f1`
    evidence: Mapping[str, TargetEvidence]  # empty without a target


def choose_thresholds(
    vocabulary: Vocabulary, matches: Matches, clusters: Indices, target: Target | None
) -> ThresholdSelection:
    """Return the thresholds of `vocabulary`. `clusters` is (I,), for the images that `matches` covers.

    A class with too few boxes in those images gets the threshold of all classes pooled, if tuning changed
    the scale of its scores or if it has a box and there is a `target`.
    """
    cluster_counts = count_support(matches, clusters).classes
    rescored_classes = {
        name for part in (vocabulary.learned, vocabulary.second_stage) if part for name in part.classes
    }
    best_thresholds, pooled_threshold = find_best_thresholds(matches).threshold, _maximize_pooled_f1(matches)
    if vocabulary.second_stage:  # `matches` covers one fold, so a class's own threshold is noisy
        weights = matches.objects / (matches.objects + _POOLING_BOX_COUNT)
        best_thresholds = best_thresholds**weights * pooled_threshold ** (1 - weights)
    best_f1 = {}
    for name, threshold, count in zip(vocabulary.classes, best_thresholds, cluster_counts, strict=True):
        if count >= _MIN_CLUSTER_COUNT and not np.isnan(threshold):
            best_f1[name] = _round_threshold(threshold)
        elif name in rescored_classes:
            best_f1[name] = _round_threshold(pooled_threshold)
    if target is None:
        return ThresholdSelection(best_f1, best_f1, {})

    thresholds, statuses = _choose_target_thresholds(matches, cluster_counts, target)
    points, selected, evidence = compute_operating_points(matches, thresholds), dict(best_f1), {}
    for index, name in enumerate(vocabulary.classes):
        if points.objects[index] or name in rescored_classes:
            if not np.isnan(thresholds[index]):
                selected[name] = float(thresholds[index])
            evidence[name] = TargetEvidence(
                status=statuses[index],
                boxes=int(points.objects[index]),
                true=int(points.true[index]),
                false=int(points.false[index]),
            )
    return ThresholdSelection(best_f1, selected, evidence)


def _maximize_pooled_f1(matches: Matches) -> float:
    grid = np.linspace(0.02, 0.8, 40)[::-1]  # descending, so that a tie goes to the highest threshold
    pooled_f1 = [
        compute_operating_points(matches, np.full(len(matches.starts) - 1, threshold)).pool_classes().f1[0]
        for threshold in grid
    ]
    return float(grid[np.argmax(pooled_f1)])


def _choose_target_thresholds(
    matches: Matches, cluster_counts: Counts, target: Target
) -> tuple[Floats, list[TargetStatus]]:
    """Return each class's threshold and status. The threshold is NaN if no class has a true positive."""
    outcomes, box_counts = get_outcomes(matches), matches.objects
    order = np.argsort(-matches.scores, kind="stable")
    pooled_threshold, _ = find_target_threshold(
        matches.scores[order], outcomes[order], int(box_counts.sum()), target
    )
    select_stricter = np.fmax if target.metric == "precision" else np.fmin
    thresholds, statuses = np.empty(len(box_counts)), []
    for index, box_count in enumerate(box_counts.tolist()):
        rows = slice(*matches.starts[index : index + 2])
        threshold, status = find_target_threshold(matches.scores[rows], outcomes[rows], box_count, target)
        if cluster_counts[index] < _MIN_CLUSTER_COUNT or (box_count < _MIN_BOX_COUNT and status != "reached"):
            threshold, status = select_stricter(threshold, pooled_threshold), "pooled"
        thresholds[index] = _round_threshold(pooled_threshold if np.isnan(threshold) else threshold)
        statuses.append(status)
    return thresholds, statuses


def find_target_threshold(
    scores: Floats, outcomes: Outcomes, box_count: int, target: Target
) -> tuple[float, TargetStatus]:
    """Return the threshold for `target` on (N,) descending `scores`; NaN without a true positive.

    `reached`: the rate's lower bound meets the target, at the least cost to the other rate. `uncertain`: only
    the rate itself does. `unreachable`: neither does. The last two take the highest lower bound.
    """
    if not (outcomes == TRUE).any():
        return np.nan, "unreachable"
    # Each candidate threshold is just below a true positive, and includes the detections that tie with it.
    ends = np.unique(np.searchsorted(-scores, -scores[outcomes == TRUE], side="right"))
    true, false = (np.cumsum(outcomes == outcome)[ends - 1] for outcome in (TRUE, FALSE))
    thresholds = (scores[ends - 1] + np.append(scores, 0)[ends]) / 2
    totals = true + false if target.metric == "precision" else np.full_like(true, box_count)
    bounds = _compute_wilson_bound(true, totals)
    if len(reached := thresholds[bounds >= target.value]):
        return float(reached[-1 if target.metric == "precision" else 0]), "reached"
    if (is_met := true / totals >= target.value).any():
        return float(thresholds[is_met][bounds[is_met].argmax()]), "uncertain"
    return float(thresholds[bounds.argmax()]), "unreachable"


def _compute_wilson_bound(successes: Counts, totals: Counts) -> Floats:
    """Return the lower end of Wilson's score interval for each proportion."""
    z = _MARGIN_STANDARD_ERRORS
    half_width = z * np.sqrt(successes * (totals - successes) / totals + z**2 / 4)
    return np.asarray((successes + z**2 / 2 - half_width) / (totals + z**2))


def _round_threshold(threshold: float) -> float:
    return float(f"{threshold:.4g}")
