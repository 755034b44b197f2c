"""Accumulation of COCO's 12 metrics from matches, with an integer weight per image.

A weight of 2 counts an image twice. The loops are vectorised over many weight vectors, which makes the
bootstrap fast.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from owlbench._internal.arrays import Floats, Indices
from owlbench.errors import InvalidInputError, Parameter
from owlbench_eval.metrics.kernels import compile_kernel, run_over_groups
from owlbench_eval.metrics.matching import IOU_COUNT, SIZE_COUNT, Matches, PairBits, SizeBits

COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
AP_METRICS = COCO_METRICS[:6]

ImageWeights = NDArray[np.uint8]  # (I, B): B weight vectors over I images

_PAIR_COUNT = SIZE_COUNT * IOU_COUNT
_IOU_75_INDEX = 5


@dataclass(frozen=True, eq=False)
class Summary:
    """Metrics as fractions, in the order of COCO_METRICS; NaN where there is no ground-truth box."""

    overall: Floats  # (12,)
    classes: Floats  # (C, 12)
    frequency_ap: dict[str, float]  # APr, APc and APf; empty for COCO

    @property
    def metrics(self) -> dict[str, float | None]:
        """Return the overall metrics by name, with None where undefined."""
        values = np.append(self.overall, list(self.frequency_ap.values()))
        return dict(zip((*COCO_METRICS, *self.frequency_ap), convert_nan_to_none(values), strict=True))


def summarize(matches: Matches, weights: ArrayLike | None = None) -> Summary:
    """Return COCO's 12 metrics and any by class frequency, with image i counted `weights[i]` times.

    Raises `InvalidInputError` unless `weights` has one integer from 0 to 255 per image.
    """
    image_weights = np.ones(matches.image_count, np.uint8) if weights is None else np.asarray(weights)
    if image_weights.shape != (matches.image_count,) or not np.array_equal(
        image_weights, image_weights.clip(0, 255).round()
    ):
        raise InvalidInputError(
            Parameter("weights"), f" must be {matches.image_count} whole numbers from 0 to 255, one per image"
        )
    classes = accumulate_metrics(matches, image_weights.astype(np.uint8)[:, None])[:, :, 0]
    frequency_ap = {
        name: float(compute_nan_mean(classes[mask, 0])) for name, mask in matches.frequency_masks.items()
    }
    return Summary(compute_nan_mean(classes), classes, frequency_ap)


def accumulate_metrics(matches: Matches, weights: ImageWeights, *, by_size: bool = True) -> Floats:
    """Return (C, 12, B) metrics. `by_size=False` halves the work, and leaves the size ranges NaN."""
    class_metrics = np.full((len(matches.starts) - 1, len(COCO_METRICS), weights.shape[1]), np.nan)
    run_over_groups(
        matches.starts,
        _accumulate_classes,
        SIZE_COUNT if by_size else 1,
        np.ascontiguousarray(weights),
        (matches.starts, matches.images, matches.ranks, matches.sizes, matches.hits, matches.ignored),
        (matches.truth_starts, matches.truth_images, matches.truth_sizes),
        class_metrics,
    )
    return class_metrics


def compute_nan_mean(values: Floats, weights: Floats | None = None) -> Floats:
    """Return the weighted mean over axis 0, ignoring NaN; NaN where no value has a positive weight."""
    effective_weights = ~np.isnan(values) * (
        1.0 if weights is None else weights.reshape(-1, *[1] * (values.ndim - 1))
    )
    with np.errstate(invalid="ignore"):
        return np.asarray(
            np.where(effective_weights > 0, values * effective_weights, 0).sum(axis=0)
            / effective_weights.sum(axis=0)
        )


def convert_nan_to_none(values: Floats) -> list[float | None]:
    """Return `values` as a list of floats, with None for NaN."""
    return [None if value != value else value for value in values.tolist()]


@compile_kernel
def _add_weights(totals: Indices, row: int, weights: ImageWeights, image: int, sign: int) -> None:
    if sign > 0:
        for b in range(weights.shape[1]):
            totals[row, b] += weights[image, b]
    else:
        for b in range(weights.shape[1]):
            totals[row, b] -= weights[image, b]


@compile_kernel
def _count_recall_points(hit_count: float, object_count: float) -> float:
    """Return how many of the recalls 0, 0.01, ..., 1 are reached, rounded as by pycocotools' `linspace`."""
    recall = hit_count / object_count
    nearest = np.floor(recall * 100 + 0.5)
    return float(nearest + (nearest * 0.01 <= recall))


