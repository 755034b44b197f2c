"""Selection of the detections that a limit per image, and federated labels, leave to be scored."""

import numpy as np

from owlbench._internal.arrays import Indices
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.metrics.ranking import sort_by_group_and_score


def select_top_detections(dataset: Dataset, results: Results, limit: int) -> Indices:
    """Return the indices of each image's top `limit` detections, by image and descending score.

    Those of a class that is unverified in their image count towards `limit`, and are then dropped.
    """
    order, starts = sort_by_group_and_score(results.images, len(dataset.image_ids), results.scores)
    counts = np.diff(starts)
    if counts.max(initial=0) > limit:
        order = order[np.arange(len(order), dtype=np.int32) - starts[:-1].repeat(counts) < limit]
    if not dataset.federated:
        return order
    is_verified = dataset.federated.exhaustive.copy()
    is_verified[dataset.truth.images, dataset.truth.classes] = True
    return order[is_verified[results.images, results.classes][order]]
