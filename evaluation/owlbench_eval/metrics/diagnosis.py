"""Errors by kind, as defined in "TIDE: A General Toolbox for Identifying Object Detection Errors" (2020)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.arrays import Counts, Floats, Indices, Mask
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.detection_limits import fit_limits
from owlbench_eval.metrics.accumulation import compute_nan_mean
from owlbench_eval.metrics.curves import FALSE, IGNORED, TRUE, Outcomes, interpolate_precision
from owlbench_eval.metrics.kernels import compile_kernel, compute_iou, run_over_groups
from owlbench_eval.metrics.ranking import Ordering, sort_by_group, sort_by_group_and_score
from owlbench_eval.metrics.selection import select_top_detections

ERROR_KINDS = ("wrong class", "poor box", "both", "duplicate", "background", "missed")
WRONG_CLASS, POOR_BOX, BOTH, DUPLICATE, BACKGROUND, MISSED, HIT = range(7)

_FOREGROUND_IOU, _BACKGROUND_IOU = 0.5, 0.1
_RECALLS = np.arange(101) / 100


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The N detections within the limit, sorted by image and descending score, classified at IoU 0.5."""

    results: Results
    kinds: NDArray[np.int8]  # (N,) HIT, or the kind of error
    outcomes: Outcomes  # (N,) IGNORED inside a crowd
    targets: Indices  # (N,) GroundTruth index for HIT, WRONG_CLASS and POOR_BOX; otherwise -1

    def select_rows(self, indices: NDArray[np.intp]) -> Diagnosis:
        return Diagnosis(
            self.results.select_rows(indices),
            self.kinds[indices],
            self.outcomes[indices],
            self.targets[indices],
        )


@dataclass(frozen=True, eq=False)
class Confusions:
    """The K nonzero cells of the confusion matrix, by descending count. Class index -1 means no class."""

    labelled: Counts  # (K,) -1: false detections with no assigned object
    detected: Counts  # (K,) -1: objects with no assigned detection
    counts: Counts  # (K,)


def diagnose_errors(dataset: Dataset, results: Results, max_detections: int | None = None) -> Diagnosis:
    """Classify each image's top `max_detections` detections, counted over all classes as in TIDE.

    The default is 100, or more if an image has more objects (`fit_limits`). Under the LVIS protocol it is
    300, and an unmatched detection of a class that is not exhaustively labelled in its image is left out.
    """
    truth, image_count = dataset.truth, len(dataset.image_ids)
    kept = select_top_detections(
        dataset, results, fit_limits(dataset, max_detections=max_detections).max_diagnosed
    )
    top_results = results.select_rows(kept)
    kept_starts = np.searchsorted(top_results.images, np.arange(image_count + 1, dtype=np.int32)).astype(
        np.int32
    )
    diagnosis = Diagnosis(
        top_results, np.empty(len(kept), np.int8), np.empty(len(kept), np.int8), np.empty_like(kept)
    )
    run_over_groups(
        kept_starts,
        _classify_detections,
        (kept_starts, top_results.classes, top_results.boxes_xywh),
        (*sort_by_group(truth.images, image_count), truth.classes, np.ascontiguousarray(truth.boxes_xywh)),
        (truth.crowd, truth.has_many_objects),
        (diagnosis.kinds, diagnosis.outcomes, diagnosis.targets),
    )
    if not dataset.federated:
        return diagnosis
    is_exhaustive = dataset.federated.exhaustive[top_results.images, top_results.classes]
    return diagnosis.select_rows(np.flatnonzero(is_exhaustive | (diagnosis.kinds == HIT)))


def compute_error_costs(dataset: Dataset, diagnosis: Diagnosis) -> tuple[Counts, Floats]:
    """Return, for each of ERROR_KINDS, its count and the AP50 gained by correcting only that kind."""
    truth, class_count = dataset.truth, len(dataset.class_ids)
    results, kinds, targets = diagnosis.results, diagnosis.kinds, diagnosis.targets
    objects = np.bincount(truth.classes[~truth.crowd], minlength=class_count)
    missed = ~truth.crowd
    missed[targets[targets >= 0]] = False

    # The highest-scoring error that targets an unmatched box can be corrected to a true positive.
    near_misses = np.flatnonzero((targets >= 0) & ~np.isin(targets, targets[kinds == HIT]))
    correctable = near_misses[np.unique(targets[near_misses], return_index=True)[1]]

    def compute_mean_ap(ranking: Ordering, outcomes: Outcomes, object_counts: Counts) -> float:
        precisions, _ = interpolate_precision(
            ranking.starts, outcomes.take(ranking.order), object_counts, _RECALLS
        )
        ap = precisions.mean(axis=1)
        ap[(objects > 0) & (object_counts == 0) & (np.diff(ranking.starts) > 0)] = 0  # only false positives
        return float(compute_nan_mean(ap))

    ranking = sort_by_group_and_score(results.classes, class_count, results.scores)
    corrected_aps = []
    for kind in range(MISSED):
        outcomes = np.where(kinds == kind, np.int8(IGNORED), diagnosis.outcomes)
        promoted = correctable[kinds[correctable] == kind]
        outcomes[promoted] = TRUE
        new_ranking = ranking
        if kind == WRONG_CLASS:
            classes = results.classes.copy()
            classes[promoted] = truth.classes[targets[promoted]]
            new_ranking = sort_by_group_and_score(classes, class_count, results.scores)
        corrected_aps.append(compute_mean_ap(new_ranking, outcomes, objects))
    remaining = objects - np.bincount(truth.classes[missed], minlength=class_count)
    corrected_aps.append(compute_mean_ap(ranking, diagnosis.outcomes, remaining))
    counts = np.append(np.bincount(kinds, minlength=HIT)[:MISSED], missed.sum())
    return counts, (np.array(corrected_aps) - compute_mean_ap(ranking, diagnosis.outcomes, objects)).clip(
        min=0
    )


