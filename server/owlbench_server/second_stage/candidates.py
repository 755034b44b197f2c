"""Selection of the first stage's best distinct boxes, which the second stage crops."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from owlbench_server.postprocessing.iou import compute_iou
from owlbench_server.postprocessing.nms import apply_greedy_nms

_DUPLICATE_IOU = 0.7
_REGIONS_PER_CANDIDATE = 16  # bounds the work on many tiles


@dataclass(frozen=True, eq=False)
class Candidates:
    """K boxes of one image, best first. Each represents the regions that duplicate it."""

    boxes: Tensor  # (K, 4) xyxy as fractions
    logits: Tensor  # (K, C) the first stage's highest among those regions
    is_represented: Tensor  # (R,)


def select_candidates(boxes: Tensor, logits: Tensor, count: int) -> Candidates:
    """Return up to `count` candidates among (R, 4) `boxes` with (R, C) `logits`, whatever their class."""
    best_logits = pad(logits, (0, 1), value=-torch.inf).amax(1)  # C may be 0
    pool = best_logits.argsort(descending=True, stable=True)[: count * _REGIONS_PER_CANDIDATE]
    pool = pool[best_logits[pool].isfinite()]
    rows = pool[select_distinct_boxes(boxes[pool], best_logits[pool], _DUPLICATE_IOU)[:count]]
    is_represented = torch.zeros_like(best_logits, dtype=torch.bool)
    candidate_logits = logits[rows]
    ious = compute_iou(boxes[rows, None].unbind(-1), boxes[pool].unbind(-1))
    owners, duplicates = (ious > _DUPLICATE_IOU).nonzero().T
    is_represented[pool[duplicates]] = True
    duplicate_logits = logits[pool[duplicates]]
    candidate_logits.scatter_reduce_(0, owners[:, None].expand_as(duplicate_logits), duplicate_logits, "amax")
    return Candidates(boxes[rows], candidate_logits, is_represented)


def select_distinct_boxes(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices of the (N, 4) `boxes` that class-agnostic NMS keeps, by descending score."""
    kept_scores = apply_greedy_nms(boxes, scores, torch.zeros_like(scores, dtype=torch.int64), iou_threshold)
    order = kept_scores.argsort(descending=True, stable=True)
    return order[kept_scores[order].isfinite()]
