"""Positive examples: a linear discriminant for each class, mixed with its words according to the evidence."""

from dataclasses import replace

import torch
from torch import Tensor

from owlbench_server.examples.regions import Background, ExampleRegions
from owlbench_server.examples.update import ClassUpdate

_SHRINKAGE, _CONTRAST_SHRINKAGE = 3.0, 0.3  # added to the covariance, in units of its mean variance
_SCATTER_WEIGHT, _SCATTER_PRIOR_COUNT = 0.5, 5  # of the covariance among one class's examples
_CONTRAST_WEIGHT = 0.5
# The discriminant's gain in logits from the background to the examples, and the words' weight, each at a
# trust of 0 and of 1.
_DISCRIMINANT_GAINS, _WORD_WEIGHTS = (7.5, 0.5), (0.475, 0.965)
_THRESHOLD_LOGIT = -2.2  # of the default threshold
_TUNED_EVIDENCE = 2.0  # learned queries were fitted to labels, unlike words


def estimate_word_trust(positives: ExampleRegions, is_learned: Tensor) -> Tensor:
    """Return (C,) from 0 to 1, how far each class can rely on its words; 1 for a class with no `positives`.

    Words earn trust by scoring the example, or anything in its image. A miss counts against them only as far
    as the example is a distinct object that a region fits, because any query would miss the others.
    """
    evidence = (
        8.0
        + 0.9 * positives.get_best_match(positives.word_logits)
        + 0.55 * positives.max_word_logits
        - 0.6 * positives.get_best_match(positives.objectness)
        - 8.0 * positives.average_candidates(positives.ious)
        + _TUNED_EVIDENCE * is_learned[positives.classes]
    )
    counts = positives.classes.bincount(minlength=len(is_learned))
    totals = torch.zeros(len(counts)).index_add_(0, positives.classes, evidence)
    # The mean over all classes counts as one more example. More examples make a better discriminant.
    log_odds = (totals + evidence.mean()) / (counts + 1) - 0.8 * counts.log()
    return torch.where(counts > 0, log_odds.sigmoid(), 1.0)


def fit_positives(positives: ExampleRegions, background: Background, trust: Tensor) -> ClassUpdate:
    """Return the update for C classes with (C,) `trust`. It is the identity for one with no `positives`."""
    counts = positives.classes.bincount(minlength=len(trust))
    features = positives.compute_features()
    gains, word_weights = (low + (high - low) * trust for low, high in (_DISCRIMINANT_GAINS, _WORD_WEIGHTS))
    vectors = gains[:, None] * _fit_discriminants(positives, features, background, counts)
    update = ClassUpdate(torch.where(counts > 0, word_weights, 1.0), vectors, -vectors @ background.mean)

    # Other objects score lower than the examples, most of all with few. This margin above the default
    # threshold gives about the best F1 there. Trusted words are calibrated already.
    logits = update.compute_logits(
        positives.classes, positives.word_logits, features, positives.shift * positives.scale
    )
    totals = torch.zeros_like(trust).index_add_(0, positives.classes, positives.average_candidates(logits))
    targets = _THRESHOLD_LOGIT + 0.7 + (2.8 - totals) / counts.clamp(min=1)
    return replace(update, biases=update.biases + (1 - trust) * targets)


def _fit_discriminants(
    positives: ExampleRegions, features: Tensor, background: Background, counts: Tensor
) -> Tensor:
    """Return (C, D) vectors that score 0 at the background's mean, and 1 at the mean of a class's examples.

    The background enters only by its mean and covariance, so unlabelled objects in it do little harm.
    """
    points = positives.average_candidates(features) - background.mean
    weights = positives.average_candidates(positives.ious) ** 2
    weights = weights * (positives.classes == torch.arange(len(counts))[:, None])
    means = torch.nn.functional.normalize(weights, p=1) @ points
    residuals = points - means[positives.classes]
    scatter = residuals.T @ residuals * (_SCATTER_WEIGHT / (len(points) + _SCATTER_PRIOR_COUNT))

    def normalize_vectors(vectors: Tensor) -> Tensor:
        return vectors / (vectors * means).sum(1, keepdim=True).clamp(min=1e-9)

    vectors = normalize_vectors(background.solve_whitened(means, _SHRINKAGE, scatter))
    if (has_examples := counts > 0).sum() < 2:
        return vectors
    # Similar classes differ along axes of low variance, which one example cannot tell from noise.
    differences = (means - means[has_examples].mean(0)) * has_examples[:, None]
    contrasts = background.solve_whitened(differences, _CONTRAST_SHRINKAGE, scatter)
    contrasts /= (contrasts * differences).sum(1)[has_examples].mean().clamp(min=1e-9)
    contrast_weights = _CONTRAST_WEIGHT * (counts - 1) / (counts + 1)
    # A class much closer to the background than the others could otherwise get a negative score.
    contrast_weights *= (contrasts * means).sum(1) * contrast_weights > -0.5
    return normalize_vectors(vectors + contrast_weights[:, None] * contrasts)
