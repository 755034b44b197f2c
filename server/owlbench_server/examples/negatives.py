"""Negative examples: the smallest change to a class's queries that puts them below the default threshold."""

from dataclasses import replace

import torch
from torch import Tensor

from owlbench_server.examples.regions import Background, ExampleRegions
from owlbench_server.examples.update import ClassUpdate

_TARGET_LOGIT = -3.5  # a score of 0.03
_SHRINKAGE = 3.0
_RELATIVE_NOISE = 0.01  # keeps the solution bounded where a negative and a positive are nearly equal
_ROUND_COUNT = 3  # lowering some regions can raise others over the target


def suppress_negatives(
    update: ClassUpdate, negatives: ExampleRegions, positives: ExampleRegions, background: Background
) -> ClassUpdate:
    """Return `update`, changed so that the matches of `negatives` score low, and `positives` as before.

    The size of a change is its variance over the background, so it affects mostly regions like the negatives.
    """
    features, offsets = negatives.compute_features(), negatives.shift * negatives.scale
    logits = update.compute_logits(negatives.classes, negatives.word_logits, features, offsets)
    anchors = positives.average_candidates(positives.compute_features())
    points = torch.cat([features[negatives.is_match], anchors]) - background.mean
    whitened = background.solve_whitened(points, _SHRINKAGE)
    classes = torch.cat([negatives.classes.repeat_interleave(negatives.is_match.sum(1)), positives.classes])
    changes = torch.cat([_TARGET_LOGIT - logits[negatives.is_match], torch.zeros(len(anchors))])
    vectors = torch.zeros_like(update.vectors)
    for class_index in negatives.classes.unique():
        rows = classes == class_index
        vectors[class_index] = _solve_change(points[rows], whitened[rows], changes[rows])
    return replace(update, vectors=update.vectors + vectors, biases=update.biases - vectors @ background.mean)


def _solve_change(points: Tensor, whitened: Tensor, changes: Tensor) -> Tensor:
    """Return the (D,) vector whose product with (M, D) `points` is at most `changes`, or 0 where that is."""
    is_active, vector = changes <= 0, torch.zeros(points.shape[1])
    for _ in range(_ROUND_COUNT):
        kernel = (points[is_active] @ whitened[is_active].T).double()
        kernel.diagonal().mul_(1 + _RELATIVE_NOISE).add_(1e-9)
        vector = torch.linalg.solve(kernel, changes[is_active].double()).float() @ whitened[is_active]
        is_active |= points @ vector > changes
    return vector
