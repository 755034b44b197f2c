"""R-CNN's box regression: one ridge fit for all classes, from a region's embedding to (tx, ty, tw, th)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from owlbench._internal.arrays import Mask
from owlbench_eval.tuning.learning.region_sample import CHUNK_ROWS, RegionAssignments, RegionSample
from owlbench_server.postprocessing.box_offsets import compute_box_offsets
from owlbench_server.postprocessing.iou import compute_iou
from owlbench_server.postprocessing.queries import Queries

_RIDGES = (100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)
_MIN_IOU = 0.55  # boxes with a lower IoU need large offsets, which degrade the fit for the reported boxes
_SCORE_POWER = 0.7  # for the same reason, a ground-truth box's weight goes mostly to high-scoring regions


@dataclass(frozen=True, eq=False)
class BoxRegression:
    """The L weighted pairs of a region and a ground-truth box to regress on, over all training images."""

    sample: RegionSample
    initial: Queries
    assignments: RegionAssignments
    weights: Tensor  # (L,) with mean 1

    @classmethod
    def from_sample(cls, sample: RegionSample, initial: Queries) -> Self:
        pairs = sample.assignments
        ious = compute_iou(sample.regions.boxes[0, pairs.rows].clamp(0, 1).unbind(-1), pairs.boxes.unbind(-1))
        pairs = pairs.select_pairs((ious > _MIN_IOU) & ~pairs.crowd)
        scores = sample.compute_logits(initial)[pairs.rows, pairs.classes].sigmoid() ** _SCORE_POWER
        weights = scores / pairs.reduce_per_object(scores, "sum")
        return cls(sample, initial, pairs, weights / weights.mean().clamp(min=1e-30))

    def fit_regressors(self, image_mask: Mask, ridges: Sequence[float]) -> list[Tensor]:
        """Return a (D + 1, 4) regressor per ridge, regularised towards that of `initial`, or else zero."""
        regions, initial_regressor = self.sample.regions, self.initial.box_regressor
        size = regions.embeddings.shape[-1] + 1
        prior = (torch.zeros(size, 4) if initial_regressor is None else initial_regressor).double()
        gram, moments = prior.new_zeros(size, size), torch.zeros_like(prior)
        indices = self.sample.get_assignment_mask(image_mask, self.assignments).nonzero()[:, 0]
        for chunk in indices.split(CHUNK_ROWS):
            pairs = self.assignments.select_pairs(chunk)
            features = pad(regions.embeddings[0, pairs.rows], (0, 1), value=1).double()
            targets = compute_box_offsets(regions.boxes[0, pairs.rows], pairs.boxes).double()
            weighted_features = features.T * self.weights[chunk]
            gram.addmm_(weighted_features, features)
            moments.addmm_(weighted_features, targets - features @ prior)
        identity = torch.eye(size, dtype=torch.float64)
        factors = (torch.linalg.cholesky(gram + ridge * identity) for ridge in ridges)
        return [(prior + torch.cholesky_solve(moments, factor)).float() for factor in factors]

    def choose_ridge(self, training_masks: Sequence[Mask], scored_mask: Mask) -> float | None:
        """Return the ridge with the highest out-of-fold weighted IoU, or None if none exceeds `initial`.

        Only the images in `scored_mask` are validated on.
        """
        gains = torch.zeros(len(_RIDGES))
        initial_ious = self.sample.compute_refined_ious(self.assignments, self.initial)
        for mask in training_masks:
            weights = self.weights * self.sample.get_assignment_mask(~mask & scored_mask, self.assignments)
            for index, regressor in enumerate(self.fit_regressors(mask, _RIDGES)):
                queries = replace(self.initial, box_regressor=regressor)
                gains[index] += (
                    self.sample.compute_refined_ious(self.assignments, queries) - initial_ious
                ) @ weights
        return _RIDGES[int(gains.argmax())] if gains.max() > 0 else None
