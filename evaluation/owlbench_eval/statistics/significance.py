"""Confidence intervals, p-values and significance calls from bootstrap resamples."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from owlbench._internal.arrays import Counts, Floats

ALPHA = 0.05
MIN_IMAGE_COUNT = 10  # a class in fewer images is not tested
ROUNDING_TOLERANCE = 1e-12

Call = Literal["better", "worse", "no measurable difference", "too rare to tell", "not tested"]


@dataclass(frozen=True, eq=False)
class Estimates:
    """K values, each with its 95% interval and two-sided p-value against 0; NaN where undefined."""

    value: Floats
    low: Floats
    high: Floats
    p: Floats

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def estimate_intervals(
    value: Floats,
    resampled: Floats,
    cluster_counts: Counts | Floats,
    *,
    floor: float = -1.0,
    variance_inflation: float = 1.0,
) -> Estimates:
    """Return t intervals for `value` (K,), from `resampled` (K, B) and `cluster_counts` (K,).

    For a paired difference, subtract one run's arrays from the other's. Only the variance of the resamples is
    used: their mean is biased, because they omit rare classes. For a mean over classes, use
    `estimate_class_mean`. `variance_inflation` multiplies the variance.
    """
    _, variance = center_resamples(resampled)
    # A bootstrap of n clusters underestimates a variance by (n - 1) / n.
    variance *= variance_inflation * cluster_counts / (cluster_counts - 1).clip(min=1)
    return estimate_from_variance(value, variance, (cluster_counts - 1).astype(np.float64), floor=floor)


def center_resamples(resampled: Floats) -> tuple[Floats, Floats]:
    """Return each row's deviations from its mean (K, B), with 0 for NaN, and its sample variance (K,)."""
    is_defined = ~np.isnan(resampled)
    draw_counts = np.count_nonzero(is_defined, axis=1)
    deviations = np.where(is_defined, resampled, 0)
    deviations -= (deviations.sum(axis=1) / draw_counts.clip(min=1))[:, None]
    deviations *= is_defined
    squares = np.einsum("kb,kb->k", deviations, deviations)
    return deviations, squares / np.where(draw_counts > 1, draw_counts - 1, np.nan)


def estimate_from_variance(
    value: Floats, variance: Floats, degrees_of_freedom: Floats, *, floor: float
) -> Estimates:
    """Return t intervals centred on `value` and clipped to [`floor`, 1]. They exclude 0 when p < ALPHA."""
    is_zero = np.abs(value) < ROUNDING_TOLERANCE
    # A few clusters can have equal values by chance, so their zero variance is not evidence.
    is_degenerate = (variance < ROUNDING_TOLERANCE**2) & ~is_zero & (0.5**degrees_of_freedom > ALPHA)
    degrees = np.where(
        (degrees_of_freedom > 0) & ~np.isnan(variance) & ~is_degenerate, degrees_of_freedom, np.nan
    )
    standard_error = np.sqrt(variance)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(is_zero, 0, np.abs(value) / standard_error)
    margin = stdtrit(degrees, 1 - ALPHA / 2) * standard_error
    return Estimates(
        value, np.maximum(value - margin, floor), np.minimum(value + margin, 1), 2 * stdtr(degrees, -t)
    )


def adjust_benjamini_hochberg(p: Floats) -> Floats:
    """Return `p` adjusted to control the false discovery rate. NaN is kept, and not counted as a test."""
    order, adjusted = _sort_tested_indices(p), p.copy()
    scaled = p[order] * len(order) / np.arange(1, len(order) + 1)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def adjust_holm(p: Floats) -> Floats:
    """Return `p` adjusted to control the family-wise error rate. NaN is kept, and not counted as a test."""
    order, adjusted = _sort_tested_indices(p), p.copy()
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def classify_difference(delta: float, p: float) -> Call:
    """Return the call for a difference of `delta` with the adjusted p-value `p`."""
    if np.isnan(p):
        return "not tested"
    if p >= ALPHA:
        return "no measurable difference"
    return "better" if delta > 0 else "worse"


def call_classes(differences: Estimates, image_counts: Counts) -> tuple[list[Call], Floats]:
    """Return each class's call and Benjamini-Hochberg p-value. `image_counts` (C,) is images per class."""
    rare_mask = image_counts < MIN_IMAGE_COUNT
    adjusted = adjust_benjamini_hochberg(np.where(rare_mask, np.nan, differences.p))
    rows = zip(rare_mask.tolist(), differences.value.tolist(), adjusted.tolist(), strict=True)
    return [
        "too rare to tell" if is_rare else classify_difference(delta, p) for is_rare, delta, p in rows
    ], adjusted


def _sort_tested_indices(p: Floats) -> NDArray[np.intp]:
    return np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
