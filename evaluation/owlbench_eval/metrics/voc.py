"""Pascal VOC's AP. A detection is assigned to its highest-IoU box, matched or not; pixels are inclusive."""

from dataclasses import dataclass

import numpy as np

from owlbench._internal.arrays import Floats, Indices, Mask
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.metrics.curves import FALSE, IGNORED, TRUE, Outcomes, interpolate_precision
from owlbench_eval.metrics.kernels import compile_kernel, compute_iou, run_over_groups
from owlbench_eval.metrics.matching import Matches


@dataclass(frozen=True, eq=False)
class VocAP:
    """Per-class AP (C,); NaN for a class that has no box, or only difficult ones."""

    all_points: Floats  # VOC 2010 and later
    eleven_points: Floats  # VOC 2007


def compute_voc_ap(dataset: Dataset, results: Results, matches: Matches, iou: float = 0.5) -> VocAP:
    """Return VOC's AP at `iou`, with the ranking and detection limit of `matches`. Crowds are difficult."""
    truth = dataset.truth
    difficult = truth.difficult | truth.crowd
    outcomes = np.where(matches.ranks < matches.max_detections, np.int8(FALSE), np.int8(IGNORED))
    run_over_groups(
        matches.starts,
        _match_voc,
        matches.image_count,
        iou,
        (matches.starts, matches.order, matches.images, np.ascontiguousarray(results.boxes_xywh)),
        (matches.truth_starts, matches.truth_images, truth.boxes_xywh.take(matches.truth_order, axis=0)),
        difficult[matches.truth_order],
        outcomes,
    )
    outcomes[(outcomes == FALSE) & (matches.sizes == 0)] = IGNORED  # the class is not exhaustively labelled
    objects = np.bincount(truth.classes[~difficult], minlength=len(dataset.class_ids))
    precisions, areas = interpolate_precision(matches.starts, outcomes, objects, np.arange(11) / 10)
    return VocAP(areas, precisions.mean(axis=1))


@compile_kernel
def _match_voc(
    first: int,
    stop: int,
    image_count: int,
    threshold: float,
    detections: tuple[Indices, Indices, Indices, Floats],
    truth: tuple[Indices, Indices, Floats],
    difficult: Mask,
    outcomes: Outcomes,
) -> None:
    starts, order, images, boxes = detections
    truth_starts, truth_images, truth_boxes = truth
    truth_stops, is_matched = np.zeros(image_count, np.int64), np.zeros(len(difficult), np.int64)
    for c in range(first, stop):
        for g in range(truth_starts[c], truth_starts[c + 1]):
            truth_stops[truth_images[g]] = g + 1
        for d in range(starts[c], starts[c + 1]):
            best, best_iou = -1, threshold
            for g in range(truth_stops[images[d]] - 1, truth_starts[c] - 1, -1):
                if truth_images[g] != images[d] or outcomes[d] == IGNORED:
                    break
                iou = compute_iou(boxes, order[d], truth_boxes, g, False, 1.0)
                if iou >= best_iou:  # in reverse order, so the earlier box wins a tie
                    best, best_iou = g, iou
            if best >= 0:
                outcomes[d] = IGNORED if difficult[best] else FALSE if is_matched[best] else TRUE
                is_matched[best] = 1
