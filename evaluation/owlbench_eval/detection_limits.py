"""Limits on detections derived from the labels, so that no default caps recall."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench.limits import MAX_TOP_K
from owlbench.options import DecodeOptions, Options
from owlbench.vocabulary import Vocabulary
from owlbench_eval.datasets.model import Dataset

_DETECTIONS_PER_OBJECT = 2  # false positives and duplicates count towards a limit too
_LIMIT_STEP = 100


@dataclass(frozen=True)
class DetectionLimits:
    max_detections: int  # matched per class and image; under the LVIS protocol, per image
    max_diagnosed: int  # classified by error kind per image, over all classes
    top_k: int  # decoded per image


def fit_limits(
    dataset: Dataset,
    vocabulary: Vocabulary | None = None,
    *,
    top_k: int | None = None,
    max_detections: int | None = None,
    tuning: bool = False,
) -> DetectionLimits:
    """Return each explicit limit, or else its default, raised if an image of `dataset` has more objects.

    `vocabulary` is unresolved, and its `top_k` counts as explicit. A resolved file lists every option, so
    with `tuning`, which writes a new file, the default `top_k` in such a file counts as unset.
    LVIS's limit is part of its protocol, so it is never raised, and `top_k` follows it unless `tuning`.
    """
    protocol, object_count = dataset.protocol, int(count_objects_per_image(dataset).max(initial=0))
    options = vocabulary.options if vocabulary else Options()
    # A saved file omits `class_thresholds` when it is empty.
    is_resolved = DecodeOptions.__annotations__.keys() - options.keys() <= {"class_thresholds"}
    if top_k is None and not (tuning and is_resolved and options["top_k"] == DecodeOptions.top_k):
        top_k = options.get("top_k")
    if protocol.has_image_limit:
        limit = int(max_detections or protocol.max_detections)
        default_top_k = max(limit, DecodeOptions.top_k)
        return DetectionLimits(
            limit, limit, _choose_limit(top_k, default_top_k, object_count if tuning else 0)
        )
    class_object_count = object_count
    if object_count > protocol.max_detections:
        class_object_count = int(count_objects_per_image_and_class(dataset).max())
    return DetectionLimits(
        max_detections=_choose_limit(max_detections, protocol.max_detections, class_object_count),
        max_diagnosed=_choose_limit(max_detections, protocol.max_detections, object_count),
        top_k=_choose_limit(top_k, DecodeOptions.top_k, object_count),
    )


def count_objects_per_image(dataset: Dataset) -> NDArray[np.intp]:
    """Return the ground-truth box count of each image, without crowds."""
    return np.bincount(dataset.truth.images[~dataset.truth.crowd])


def count_objects_per_image_and_class(dataset: Dataset) -> NDArray[np.intp]:
    """Return the ground-truth box count of each (image, class) pair that has any, without crowds."""
    truth = dataset.truth
    pair_ids = truth.images.astype(np.int64) * len(dataset.class_ids) + truth.classes
    return np.unique_counts(pair_ids[~truth.crowd]).counts


def _choose_limit(explicit_limit: int | None, default_limit: int, object_count: int) -> int:
    if explicit_limit is not None:
        return int(explicit_limit)
    if object_count <= default_limit:
        return default_limit
    return min(math.ceil(_DETECTIONS_PER_OBJECT * object_count / _LIMIT_STEP) * _LIMIT_STEP, MAX_TOP_K)
