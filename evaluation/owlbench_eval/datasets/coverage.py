"""Classification of a results file as partial (a subset of the images) or as sparse but complete.

A results list does not name the images that the detector processed. The images that have detections show how
likely a processed image is to have none; a partial run has far more empty images than that explains.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import format_list
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.datasets.results.loading import LoadedResults

_MIN_UNEXPLAINED_COUNT = 5  # empty images, beyond those expected
_MIN_SHARE_BY_DENSITY = 0.1  # their share of the images, for each kind of evidence
_MIN_SHARE_BY_RECALL = 0.2
_SPARSE_ROW_COUNT = 5  # an image with fewer detections could as well have had none
_PRIOR_IMAGE_COUNT = 4
_SELECTION_EXPONENT = 2  # images with detections are the easy ones, so their recall overstates the others'
_MAX_INDEPENDENT_OBJECTS = 2  # misses within an image are correlated, so no more objects count
_MAX_BLOCK_SHARE = 0.25
_MAX_BLOCK_LOG_PROBABILITY = np.log(1e-6)


@dataclass(frozen=True, eq=False)
class Coverage:
    has_detections: NDArray[np.bool_]  # (I,) or is listed as processed
    candidate_count: int  # images with a labelled object of a class that the results use
    empty_count: int  # those of them without detections
    evidence: str | None  # why the detector cannot have run on them; None for a complete run


def measure_coverage(dataset: Dataset, loaded: LoadedResults, seed: int) -> Coverage:
    """Return which images have detections, and any evidence that the run skipped the others.

    `seed` is the seed of `load_dataset`'s sample.
    """
    truth, results, row_counts = dataset.truth, loaded.results, loaded.row_counts
    if (is_listed := loaded.is_listed) is not None:
        missing = np.unique(truth.images[~is_listed[truth.images]])
        names = format_list((dataset.file_names[index] for index in missing.tolist()), 3)
        reason = f"it lists every processed image, and lacks {names}" if len(missing) else None
        return Coverage(is_listed, len(np.unique(truth.images)), len(missing), reason)
    has_detections = row_counts > 0
    is_candidate = np.zeros_like(has_detections)
    if not has_detections.all():
        is_detected_class = np.bincount(results.classes, minlength=len(dataset.class_ids)) > 0
        is_candidate[truth.images[is_detected_class[truth.classes] & ~truth.crowd]] = True
    candidate_count, empty_count = int(is_candidate.sum()), int((is_candidate & ~has_detections).sum())

    def is_above_expected(expected_count: float, min_share: float) -> bool:
        return empty_count - expected_count >= max(_MIN_UNEXPLAINED_COUNT, min_share * candidate_count)

    evidence = None
    if is_above_expected(0, _MIN_SHARE_BY_DENSITY):
        counts = row_counts[has_detections]
        # A threshold that empties many images leaves many others nearly empty.
        empty_probability = 2 * ((counts < _SPARSE_ROW_COUNT).sum() + 1) / len(counts)
        if is_above_expected(empty_probability * candidate_count, _MIN_SHARE_BY_DENSITY):
            evidence = f"the images with detections have a median of {np.median(counts):,.0f} each"
        elif is_above_expected(
            _estimate_empty_probabilities(dataset, results, has_detections)[is_candidate].sum(),
            _MIN_SHARE_BY_RECALL,
        ):
            evidence = "on the images with detections, most objects of the same classes have one"
        else:
            evidence = _describe_block(dataset, has_detections, is_candidate, seed)
    return Coverage(has_detections, candidate_count, empty_count, evidence)


def _estimate_empty_probabilities(
    dataset: Dataset, results: Results, has_detections: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the (I,) probability of no detection, from each class's recall on images with detections."""
    truth, class_count = dataset.truth, len(dataset.class_ids)
    truth_pairs = truth.images.astype(np.int64) * class_count + truth.classes
    pairs, object_counts = np.unique(truth_pairs[~truth.crowd], return_counts=True)  # (P,) image and class
    images, classes = np.divmod(pairs, class_count)
    result_pairs = results.images.astype(np.int64) * class_count + results.classes
    sorted_pairs = np.sort(result_pairs)
    detection_counts = np.searchsorted(sorted_pairs, pairs, "right") - np.searchsorted(sorted_pairs, pairs)
    # An image has detections because of its best one, so that one is no evidence of recall.
    order = np.argsort(-results.scores)
    is_best = np.isin(pairs, result_pairs[order[np.unique(results.images[order], return_index=True)[1]]])
    other_counts = object_counts - is_best
    is_observed = has_detections[images] & (other_counts > 0)
    pair_recalls = ((detection_counts - is_best) / other_counts.clip(1)).clip(max=1) * is_observed
    # Each class is shrunk towards the pooled recall, and that towards 0: one image is no evidence.
    image_count = len(np.unique(images[is_observed]))
    pooled = pair_recalls.sum() / max(is_observed.sum(), 1) * max(image_count - 1, 0) / max(image_count, 1)
    recalls = (np.bincount(classes, pair_recalls, class_count) + _PRIOR_IMAGE_COUNT * pooled) / (
        np.bincount(classes, is_observed, class_count) + _PRIOR_IMAGE_COUNT
    )
    recalls **= _SELECTION_EXPONENT
    probabilities = np.ones(len(has_detections))
    np.minimum.at(
        probabilities, images, (1 - recalls[classes]) ** object_counts.clip(max=_MAX_INDEPENDENT_OBJECTS)
    )
    return probabilities


def _describe_block(
    dataset: Dataset, has_detections: NDArray[np.bool_], is_candidate: NDArray[np.bool_], seed: int
) -> str | None:
    """Describe an ordering in which the images with detections form an improbably small block, if any."""
    orders = {
        "consecutive by id": np.arange(len(has_detections)),
        "consecutive by file name": np.argsort(dataset.file_names),
        f"a `--limit` sample with seed {seed}": np.random.default_rng(seed).permutation(len(has_detections)),
    }
    for description, order in orders.items():
        covered = has_detections[order[is_candidate[order]]]
        ranks = np.flatnonzero(covered)
        if not len(ranks) or (span := ranks[-1] - ranks[0] + 1) > _MAX_BLOCK_SHARE * len(covered):
            continue
        draws = np.arange(len(ranks))  # without replacement, all within one of the possible spans
        if (
            np.log(len(covered)) + np.log((span - draws) / (len(covered) - draws)).sum()
            < _MAX_BLOCK_LOG_PROBABILITY
        ):
            return f"the images with detections are {description}"
    return None