def select_served_detections(diagnosis: Diagnosis, thresholds: Floats) -> Diagnosis:
    """Return the detections that are not ignored and score at least `thresholds[c]` for their class c."""
    results = diagnosis.results
    is_served = (results.scores >= thresholds[results.classes]) & (diagnosis.outcomes != IGNORED)
    return diagnosis.select_rows(np.flatnonzero(is_served))


def count_confusions(dataset: Dataset, served: Diagnosis) -> Confusions:
    """Return the confusion matrix of the `served` detections.

    Each ground-truth box is assigned the class of its highest-scoring HIT or WRONG_CLASS detection.
    """
    truth, classes, matrix_size = dataset.truth, served.results.classes, len(dataset.class_ids) + 1
    candidates = np.flatnonzero((served.kinds == HIT) | (served.kinds == WRONG_CLASS))
    boxes, first = np.unique(served.targets[candidates], return_index=True)
    detected_classes = np.full(len(truth.classes), -1, np.int64)
    detected_classes[boxes] = classes[candidates[first]]
    is_unassigned = served.kinds != HIT
    is_unassigned[candidates[first]] = False
    cell_ids = (truth.classes.astype(np.int64) + 1) * matrix_size + detected_classes + 1
    cells, counts = np.unique(
        np.concatenate([cell_ids[~truth.crowd], classes[is_unassigned] + 1]), return_counts=True
    )
    order = np.argsort(-counts, kind="stable")
    return Confusions(cells[order] // matrix_size - 1, cells[order] % matrix_size - 1, counts[order])


@compile_kernel
def _classify_detections(
    first: int,
    stop: int,
    detections: tuple[Indices, Indices, Floats],
    truth: tuple[Indices, Indices, Indices, Floats],
    truth_flags: tuple[Mask, Mask],
    out: tuple[NDArray[np.int8], Outcomes, Indices],
) -> None:
    """Write each detection's kind, outcome and target to `out`, for the images from `first` to `stop`."""
    starts, classes, boxes = detections
    truth_order, truth_starts, truth_classes, truth_boxes = truth
    crowd, has_many_objects = truth_flags
    kinds, outcomes, targets = out
    is_matched = np.zeros(len(crowd), np.int64)
    for image in range(first, stop):
        for d in range(starts[image], starts[image + 1]):
            # The highest-IoU box among the unmatched ones of its class, all of its class, and the others.
            unmatched, same_class, other_class = -1, -1, -1
            unmatched_iou, same_class_iou, other_class_iou, in_crowd = 0.0, 0.0, 0.0, False
            for slot in range(truth_starts[image], truth_starts[image + 1]):
                g = truth_order[slot]
                iou, is_same_class = (
                    compute_iou(boxes, d, truth_boxes, g, has_many_objects[g], 0.0),
                    truth_classes[g] == classes[d],
                )
                if crowd[g]:
                    in_crowd |= is_same_class and iou > _FOREGROUND_IOU
                elif is_same_class:
                    if iou > same_class_iou:
                        same_class, same_class_iou = g, iou
                    if iou > unmatched_iou and not is_matched[g]:
                        unmatched, unmatched_iou = g, iou
                elif iou > other_class_iou:
                    other_class, other_class_iou = g, iou
            outcomes[d], targets[d] = IGNORED if in_crowd else FALSE, -1
            if unmatched_iou >= _FOREGROUND_IOU:
                kinds[d], targets[d], outcomes[d], is_matched[unmatched] = HIT, unmatched, TRUE, 1
            elif _BACKGROUND_IOU <= same_class_iou <= _FOREGROUND_IOU:
                kinds[d], targets[d] = POOR_BOX, same_class
            elif other_class_iou >= _FOREGROUND_IOU:
                kinds[d], targets[d] = WRONG_CLASS, other_class
            elif same_class_iou >= _FOREGROUND_IOU:
                kinds[d] = DUPLICATE
            else:
                kinds[d] = BOTH if other_class_iou > _BACKGROUND_IOU else BACKGROUND
