"""Splitting images, as whole clusters, into training and held-out images, and into cross-validation folds."""

from dataclasses import dataclass, replace

import numpy as np

from owlbench._internal.arrays import Indices, Mask
from owlbench._internal.text import format_count, format_list
from owlbench.errors import InvalidInputError, Parameter
from owlbench_eval.datasets import Dataset
from owlbench_eval.datasets.siblings import group_siblings
from owlbench_eval.tuning.clusters import MAX_FOLD_COUNT, ContentKeys, find_clusters, merge_groups
from owlbench_eval.tuning.inputs import TuningData
from owlbench_eval.tuning.near_duplicates import SAME_IMAGE_CORRELATION, iter_similar_pairs, load_thumbnails

_INSEPARABLE_NOTICE = (
    "Many of the images look alike, as one camera's frames do, and could not all be kept on one side of the "
    "split. The held-out AP may be inflated: give --group-by, or a --holdout from another time or location."
)


@dataclass(frozen=True, eq=False)
class HoldoutSplit:
    held_out: Mask  # (I,)
    groups: Indices  # (I,) by `group_by`, or else by augmented sibling
    clusters: Indices  # (I,)
    notices: list[str]


def split_images(data: TuningData, keys: ContentKeys, group_by: str | None, seed: int) -> HoldoutSplit:
    """Return the split of `data.combined`, whose content hashes are `keys`.

    Raises InvalidInputError if there are too few labelled clusters, or if the holdout has training images.
    """
    if data.holdout:
        return _split_by_dataset(data.training, data.holdout, keys, group_by)
    return _split_by_fraction(data.training, float(data.holdout_source), keys, group_by, seed)


def get_labelled_mask(dataset: Dataset) -> Mask:
    """Return (I,) whether each image has a ground-truth box that is not a crowd."""
    return np.bincount(dataset.truth.images[~dataset.truth.crowd], minlength=len(dataset.image_ids)) > 0


def choose_holdout(clusters: Indices, is_labelled: Mask, fraction: float, seed: int) -> Mask:
    """Return an (I,) mask of whole clusters with about `fraction` of the images.

    At least one labelled cluster is held out, and at least two are not.
    """
    sizes, has_boxes = np.bincount(clusters), np.bincount(clusters, is_labelled) > 0
    order = np.random.default_rng(seed).permutation(len(sizes))
    held_out = np.zeros(len(sizes), bool)
    for with_boxes in True, False:
        stratum = order[has_boxes[order] == with_boxes]
        remaining = fraction * sizes[stratum].sum()
        for cluster in stratum[:-2] if with_boxes else stratum:
            if sizes[cluster] < 2 * remaining:  # including it is closer to `fraction` than excluding it
                held_out[cluster], remaining = True, remaining - sizes[cluster]
        if with_boxes and not held_out.any():
            held_out[stratum[sizes[stratum].argmin()]] = True
    return held_out[clusters]


def assign_folds(clusters: Indices, is_labelled: Mask, seed: int) -> Indices:
    """Return (I,) fold indices. Folds consist of whole clusters, are balanced, and have a labelled image."""
    sizes, has_boxes = np.bincount(clusters), np.bincount(clusters, is_labelled) > 0
    order = np.random.default_rng(seed).permutation(len(sizes))
    fold_sizes = np.zeros(min(MAX_FOLD_COUNT, int(has_boxes.sum())), np.int64)
    folds = np.empty(len(sizes), np.int32)
    for cluster in order[np.lexsort((-sizes[order], ~has_boxes[order]))]:
        folds[cluster] = fold_sizes.argmin()
        fold_sizes[folds[cluster]] += sizes[cluster]
    return folds[clusters]


