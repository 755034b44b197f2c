"""Exact non-maximum suppression for many groups at once, with no loop per box.

Both variants take (N, 4) xyxy boxes from 0 to 1, (N,) logits and (N,) group ids. Only boxes in the same group
suppress each other. Of two equal logits, the one with the lower index ranks higher.
"""

import torch
from torch import Tensor

from owlbench_server.postprocessing.iou import compute_iou

_QUANTISATION_LEVELS = 2**20  # left edges are sorted as integers
_MAX_CHUNK_PAIRS = 2**22  # examined at a time, to bound memory


def apply_greedy_nms(boxes: Tensor, logits: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Return `logits`, with -inf where the IoU with a higher-scoring kept box exceeds `iou_threshold`."""
    first, second, _ = find_overlapping_pairs(boxes, groups, iou_threshold)
    higher, lower = _order_by_score(first, second, logits)
    # A box is kept if no kept box suppresses it. Each iteration resolves one more level of dependencies.
    suppressor_counts = torch.zeros_like(logits, dtype=torch.int32)
    while True:
        is_active = (suppressor_counts.index_select(0, higher) == 0).int()
        previous_counts, suppressor_counts = (
            suppressor_counts,
            torch.zeros_like(suppressor_counts).index_add_(0, lower, is_active),
        )
        if torch.equal(previous_counts, suppressor_counts):
            return logits.masked_fill(suppressor_counts > 0, -torch.inf)


def apply_soft_nms(boxes: Tensor, logits: Tensor, groups: Tensor, sigma: float) -> Tensor:
    """Return `logits` after Gaussian Soft-NMS: each selected box decays the others by exp(-IoU² / sigma)."""
    first, second, overlap = find_overlapping_pairs(boxes, groups, 0.0)
    penalty = overlap.square() / sigma
    log_scores = torch.nn.functional.logsigmoid(logits)
    decayed = log_scores.clone()
    # Scores only decrease, so a box that outscores all its remaining neighbours is final: select all such.
    while len(first):
        higher, lower = _order_by_score(first, second, decayed)
        is_dominated = torch.zeros_like(logits, dtype=torch.bool).index_fill_(0, lower, True)
        is_pending = is_dominated.index_select(0, higher)
        decayed.index_add_(0, lower, penalty.masked_fill(is_pending, 0), alpha=-1)
        first, second, penalty = _filter_rows(is_pending, first, second, penalty)
    return torch.where(decayed < log_scores, decayed - torch.log(-torch.expm1(decayed)), logits)


def find_overlapping_pairs(
    boxes: Tensor, groups: Tensor, iou_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lower index, higher index and IoU of each pair in one group above `iou_threshold`.

    Sweeps over the sorted left edges: a box that starts more than (1 - `iou_threshold`) × width to the right
    of another cannot reach that IoU with it.
    """
    keys, order = (groups * (4 * _QUANTISATION_LEVELS) + (boxes[:, 0] * _QUANTISATION_LEVELS).long()).sort()
    left, _, right, _ = edges = boxes.index_select(0, order).T.contiguous().unbind()
    # The 4 is a margin for rounding.
    sweep_widths = ((right - left) * ((1 - iou_threshold) * _QUANTISATION_LEVELS)).long() + 4
    indices = torch.arange(len(keys), device=keys.device)
    counts = torch.searchsorted(keys, keys + sweep_widths) - indices - 1

    chunks = []
    chunk_count = int(counts.sum()) // _MAX_CHUNK_PAIRS + 1
    for starts, lengths in zip(
        indices.tensor_split(chunk_count), counts.tensor_split(chunk_count), strict=True
    ):
        start_indices = torch.repeat_interleave(lengths)
        first = starts.index_select(0, start_indices)
        second = (starts + 1 - lengths.cumsum(0) + lengths).index_select(0, start_indices)
        second += torch.arange(len(second), device=second.device)
        overlap = compute_iou(
            [edge.index_select(0, first) for edge in edges], [edge.index_select(0, second) for edge in edges]
        )
        chunks.append(_filter_rows(overlap > iou_threshold, first, second, overlap))
    first, second, overlap = (torch.cat(column) for column in zip(*chunks, strict=True))
    first, second = order.index_select(0, first), order.index_select(0, second)
    return torch.minimum(first, second), torch.maximum(first, second), overlap


def _order_by_score(first: Tensor, second: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the higher-scoring and the lower-scoring index of each pair. Ties go to `first`."""
    is_first_higher = values.index_select(0, first) >= values.index_select(0, second)
    return torch.where(is_first_higher, first, second), torch.where(is_first_higher, second, first)


def _filter_rows(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    rows = mask.nonzero()[:, 0]
    return [column.index_select(0, rows) for column in columns]
