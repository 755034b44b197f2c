"""The paired bootstrap: one set of resamples, as image weights, shared by all the runs compared."""

from dataclasses import dataclass

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Indices
from owlbench_eval.metrics.accumulation import AP_METRICS, ImageWeights, accumulate_metrics
from owlbench_eval.metrics.matching import SIZE_COUNT, Matches

_RESAMPLE_BATCH_SIZE = 256  # the weights and counters of one batch fit in the CPU cache
_MIN_EFFECTIVE_CLUSTERS = 6  # or all, if there are fewer


@dataclass(frozen=True, eq=False)
class Support:
    """The counts of independent clusters (images or groups) and of objects, for each of K metrics.

    The metrics are AP_METRICS, followed by those of `Matches.frequency_masks`.
    """

    effective_counts: Floats  # (K,) clusters with an object of any class, discounted for unequal counts
    cluster_counts: Counts  # (K, C)
    object_counts: Counts  # (K, C)

    @property
    def classes(self) -> Counts:
        """Return the (C,) counts of clusters with an object of each class, of any size."""
        return np.asarray(self.cluster_counts[0])


def draw_weights(groups: Indices, resamples: int = 1000, seed: int = 0) -> ImageWeights:
    """Return (I, B) draw counts per image. `groups` (I,) has each image's cluster index, from 0."""
    cluster_count = int(groups.max(initial=-1)) + 1
    generator = np.random.default_rng(seed)
    draw_counts = np.empty((resamples, cluster_count), np.uint8)  # the mean is 1, so uint8 suffices
    for row in draw_counts:
        row[:] = np.bincount(generator.integers(cluster_count, size=cluster_count), minlength=cluster_count)
    return np.ascontiguousarray(draw_counts.T[groups])


def resample_ap(matches: Matches, weights: ImageWeights, *, by_size: bool = True) -> Floats:
    """Return (6, C, B) AP_METRICS for the B columns of `weights`; NaN where a resample has no box.

    `by_size=False` leaves the size ranges NaN.
    """
    resample_count = weights.shape[1]
    by_metric = np.empty((len(AP_METRICS), len(matches.starts) - 1, resample_count))
    for start in range(0, resample_count, _RESAMPLE_BATCH_SIZE):
        batch = slice(start, start + _RESAMPLE_BATCH_SIZE)
        class_metrics = accumulate_metrics(matches, weights[:, batch], by_size=by_size)
        by_metric[:, :, batch] = class_metrics[:, : len(AP_METRICS)].swapaxes(0, 1)
    return by_metric


def count_support(matches: Matches, groups: Indices | None = None) -> Support:
    """Count the images, or with `groups` (I,) the groups, that have a box of each size range and class."""
    clusters = matches.truth_images if groups is None else groups[matches.truth_images]
    class_count = len(matches.starts) - 1
    classes = np.repeat(np.arange(class_count), np.diff(matches.truth_starts))
    pair_ids = clusters.astype(np.int64) * class_count + classes
    size_masks = [matches.truth_sizes >> size & 1 == 1 for size in range(SIZE_COUNT)]
    frequency_masks = [size_masks[0] & mask[classes] for mask in matches.frequency_masks.values()]
    rows = [
        (
            _count_effective_clusters(np.bincount(clusters[mask])),
            np.bincount(np.unique(pair_ids[mask]) % class_count, minlength=class_count),
            np.bincount(classes[mask], minlength=class_count),
        )
        for mask in size_masks + frequency_masks
    ]
    return Support(*map(np.array, zip(rows[0], rows[0], *rows, strict=True)))  # AP50 and AP75 have AP's


def _count_effective_clusters(cluster_sizes: Counts) -> float:
    """Return Kish's effective sample size for clusters with `cluster_sizes` objects.

    The lower bound keeps one dense image from removing the evidence of all the others.
    """
    cluster_count = int(np.count_nonzero(cluster_sizes))
    kish_count = int(cluster_sizes.sum()) ** 2 / max(int(cluster_sizes @ cluster_sizes), 1)
    return float(max(kish_count, cluster_count / 2, min(cluster_count, _MIN_EFFECTIVE_CLUSTERS)))