def _split_by_fraction(
    dataset: Dataset, fraction: float, keys: ContentKeys, group_by: str | None, seed: int
) -> HoldoutSplit:
    groups = dataset.group_images(group_by)
    merged_groups = merge_groups(groups, group_siblings(dataset.file_names))
    clusters, is_separated = find_clusters(merged_groups, keys, load_thumbnails(dataset.get_image_paths()))
    _validate_cluster_count(dataset, clusters, 3, group_by, "one to hold out, and two to cross-validate")
    held_out = choose_holdout(clusters, get_labelled_mask(dataset), fraction, seed)
    return HoldoutSplit(held_out, groups, clusters, [] if is_separated or group_by else [_INSEPARABLE_NOTICE])


def _split_by_dataset(
    training: Dataset, holdout: Dataset, keys: ContentKeys, group_by: str | None
) -> HoldoutSplit:
    """Return the split of the `training` images followed by the `holdout` images, the order of `keys`."""
    offset, names = len(training.image_ids), training.file_names + holdout.file_names
    siblings = group_siblings(names)
    _validate_holdout(holdout, keys, siblings, offset)
    groups = replace(training, image_ids=names, file_names=names, federated=None).group_images(group_by)
    merged_groups = merge_groups(groups, siblings)
    training_thumbnails, holdout_thumbnails = (
        load_thumbnails(dataset.get_image_paths()) for dataset in (training, holdout)
    )
    training_clusters, _ = find_clusters(merged_groups[:offset], keys[:offset], training_thumbnails)
    _validate_cluster_count(training, training_clusters, 2, group_by, "to cross-validate")
    holdout_clusters, _ = find_clusters(merged_groups[offset:], keys[offset:], holdout_thumbnails)
    pairs = iter_similar_pairs(holdout_thumbnails, training_thumbnails, SAME_IMAGE_CORRELATION)
    leaked_indices = {
        "near-duplicates": np.concatenate([np.unique(indices) for indices, _ in pairs]),
        "images from the groups": np.flatnonzero(np.isin(groups[offset:], groups[:offset])),
    }
    notices = [
        f"The held-out AP may be inflated: the training set has {kind} of "
        f"{format_count(len(indices), 'held-out image')}, such as {holdout.file_names[indices[0]]}."
        for kind, indices in leaked_indices.items()
        if len(indices)
    ]
    clusters = np.concatenate([training_clusters, holdout_clusters + offset])
    return HoldoutSplit(np.arange(len(keys)) >= offset, groups, clusters, notices)


def _validate_holdout(holdout: Dataset, keys: ContentKeys, siblings: Indices, offset: int) -> None:
    """Raise InvalidInputError if `holdout` has no box, or has a training image or an augmented copy of one.

    `keys` and `siblings` describe the `offset` training images, followed by those of `holdout`.
    """
    names, training_keys = holdout.file_names, set(keys[:offset]) - {None}
    if repeated := [name for name, key in zip(names, keys[offset:], strict=True) if key in training_keys]:
        raise InvalidInputError(
            f"the holdout contains {format_count(len(repeated), 'training image')}, which would inflate the "
            f"result: {format_list(repeated)}. Remove them from one side, or give a fraction as ",
            Parameter("holdout"),
        )
    if not get_labelled_mask(holdout).any():
        raise InvalidInputError(f"the holdout {holdout.source} has no labelled box of these classes to score")
    if leaked := [names[index] for index in np.flatnonzero(np.isin(siblings[offset:], siblings[:offset]))]:
        raise InvalidInputError(
            f"the training set has augmented variants (the same name before `.rf.`) of "
            f"{format_count(len(leaked), 'holdout image')}, which would inflate the result: "
            f"{format_list(leaked)}. Remove them from one side, rename them if they are unrelated, or give a "
            "fraction as ",
            Parameter("holdout"),
        )


def _validate_cluster_count(
    dataset: Dataset, clusters: Indices, min_count: int, group_by: str | None, purpose: str
) -> None:
    if (count := len(np.unique(clusters[get_labelled_mask(dataset)]))) < min_count:
        actual = format_count(count, "group" if group_by else "distinct image")
        raise InvalidInputError(
            f"{dataset.source} has labelled boxes in {actual}, and tuning needs {min_count}: {purpose}; "
            f"label more images{', or group them more finely' if group_by else ''}"
        )
