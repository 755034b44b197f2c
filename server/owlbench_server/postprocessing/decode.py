"""Decoding of regions into detections. Serving, evaluation and tuning share it, so their results agree."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from owlbench.boxes import convert_cxcywh_to_xyxy, convert_xyxy_to_cxcywh
from owlbench.detection_batch import DetectionBatch
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_SCORES
from owlbench.options import DecodeOptions
from owlbench_server.postprocessing.nms import apply_greedy_nms, apply_soft_nms
from owlbench_server.postprocessing.queries import Queries
from owlbench_server.postprocessing.region_batch import RegionBatch

_MAX_CHUNK_SCORES = {"cpu": 2**22, "cuda": 2**27}
_MAX_LOG_SCALE = math.log(8)  # of a refined box's side, relative to the original


@torch.inference_mode()
def decode_regions(regions: RegionBatch, queries: Queries, options: DecodeOptions) -> DetectionBatch:
    """Refine and clip the boxes, score them, apply synonyms and the background, then `select_detections`."""
    score_count = validate_score_count(regions.shift.shape[1], len(queries.vectors))
    chunk_size = max(1, _MAX_CHUNK_SCORES[regions.shift.device.type] // score_count)
    sizes = [(header.width, header.height) for header in regions.headers]
    starts = range(0, len(regions), chunk_size)
    chunks = (score_regions(regions[start : start + chunk_size], queries) for start in starts)
    return select_detections(chunks, sizes, queries.class_names, options)


def score_regions(regions: RegionBatch, queries: Queries) -> tuple[Tensor, Tensor]:
    """Return the refined and clipped (B, R, 4) boxes, and their (B, R, C) logits: -inf for an empty box."""
    boxes = refine_boxes(regions, queries).clamp(0, 1)
    return boxes, compute_class_logits(regions, queries, (boxes[..., 2:] > boxes[..., :2]).all(-1))


def select_detections(
    chunks: Iterable[tuple[Tensor, Tensor]],
    sizes: Sequence[tuple[int, int]],
    class_names: Sequence[str],
    options: DecodeOptions,
) -> DetectionBatch:
    """Apply NMS, the thresholds and top-k on the device. Equal scores are ordered by region, then by class.

    Each chunk holds consecutive images' (b, R, 4) xyxy boxes, as fractions from 0 to 1, and their
    (b, R, C) logits. `sizes` has each image's width and height in pixels.
    """
    selections, start = [], 0
    for boxes, logits in chunks:
        thresholds, labels = _make_thresholds(logits, class_names, options), None
        if options.one_label or (options.nms_mode == "across" and options.nms is not None):
            logits, labels = logits.max(-1, keepdim=True)
        chunk_images, *columns = _select_top_k(_Candidates(boxes, logits, labels), thresholds, options)
        selections.append((chunk_images + start, *columns))
        start += len(boxes)
    images, region_indices, classes, scores, fractions, truncated = (
        torch.cat(column).cpu().numpy() for column in zip(*selections, strict=True)
    )
    size_array = np.array(sizes)
    pixel_boxes = fractions * np.tile(size_array, 2).astype(np.float32).take(images, axis=0)
    counts = np.bincount(images, minlength=len(sizes))
    return DetectionBatch(
        counts, size_array, truncated, classes.astype(np.int32), scores, pixel_boxes, region_indices
    )


def validate_score_count(region_count: int, query_count: int) -> int:
    """Return the number of scores per image, or raise InvalidInputError if it exceeds MAX_SCORES."""
    if region_count * query_count > MAX_SCORES:
        raise InvalidInputError(
            f"{region_count:,} regions × {query_count:,} prompts are over the limit of {MAX_SCORES:,} scores "
            "an image; use fewer tiles or prompts"
        )
    return region_count * query_count


def refine_boxes(regions: RegionBatch, queries: Queries) -> Tensor:
    """Return the (B, R, 4) xyxy boxes after R-CNN box regression, if `queries` has a regressor."""
    if queries.box_regressor is None:
        return regions.boxes
    offsets = regions.embeddings @ queries.box_regressor[:-1] + queries.box_regressor[-1]
    centre, size = convert_xyxy_to_cxcywh(regions.boxes).split(2, -1)
    scale = offsets[..., 2:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
    return convert_cxcywh_to_xyxy(torch.cat([centre + offsets[..., :2] * size, size * scale], -1))


def compute_class_logits(regions: RegionBatch, queries: Queries, is_visible: Tensor) -> Tensor:
    """Return (B, R, C) logits; -inf where not `is_visible`, or where the background outscores the class."""
    logits = _compute_similarities(regions.embeddings, queries.vectors)
    logits.add_(regions.shift.masked_fill(~is_visible, -torch.inf)[..., None])
    logits.mul_(regions.scale.clamp(min=1e-20)[..., None])
    if queries.biases is not None:
        logits += queries.biases
    class_count, synonym_count = len(queries.class_names), len(queries.synonym_classes)
    class_logits, synonyms, background = logits.tensor_split([class_count, class_count + synonym_count], -1)
    class_logits = class_logits.contiguous()
    if synonym_count:
        class_logits.scatter_reduce_(-1, queries.synonym_classes.expand_as(synonyms), synonyms, "amax")
    if background.shape[-1]:
        class_logits.masked_fill_(class_logits < background.amax(-1, keepdim=True), -torch.inf)
    return class_logits


def _compute_similarities(embeddings: Tensor, vectors: Tensor) -> Tensor:
    """Return the (B, R, Q) dot products of (B, R, D) `embeddings` and (Q, D) `vectors`."""
    if embeddings.device.type != "cpu":  # on a GPU, torch would run a convolution in TensorFloat-32
        return embeddings @ vectors.T
    # The same product as a 1 × 1 convolution, which goes to oneDNN: about twice as fast as the BLAS.
    # On one thread, torch takes that path only for a batch of 16 or more.
    row_count = embeddings.shape[0] * embeddings.shape[1]
    image = embeddings.reshape(math.gcd(row_count, 16), 1, -1, embeddings.shape[2]).permute(0, 3, 1, 2)
    product = torch.nn.functional.conv2d(image, vectors[:, :, None, None])
    return product.permute(0, 2, 3, 1).reshape(*embeddings.shape[:2], -1)


def _make_thresholds(logits: Tensor, class_names: Sequence[str], options: DecodeOptions) -> Tensor:
    """Return the (C,) score thresholds, on the device of `logits`."""
    if not options.class_thresholds:
        return logits.new_full((len(class_names),), options.threshold)
    return logits.new_tensor([options.get_threshold(name) for name in class_names])


@dataclass(frozen=True)
class _Candidates:
    """The (region, class) pairs that are eligible to become detections."""

    boxes: Tensor  # (B, R, 4)
    logits: Tensor  # (B, R, C), or (B, R, 1) for each region's best class
    labels: Tensor | None  # (B, R, 1) that class

    def select_images(self, images: Tensor) -> "_Candidates":
        return _Candidates(
            self.boxes[images], self.logits[images], None if self.labels is None else self.labels[images]
        )


def _select_top_k(
    candidates: _Candidates, thresholds: Tensor, options: DecodeOptions, candidate_count: int = 0
) -> list[Tensor]:
    """Return the images, regions, classes, scores and boxes of each image's `top_k`, then (B,) `truncated`.

    Suppression depends only on higher-scoring candidates, so NMS above a logit cutoff is exact. Images with
    too few detections above the cutoff are retried with twice the `candidate_count`.
    """
    image_count, region_count, column_count = candidates.logits.shape
    candidate_count = candidate_count or (
        1 + (options.top_k if options.nms is None else options.top_k * 3 // 2)
    )
    logits = candidates.logits.flatten(1)
    min_logit = (thresholds.min().clamp(max=0.999).logit() - 0.01).clamp(min=torch.finfo(torch.float32).min)
    cutoffs = _compute_cutoffs(logits, candidate_count).clamp(min=min_logit)

    images, flat_indices = (logits >= cutoffs[:, None]).nonzero().T.contiguous()
    region_indices = flat_indices.div(column_count, rounding_mode="trunc")
    rows = images * region_count + region_indices
    values = logits.reshape(-1).index_select(0, images * (region_count * column_count) + flat_indices)
    classes = (
        flat_indices - region_indices * column_count
        if candidates.labels is None
        else candidates.labels.reshape(-1).index_select(0, rows)
    )
    boxes = candidates.boxes.reshape(-1, 4).index_select(0, rows)
    if options.nms is not None:
        groups = images if options.nms_mode == "across" else images * len(thresholds) + classes
        if options.nms_mode == "soft":
            values = apply_soft_nms(boxes, values, groups, options.soft_sigma)
        else:
            values = apply_greedy_nms(boxes, values, groups, options.nms)

    scores = values.sigmoid()
    is_kept = (values >= cutoffs.index_select(0, images)) & (scores >= thresholds.index_select(0, classes))
    kept_counts = torch.zeros_like(cutoffs, dtype=torch.int64).index_add_(0, images, is_kept.long())
    truncated = kept_counts > options.top_k
    needs_retry = ~truncated & (cutoffs > min_logit)
    top_indices = _argsort_top_k(
        images, values, is_kept, kept_counts, torch.where(needs_retry, 0, options.top_k)
    )
    selected = [
        column.index_select(0, top_indices) for column in (images, region_indices, classes, scores, boxes)
    ]
    if not len(retry_images := needs_retry.nonzero()[:, 0]):
        return [*selected, truncated]
    *retried, truncated[retry_images] = _select_top_k(
        candidates if len(retry_images) == image_count else candidates.select_images(retry_images),
        thresholds,
        options,
        candidate_count * 2,
    )
    retried[0] = retry_images[retried[0]]
    order = torch.cat([selected[0], retried[0]]).argsort(stable=True)
    return [
        *(torch.cat(parts).index_select(0, order) for parts in zip(selected, retried, strict=True)),
        truncated,
    ]


def _compute_cutoffs(logits: Tensor, candidate_count: int) -> Tensor:
    """Return each row's cutoff, which at least `candidate_count` logits reach, from its block maxima."""
    row_count, length = logits.shape
    if candidate_count >= length:
        return logits.new_full((row_count,), -torch.inf)
    # A block is a strided slice. An odd stride spreads one class, or one region, over many blocks.
    block_count = 4 * candidate_count + 1
    block_size = length // block_count
    maxima = (
        logits[:, : block_size * block_count].unflatten(1, (block_size, block_count)).amax(1)
        if block_size > 1
        else logits
    )
    return maxima.kthvalue(maxima.shape[1] - candidate_count + 1).values


def _argsort_top_k(images: Tensor, values: Tensor, kept: Tensor, counts: Tensor, limits: Tensor) -> Tensor:
    """Return the indices of each image's top `kept` values, at most `limits`, by image then descending."""
    kept = kept.nonzero()[:, 0]
    images = images.index_select(0, kept)
    # As integers, a float's bits keep its order once a negative one's are flipped. + 0.0 turns -0.0 to 0.0.
    bits = (values.index_select(0, kept) + 0.0).view(torch.int32)
    order = (images * 2**32 - (bits ^ ((bits >> 31) & 0x7FFFFFFF))).argsort(stable=True)
    ends = (counts.cumsum(0) - counts + limits).index_select(0, images)
    return kept.index_select(0, order[torch.arange(len(order), device=order.device) < ends])
