"""Learning an update to each class's queries: logistic regression with an L2 penalty on the update.

An update adds `vector · embedding × scale + bias` to the initial logit, so the problem is convex, and all of
a class's synonyms can share one update.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad, softplus

from owlbench._internal.arrays import Mask
from owlbench_eval.tuning.learning.lbfgs import minimize_loss
from owlbench_eval.tuning.learning.region_sample import CHUNK_ROWS, RegionAssignments, RegionSample
from owlbench_server.postprocessing.queries import Queries

_AXIS_COUNT = 256  # principal axes of the embeddings; the variance along the others is negligible
_WHITENING_POWER = 0.6  # 0 penalises all axes equally; 1 lets each axis change the logits equally
_SHARED_VARIANCE = 0.5  # the prior variance of an update common to all classes
_RELATED_VARIANCE = 2.0  # the prior variance of an update common to classes with similar queries
_BIAS_L2_STRENGTH = 0.5
_LOGIT_SCALE = 1.5  # the model was trained with a focal loss, so its logits are too flat for probabilities
_MIN_TARGET_IOU = 0.5
_IOU_POWER, _SCORE_POWER = 7.0, 0.7  # how fast a region's target decays from that of its box's best region
_LOGITS_PER_CHUNK = 2**18  # fits in the CPU cache
_IGNORED_LOGIT = -30.0  # its loss and gradient are negligible


@dataclass(frozen=True, eq=False)
class QueryUpdate:
    """The update for the K classes that have training boxes."""

    classes: Tensor  # (K,) class indices
    vectors: Tensor  # (K, D) to add to each of the class's queries
    biases: Tensor  # (K,)
    coordinates: Tensor  # (K, A + 1) the update along the principal axes, to warm-start a later fit


@dataclass(frozen=True, eq=False)
class QueryRegression:
    """The sample's regions, projected on A principal axes that favour the assigned regions."""

    sample: RegionSample
    axes: Tensor  # (D, A)
    mean: Tensor  # (D,)
    variances: Tensor  # (A,)
    features: Tensor  # (N, A + 1) the last column is 1, for the bias

    @classmethod
    def from_sample(cls, sample: RegionSample) -> Self:
        embeddings, scale = sample.regions.embeddings[0], sample.regions.scale[0]
        weights = torch.full_like(sample.weights, 0.1).index_fill_(0, sample.assignments.rows, 1)
        weights /= weights.sum()
        mean = (weights * scale) @ embeddings
        covariance = -torch.outer(mean, mean)
        for chunk, chunk_weights in zip(
            embeddings.split(CHUNK_ROWS), (weights * scale**2).split(CHUNK_ROWS), strict=True
        ):
            covariance.addmm_(chunk.T * chunk_weights, chunk)
        variances, axes = (array[..., -_AXIS_COUNT:] for array in torch.linalg.eigh(covariance))
        features = (
            (embeddings @ pad(axes, (0, 1))).mul_(scale[:, None]).sub_(pad(mean @ axes, (0, 1), value=-1))
        )
        return cls(sample, axes, mean, variances.clamp(min=1e-9), features)

    def fit_update(
        self, initial: Queries, image_mask: Mask, l2_strength: float, warm_start: QueryUpdate | None = None
    ) -> QueryUpdate:
        """Fit an update on `image_mask`, with boxes refined by `initial`. `warm_start` only saves time."""
        sample, logits = self.sample, self.sample.compute_logits(initial)
        pairs = sample.assignments.select_pairs(sample.get_assignment_mask(image_mask, sample.assignments))
        crowds, pairs = pairs.select_pairs(pairs.crowd), pairs.select_pairs(~pairs.crowd)
        targets = _compute_targets(pairs, sample.compute_refined_ious(pairs, initial), logits)
        classes = targets.any(0).nonzero()[:, 0]
        is_ignored = ~sample.exhaustive[sample.image_indices]
        is_ignored[crowds.rows, crowds.classes] = True
        logits.masked_fill_(is_ignored & (targets == 0), _IGNORED_LOGIT)
        rows = sample.get_row_mask(image_mask).nonzero()[:, 0]
        objective = _CrossEntropy(
            self.features[rows],
            logits[rows, classes[:, None]].mul_(_LOGIT_SCALE),
            sample.weights[rows],
            (targets.T @ self.features)[classes],
            float((logits * targets).sum()) * _LOGIT_SCALE,
        )
        coordinates = (
            warm_start.coordinates
            if warm_start and torch.equal(warm_start.classes, classes)
            else torch.zeros_like(objective.target_features)
        )
        if len(classes):
            target_mass = float(targets.sum()) / len(classes)
            coordinates = self._solve_coordinates(
                objective, initial.vectors[classes], l2_strength, target_mass, coordinates
            )
        vectors = coordinates[:, :-1] @ self.axes.T / _LOGIT_SCALE
        return QueryUpdate(
            classes, vectors, coordinates[:, -1] / _LOGIT_SCALE - vectors @ self.mean, coordinates
        )

    def _solve_coordinates(
        self, objective: _CrossEntropy, queries: Tensor, l2_strength: float, target_mass: float, start: Tensor
    ) -> Tensor:
        """Return the (K, A + 1) minimiser of `objective` plus a Gaussian prior, searching from `start`.

        `queries` (K, D) determine the prior's covariance between classes. `target_mass`, the sum of the
        targets per class, estimates the loss's curvature for the diagonal preconditioner.
        """
        axis_variances = (self.variances + self.variances.mean() / 20) ** -_WHITENING_POWER
        axis_variances /= axis_variances @ self.variances  # an update of unit size changes logits by about 1
        directions = normalize(queries - queries.mean(0), dim=1)
        eigenvalues, eigenvectors = torch.linalg.eigh(
            torch.eye(len(queries)) + _SHARED_VARIANCE + _RELATED_VARIANCE * directions @ directions.T
        )
        precisions = pad(l2_strength / axis_variances, (0, 1), value=_BIAS_L2_STRENGTH) / eigenvalues[:, None]
        preconditioner = (precisions + pad(self.variances, (0, 1), value=1) * target_mass / 2).rsqrt()

        def compute_penalized_loss(point: Tensor) -> tuple[float, Tensor]:
            coefficients = point * preconditioner
            loss, gradient = objective.compute_loss(eigenvectors @ coefficients)
            prior_gradient = precisions * coefficients
            penalty = float((prior_gradient * coefficients).sum()) / 2
            return loss + penalty, (eigenvectors.T @ gradient + prior_gradient) * preconditioner

        minimum = minimize_loss(compute_penalized_loss, eigenvectors.T @ start / preconditioner)
        coordinates: Tensor = eigenvectors @ (minimum * preconditioner)
        return coordinates


