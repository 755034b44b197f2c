"""Clusters: sets of related images that no holdout split or cross-validation fold may divide."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from owlbench._internal.arrays import Indices
from owlbench_eval.tuning.near_duplicates import (
    SAME_IMAGE_CORRELATION,
    SAME_SCENE_CORRELATION,
    Thumbnails,
    iter_similar_pairs,
)

MAX_FOLD_COUNT = 4

ContentKeys = Sequence[str | None]  # (I,) None for an unreadable file


def find_clusters(groups: Indices, keys: ContentKeys, thumbnails: Thumbnails) -> tuple[Indices, bool]:
    """Return (I,) cluster indices from 0, and whether every pair of near-duplicates shares a cluster.

    `groups` and files with equal `keys` are never divided. Near-duplicates are merged at the lowest
    correlation threshold that leaves enough clusters to split.
    """
    base_clusters = merge_groups(groups, np.array([key or str(index) for index, key in enumerate(keys)]))
    max_size = max(int(np.bincount(base_clusters).max()), len(groups) / 2)
    min_count = min(int(base_clusters.max()) + 1, MAX_FOLD_COUNT)
    for correlation in np.linspace(SAME_SCENE_CORRELATION, SAME_IMAGE_CORRELATION, 4).tolist():
        clusters = base_clusters
        for pairs in iter_similar_pairs(thumbnails, thumbnails, correlation):
            clusters = _merge_pairs(clusters, *pairs)
        if np.bincount(clusters).max() <= max_size and clusters.max() + 1 >= min_count:
            return clusters, correlation == SAME_SCENE_CORRELATION
    return base_clusters, False


def merge_groups(groups: Indices, labels: NDArray[Any]) -> Indices:
    """Return (I,) the finest grouping that divides neither one of `groups` nor images with equal `labels`."""
    unique = np.unique_all(labels)
    return _merge_pairs(groups, np.arange(len(labels)), unique.indices[unique.inverse_indices])


def renumber_clusters(clusters: Indices) -> Indices:
    """Return `clusters` numbered consecutively from 0, in the same order."""
    return np.unique(clusters, return_inverse=True)[1].astype(np.int32)


def _merge_pairs(clusters: Indices, first: NDArray[np.intp], second: NDArray[np.intp]) -> Indices:
    """Return `clusters` merged so that images `first[n]` and `second[n]` share one.

    The result is numbered in the order of each cluster's lowest input index, on which seeded splits depend.
    """
    edges = np.ones(len(first), bool), (clusters[first], clusters[second])
    _, components = connected_components(coo_array(edges, (clusters.max() + 1,) * 2), directed=False)
    return renumber_clusters(components[clusters])
