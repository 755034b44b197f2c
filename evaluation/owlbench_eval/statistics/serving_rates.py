"""Precision, recall and F1 of all classes together at the serving thresholds, under the bootstrap."""

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Indices
from owlbench_eval.metrics.accumulation import ImageWeights
from owlbench_eval.metrics.curves import FALSE, TRUE, OperatingPoints, get_outcomes
from owlbench_eval.metrics.matching import Matches

SERVED_METRICS = ("precision", "recall", "F1")


def resample_served_metrics(
    matches: Matches, thresholds: Floats, weights: ImageWeights, groups: Indices
) -> tuple[Floats, Floats, Counts]:
    """Return SERVED_METRICS on the data set (3,) and on the resamples (3, B), and their cluster counts (3,).

    Class c is served from a score of `thresholds[c]` up. `groups` (I,) is each image's cluster.
    """
    served_indices = np.flatnonzero(matches.scores >= thresholds.repeat(np.diff(matches.starts)))
    images, outcomes = matches.images[served_indices], get_outcomes(matches, served_indices)
    object_images = matches.truth_images[matches.truth_sizes & 1 == 1]
    image_counts = np.array(
        [
            np.bincount(indices, minlength=matches.image_count)
            for indices in (images[outcomes == TRUE], images[outcomes == FALSE], object_images)
        ]
    )
    true, false, objects = np.column_stack(
        [image_counts.sum(axis=1), np.einsum("ki,ib->kb", image_counts, weights)]
    )
    points = OperatingPoints(np.full(len(true), np.nan), true, false, objects)
    rates = np.array([points.precision, points.recall, points.f1])
    serving_count, labelled_count = (
        np.count_nonzero(np.bincount(groups, counts))
        for counts in (image_counts[:2].sum(axis=0), image_counts[2])
    )
    return rates[:, 0], rates[:, 1:], np.array([serving_count, labelled_count, labelled_count])