@dataclass(frozen=True, eq=False)
class _CrossEntropy:
    """Cross-entropy with soft targets, softplus(logit) - target × logit, whose linear term is precomputed."""

    features: Tensor  # (N, A + 1)
    logits: Tensor  # (K, N) before the update
    weights: Tensor  # (N,) 1 wherever a target is positive
    target_features: Tensor  # (K, A + 1) the sum of the features, weighted by the targets
    target_logits: float  # the sum of the logits, weighted by the targets

    def compute_loss(self, coordinates: Tensor) -> tuple[float, Tensor]:
        """Return the loss at (K, A + 1) `coordinates`, and its gradient."""
        loss = -self.target_logits - float((self.target_features * coordinates).sum())
        gradient = -self.target_features
        size = max(256, _LOGITS_PER_CHUNK // len(self.logits))
        chunks = self.features.split(size), self.logits.split(size, 1), self.weights.split(size)
        for features, initial_logits, weights in zip(*chunks, strict=True):
            # The clamp avoids denormals, which are slow.
            logits = torch.addmm(initial_logits, coordinates, features.T).clamp_(min=_IGNORED_LOGIT)
            loss += float((softplus(logits) @ weights).sum())
            gradient.addmm_(logits.sigmoid_().mul_(weights), features)
        return loss, gradient


def _compute_targets(pairs: RegionAssignments, ious: Tensor, logits: Tensor) -> Tensor:
    """Return (N, C) soft targets; each ground-truth box's best region gets its IoU as its target.

    Accurate boxes thus rank first. The targets of a box's other regions decay with their IoU and initial
    score: as negatives, they would train the queries to separate near-duplicates, which NMS already does.
    """
    scores = logits[pairs.rows, pairs.classes].sigmoid()
    quality = (ious > _MIN_TARGET_IOU) * ious**_IOU_POWER * scores**_SCORE_POWER
    targets = ious * quality / pairs.reduce_per_object(quality, "amax")
    flat_indices = pairs.rows * logits.shape[1] + pairs.classes
    return logits.new_zeros(logits.numel()).scatter_reduce_(0, flat_indices, targets, "amax").view_as(logits)
