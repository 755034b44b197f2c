"""Intervals for a mean over classes, some of which may occur in very few clusters (images or groups).

A class in one to three clusters dominates the variance of the mean, and its resamples show little of its own
variance. So each class's variance is moderated by a prior pooled over the classes, and the degrees of freedom
are combined by Welch-Satterthwaite.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Mask
from owlbench_eval.metrics.accumulation import compute_nan_mean
from owlbench_eval.statistics.significance import (
    ROUNDING_TOLERANCE,
    Estimates,
    center_resamples,
    estimate_from_variance,
)

_PRIOR_DEGREES_OF_FREEDOM = 4
_MAX_POOLING_WEIGHT = 4  # degrees of freedom; one common class must not outweigh many rare ones
_MAX_RARE_CLUSTERS = 5  # up to here, all of a class's differences share a sign by chance in over 5% of cases
_MIN_VARIANCE = 1e-40  # avoids division by 0; far below ROUNDING_TOLERANCE squared


@dataclass(frozen=True, eq=False)
class ClassSamples:
    """One metric of C classes, on the data set and on B resamples; NaN where a class has no object."""

    values: Floats  # (C,)
    resampled: Floats  # (C, B)
    cluster_counts: Counts  # (C,) clusters with an object of the class
    object_counts: Counts  # (C,)
    effective_cluster_count: float  # of all classes together; see `Support`
    weights: Floats  # (C,) in the mean
    is_difference: bool = False

    def subtract(self, other: Self) -> Self:
        """Return the paired differences from `other`, which has the same data set and resamples."""
        values, resampled = self.values - other.values, self.resampled - other.resampled
        return replace(self, values=values, resampled=resampled, is_difference=True)


def estimate_class_mean(samples: ClassSamples) -> Estimates:
    """Return the weighted mean over the classes that have objects, as one estimate."""
    variance, degrees_of_freedom = _estimate_variance(samples)
    return estimate_from_variance(
        compute_nan_mean(samples.values, samples.weights)[None],
        np.array([variance]),
        np.array([degrees_of_freedom]),
        floor=-1 if samples.is_difference else 0,
    )


def get_variance_inflation(cluster_count: float) -> float:
    """Return the factor on AP's variance: AP is not a plain mean, and few clusters understate its variance.

    Chosen by simulation: without it, equal runs are called different in 6% of trials on 10 to 20 clusters.
    """
    return (cluster_count + 1) / max(cluster_count - 1, 1)


def _estimate_variance(samples: ClassSamples) -> tuple[float, float]:
    """Return the variance of the mean and its degrees of freedom; NaN and 0 if there is no estimate."""
    mask = (samples.cluster_counts > 0) & (samples.weights > 0)
    if not mask.any() or not samples.resampled.size:
        return np.nan, 0
    total_weight, max_degrees = samples.weights[mask].sum(), samples.effective_cluster_count - 1
    deviations, bootstrap_variances = center_resamples(samples.resampled)
    if samples.is_difference:
        # A class on which the runs are identical adds no variance, and must not lower the prior.
        mask &= (bootstrap_variances > ROUNDING_TOLERANCE**2) | (np.abs(samples.values) > ROUNDING_TOLERANCE)
        if not mask.any():
            return 0, max_degrees
    elif samples.cluster_counts[mask].max() == 1:
        return np.nan, 0
    weights, cluster_counts = samples.weights[mask] / total_weight, samples.cluster_counts[mask]
    deviations, bootstrap_variances = deviations[mask], bootstrap_variances[mask].clip(min=_MIN_VARIANCE)

    # A bootstrap of n clusters underestimates a variance by (n - 1) / n.
    corrected_variances = bootstrap_variances * cluster_counts / (cluster_counts - 1).clip(min=1)
    variances, degrees, total_degrees = _moderate_variances(samples, mask, corrected_variances)

    # Classes share clusters, so their resamples give the covariances. What moderation adds is independent.
    deviations *= (weights * np.sqrt(np.minimum(corrected_variances, variances) / bootstrap_variances))[
        :, None
    ]
    cross_products = np.square(deviations.sum(axis=0)).sum() - np.einsum("cb,cb->", deviations, deviations)
    terms = weights**2 * variances
    variance = max(terms.sum() + cross_products / (deviations.shape[1] - 1), 0)
    return (
        variance * get_variance_inflation(samples.effective_cluster_count),
        min(terms.sum() ** 2 / (terms**2 / degrees).sum(), total_degrees, max_degrees),
    )


def _moderate_variances(samples: ClassSamples, mask: Mask, variances: Floats) -> tuple[Floats, Floats, int]:
    """Return the masked classes' moderated `variances`, their degrees of freedom, and those of the pool."""
    cluster_counts = samples.cluster_counts[mask]
    degrees, min_variances = cluster_counts - 1, variances
    if samples.is_difference:
        # A rare class's squared residual is one more estimate of its variance, which bounds its t even where
        # the prior is far too low. It is taken from 0 or from the common classes' mean, whichever is nearer.
        is_rare, values = cluster_counts <= _MAX_RARE_CLUSTERS, samples.values[mask]
        common_mean = 0 if is_rare.all() else np.average(values, weights=cluster_counts * ~is_rare)
        squared_residuals = np.minimum(values**2, (values - common_mean) ** 2)
        variances = (degrees * variances + is_rare * squared_residuals) / (degrees + is_rare)
        variances = variances.clip(min=_MIN_VARIANCE)
        degrees, min_variances = degrees + is_rare, np.where(is_rare, 0, variances)

    # Pooled per cluster and per object: a class with dense images is a poor prior for single objects.
    per_cluster, per_object = (
        np.average(variances * counts, weights=degrees.clip(max=_MAX_POOLING_WEIGHT)) / counts
        for counts in (cluster_counts, samples.object_counts[mask])
    )
    prior_variances = np.maximum(per_cluster, per_object)
    total_degrees = int(degrees.sum())
    prior_degrees = min(_PRIOR_DEGREES_OF_FREEDOM, total_degrees)
    moderated = (degrees * variances + prior_degrees * prior_variances) / (degrees + prior_degrees)
    moderated = np.maximum(moderated, min_variances)
    # The prior adds degrees of freedom only as far as it accounts for the class's variance.
    return moderated, degrees + prior_degrees * (prior_variances / moderated).clip(max=1), total_degrees
