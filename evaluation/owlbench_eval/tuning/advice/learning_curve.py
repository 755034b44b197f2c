"""Out-of-fold AP as a function of the number of training images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.arrays import Mask
from owlbench_eval.metrics.accumulation import convert_nan_to_none
from owlbench_eval.report.tuning_schema import CurvePoint, Effort
from owlbench_eval.tuning.cross_validation import CrossValidator, Trial
from owlbench_eval.tuning.stages.learned_parameters import SubsetTrialRunner

_FRACTIONS = (0.0, 0.25, 0.5, 1.0)  # of each fold's training images
_MIN_USEFUL_AP_GAIN = 0.02  # from one doubling of the images
_HIGH_AP = 0.9


def measure_learning_curve(
    trial: Trial, validator: CrossValidator, run_subset_trial: SubsetTrialRunner
) -> list[CurvePoint]:
    """Return the AP on all folds after fitting on nested random subsets. `trial` is that of the full fit."""
    order = np.random.default_rng(validator.seed).permutation(len(validator.runner))
    masks_by_count = {}  # with few images, fractions give equal counts; the largest of them remains
    for fraction in _FRACTIONS:
        masks = [_select_fraction(mask, order, fraction) for mask in validator.training_masks]
        masks_by_count[round(float(np.sum(masks)) / len(masks))] = masks
    *subsets, _ = masks_by_count.values()
    trials = [*map(run_subset_trial, subsets), trial]
    points = []
    for count, current, previous in zip(masks_by_count, trials, [None, *trials[:-1]], strict=True):
        low = high = None
        if previous:
            gain = current.estimate_gain(previous)
            low, high = convert_nan_to_none(np.concatenate([gain.low, gain.high]))
        points.append(CurvePoint(images=count, AP=current.ap, gain_low=low, gain_high=high))
    return points


def describe_learning_curve(curve: Sequence[CurvePoint], effort: Effort) -> str | None:
    """Return whether to label more images, judged by the last step of `curve`."""
    if len(curve) < 2:
        return None
    previous, last = curve[-2:]
    if last["AP"] >= _HIGH_AP:
        return f"AP is already {last['AP'] * 100:.1f}, so more images of the same kind can add little."
    alternative = " A higher --effort may gain more." if effort == "quick" else ""
    if last["AP"] == curve[0]["AP"]:  # no learned parameters were kept
        return (
            "Learning from these images did not beat the start, so the learning curve is flat. If more AP is "
            f"needed, check the labels, and label several times as many images.{alternative}"
        )
    gain, low, high = last["AP"] - previous["AP"], last["gain_low"], last["gain_high"]
    change = f"from {previous['images']:,} to {last['images']:,} images, AP changed by {gain * 100:+.1f}"
    if low is None or high is None or not previous["images"]:
        return f"Label more images: there are too few for a learning curve ({change})."
    change += f" ({low * 100:+.1f} to {high * 100:+.1f})"
    if high < _MIN_USEFUL_AP_GAIN:
        return f"More images of the same kind will add little: {change}.{alternative}"
    if low > 0:
        return f"Label more images: {change}, and doubling them again should gain too, if somewhat less."
    return f"More images may help, but the learning curve is not clear: {change}.{alternative}"


def _select_fraction(mask: Mask, order: NDArray[np.int64], fraction: float) -> Mask:
    """Return the (I,) mask of the first `fraction` of the images in `mask`, taken in `order`."""
    indices = order[mask[order]]
    return np.isin(np.arange(len(mask)), indices[: round(fraction * len(indices))])
