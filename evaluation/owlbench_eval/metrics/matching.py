"""COCO's greedy matching, for 4 size ranges and 10 IoU thresholds at once: each pair is one bit."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.arrays import Counts, Floats, Indices, Mask
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.detection_limits import fit_limits
from owlbench_eval.metrics.kernels import compile_kernel, compute_iou, run_over_groups
from owlbench_eval.metrics.ranking import sort_by_group, sort_by_group_and_score
from owlbench_eval.metrics.selection import select_top_detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZE_COUNT = 4  # all, small, medium, large
IOU_COUNT = len(IOU_THRESHOLDS)

SizeBits = NDArray[np.uint8]  # bit s: within size range s
PairBits = NDArray[np.int64]  # bit s * IOU_COUNT + t: in size range s, at IOU_THRESHOLDS[t]

_ALL_IOU_BITS = 2**IOU_COUNT - 1
_FIRST_IOU_BITS = sum(1 << size * IOU_COUNT for size in range(SIZE_COUNT))


@dataclass(frozen=True, eq=False)
class Matches:
    """N detections sorted by class and descending score, and G ground-truth boxes by class and image."""

    image_count: int
    max_detections: int
    frequency_masks: dict[str, Mask]  # (C,) the classes of APr, APc and APf; empty for COCO
    starts: Indices  # (C + 1,) offset of each class's detections
    order: Indices  # (N,) indices into Results
    images: Indices  # (N,)
    scores: Floats  # (N,)
    ranks: Indices  # (N,) rank by score within its class and image, from 0
    sizes: SizeBits  # (N,) ranges in which it is false if unmatched; 0 if it never is
    hits: PairBits  # (N,) set for a true positive
    ignored: PairBits  # (N,) set if it matched a crowd, or a box outside the size range
    truth_starts: Indices  # (C + 1,)
    truth_order: Indices  # (G,) indices into GroundTruth
    truth_images: Indices  # (G,)
    truth_sizes: SizeBits  # (G,) 0 for a crowd

    @property
    def objects(self) -> Counts:
        """Return the (C,) counts of ground-truth boxes, excluding crowds."""
        return np.diff(
            np.concatenate([[0], np.cumsum(self.truth_sizes & 1, dtype=np.int64)])[self.truth_starts]
        )


def match(dataset: Dataset, results: Results, max_detections: int | None = None) -> Matches:
    """Match the top `max_detections` detections of each class in each image, as pycocotools does.

    The default is 100, or more if an image has more objects of one class (`fit_limits`). Under the LVIS
    protocol it is 300 and counts all classes together, and unverified detections are left out.
    """
    truth, image_count, class_count = dataset.truth, len(dataset.image_ids), len(dataset.class_ids)
    max_detections = fit_limits(dataset, max_detections=max_detections).max_detections
    by_image = (
        select_top_detections(dataset, results, max_detections)
        if dataset.protocol.has_image_limit
        else sort_by_group(results.images, image_count).order
    )
    order, starts = sort_by_group_and_score(results.classes, class_count, results.scores, by_image)
    truth_order, truth_starts = sort_by_group(
        truth.classes, class_count, sort_by_group(truth.images, image_count).order
    )
    detection_count = len(order)
    matches = Matches(
        image_count=image_count,
        max_detections=max_detections,
        frequency_masks=dataset.federated.get_frequency_masks() if dataset.federated else {},
        starts=starts,
        order=order,
        images=results.images.take(order),
        scores=results.scores.take(order),
        ranks=np.empty(detection_count, np.int32),
        sizes=np.zeros(detection_count, np.uint8),
        hits=np.zeros(detection_count, np.int64),
        ignored=np.zeros(detection_count, np.int64),
        truth_starts=truth_starts,
        truth_order=truth_order,
        truth_images=truth.images.take(truth_order),
        truth_sizes=np.zeros(len(truth_order), np.uint8),
    )
    run_over_groups(
        starts,
        _match_classes,
        image_count,
        max_detections,
        (starts, order, matches.images, np.ascontiguousarray(results.boxes_xywh)),
        (truth_starts, matches.truth_images, truth.boxes_xywh.take(truth_order, axis=0)),
        (
            truth.areas.take(truth_order),
            truth.crowd.take(truth_order),
            truth.has_many_objects.take(truth_order),
        ),
        (matches.ranks, matches.sizes, matches.hits, matches.ignored, matches.truth_sizes),
    )
    if dataset.federated:
        matches.sizes[~dataset.federated.exhaustive[matches.images, results.classes.take(order)]] = 0
    return matches


@compile_kernel
def _get_size_bits(area: float) -> int:
    """Return the SizeBits of `area`, in square pixels. An area on a boundary is in both ranges."""
    return (
        (area <= 1e10) | (area <= 32**2) << 1 | (32**2 <= area <= 96**2) << 2 | (96**2 <= area <= 1e10) << 3
    )


@compile_kernel
def _match_classes(
    first: int,
    stop: int,
    image_count: int,
    max_detections: int,
    detections: tuple[Indices, Indices, Indices, Floats],
    truth: tuple[Indices, Indices, Floats],
    truth_attributes: tuple[Floats, Mask, Mask],
    out: tuple[Indices, SizeBits, PairBits, PairBits, SizeBits],
) -> None:
    """Write the ranks, size bits and match bits of the classes from `first` to `stop` to `out`."""
    starts, order, images, boxes = detections
    truth_starts, truth_images, truth_boxes = truth
    areas, crowd, has_many_objects = truth_attributes
    ranks, sizes, hits, ignored, truth_sizes = out
    image_counts, first_truth = np.zeros(image_count, np.int64), np.zeros(image_count, np.int64)  # 1-based
    matched_bits, counted_bits = np.zeros(len(areas), np.int64), np.zeros(len(areas), np.int64)  # PairBits
    candidates, candidate_ious = np.zeros(len(areas), np.int64), np.zeros(len(areas), np.float64)
    for c in range(first, stop):
        for g in range(truth_starts[c + 1] - 1, truth_starts[c] - 1, -1):
            first_truth[truth_images[g]] = g + 1
            truth_sizes[g] = 0 if crowd[g] else _get_size_bits(areas[g])
            for size in range(SIZE_COUNT):
                counted_bits[g] |= (truth_sizes[g] >> size & 1) * _ALL_IOU_BITS << size * IOU_COUNT
        # A separate loop, so that the CPU can overlap these random memory reads.
        for d in range(starts[c], starts[c + 1]):
            sizes[d] = _get_size_bits(boxes[order[d], 2] * boxes[order[d], 3])
        for d in range(starts[c], starts[c + 1]):
            image = images[d]
            ranks[d] = image_counts[image]
            image_counts[image] += 1
            if ranks[d] >= max_detections:
                sizes[d] = 0
                continue
            g, candidate_count = first_truth[image] - 1, 0
            while truth_starts[c] <= g < truth_starts[c + 1] and truth_images[g] == image:
                iou = compute_iou(boxes, order[d], truth_boxes, g, has_many_objects[g], 0.0)
                if iou >= IOU_THRESHOLDS[0]:  # insertion sort by descending IoU; later box first on ties
                    slot = candidate_count
                    while slot > 0 and candidate_ious[slot - 1] <= iou:
                        candidates[slot], candidate_ious[slot] = (
                            candidates[slot - 1],
                            candidate_ious[slot - 1],
                        )
                        slot -= 1
                    candidates[slot], candidate_ious[slot] = g, iou
                    candidate_count += 1
                g += 1
            # The first pass matches counted boxes; the second, crowds and boxes of other size ranges.
            for step in range(2 * candidate_count):
                slot = step if step < candidate_count else step - candidate_count
                g, iou_bits = candidates[slot], 0
                for iou_index in range(IOU_COUNT):
                    iou_bits |= (candidate_ious[slot] >= IOU_THRESHOLDS[iou_index]) << iou_index
                available_bits = iou_bits * _FIRST_IOU_BITS & ~(matched_bits[g] | hits[d] | ignored[d])
                if step < candidate_count:
                    hits[d] |= available_bits & counted_bits[g]
                    matched_bits[g] |= available_bits & counted_bits[g]
                else:
                    ignored[d] |= available_bits & ~counted_bits[g]
                    matched_bits[g] |= 0 if has_many_objects[g] else available_bits & ~counted_bits[g]
        for d in range(starts[c], starts[c + 1]):
            image_counts[images[d]] = 0