@compile_kernel
def _accumulate_classes(
    first: int,
    stop: int,
    size_count: int,
    weights: ImageWeights,
    detections: tuple[Indices, Indices, Indices, SizeBits, PairBits, PairBits],
    truth: tuple[Indices, Indices, SizeBits],
    class_metrics: Floats,
) -> None:
    """Write the metrics of the classes from `first` to `stop` into `class_metrics` (C, 12, B).

    A forward pass counts a class's totals. A backward pass from its last true positive then computes the
    precision envelope as a running maximum.
    Most detections are unmatched, so false at every IoU. `detection_counts` therefore counts all detections
    once per size range, and `count_corrections` corrects that count per IoU for the matched ones.
    """
    starts, images, ranks, sizes, hits, ignored = detections
    truth_starts, truth_images, truth_sizes = truth
    resample_count = weights.shape[1]
    for c in range(first, stop):
        if truth_starts[c] == truth_starts[c + 1]:
            continue
        object_counts, detection_counts = (
            np.zeros((SIZE_COUNT, resample_count), np.int32),
            np.zeros((SIZE_COUNT, resample_count), np.int32),
        )
        hit_counts, count_corrections = (
            np.zeros((_PAIR_COUNT, resample_count), np.int32),
            np.zeros((_PAIR_COUNT, resample_count), np.int32),
        )
        top_hit_counts = np.zeros((2, resample_count), np.int32)  # ranks below 1 and 10, all IoUs
        envelope, area = (
            np.zeros((_PAIR_COUNT, resample_count), np.float64),
            np.zeros((_PAIR_COUNT, resample_count), np.float64),
        )
        recalled_counts = np.zeros((SIZE_COUNT, resample_count), np.int32)
        for g in range(truth_starts[c], truth_starts[c + 1]):
            for size in range(size_count):
                if truth_sizes[g] >> size & 1:
                    _add_weights(object_counts, size, weights, truth_images[g], 1)
        end = starts[c + 1]
        while end > starts[c] and hits[end - 1] == 0:
            end -= 1
        count = end - starts[c]
        for step in range(2 * count):
            d, sign = (starts[c] + step, 1) if step < count else (end - 1 - (step - count), -1)
            image, matched = images[d], hits[d] | ignored[d]
            for size in range(size_count):
                is_in_range = sizes[d] >> size & 1
                for pair in range(size * IOU_COUNT, (size + 1) * IOU_COUNT if matched else 0):
                    if hits[d] >> pair & 1:
                        if sign > 0:
                            _add_weights(recalled_counts, size, weights, image, 1)
                            for row in range(2 if size == 0 else 0):
                                if ranks[d] < (10 if row else 1):
                                    _add_weights(top_hit_counts, row, weights, image, 1)
                        else:
                            # An increase of the envelope applies to all recall points up to this one.
                            for b in range(resample_count):
                                precision = hit_counts[pair, b] / max(
                                    detection_counts[size, b] + count_corrections[pair, b], 1
                                )
                                increase = max(precision - envelope[pair, b], 0.0)
                                area[pair, b] += increase * _count_recall_points(
                                    hit_counts[pair, b], object_counts[size, b]
                                )
                                envelope[pair, b] += increase
                        _add_weights(hit_counts, pair, weights, image, sign)
                        if not is_in_range:
                            _add_weights(count_corrections, pair, weights, image, sign)
                    elif is_in_range and ignored[d] >> pair & 1:
                        _add_weights(count_corrections, pair, weights, image, -sign)
                if is_in_range:
                    _add_weights(detection_counts, size, weights, image, sign)
        for size in range(size_count):
            for b in range(resample_count):
                if object_counts[size, b] == 0:
                    continue
                total, max_hit_count = 0.0, object_counts[size, b] * IOU_COUNT
                for iou_index in range(IOU_COUNT):
                    total += area[size * IOU_COUNT + iou_index, b]
                class_metrics[c, 2 + size if size else 0, b] = min(total / (101 * IOU_COUNT), 1.0)
                class_metrics[c, 8 + size, b] = recalled_counts[size, b] / max_hit_count
                if size == 0:
                    class_metrics[c, 1, b], class_metrics[c, 2, b] = (
                        area[0, b] / 101,
                        area[_IOU_75_INDEX, b] / 101,
                    )
                    class_metrics[c, 6, b], class_metrics[c, 7, b] = (
                        top_hit_counts[0, b] / max_hit_count,
                        top_hit_counts[1, b] / max_hit_count,
                    )
