"""The regions that fitting uses: those on ground-truth boxes, high-scoring ones and a sample of the rest."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from owlbench._internal.arrays import Floats, Mask
from owlbench.boxes import convert_xywh_to_xyxy
from owlbench.images import ImageHeader
from owlbench.regions import Regions
from owlbench_eval.datasets import Dataset, to_upright
from owlbench_eval.inference import DatasetRunner
from owlbench_server.postprocessing.decode import compute_class_logits, refine_boxes
from owlbench_server.postprocessing.iou import compute_iou
from owlbench_server.postprocessing.queries import Queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.region_predictor import batch_regions

CHUNK_ROWS = 8192  # for operations where a copy of the whole sample would use too much memory

_MIN_ASSIGNMENT_IOU = 0.35  # from this IoU, a region can match a ground-truth box after refinement
_MAX_REGIONS_PER_BOX = 8
_UNASSIGNED_REGION_COUNT = 24_000  # over all images
_UNASSIGNED_PER_IMAGE_RANGE = (16, 128)


@dataclass(frozen=True, eq=False)
class RegionAssignments:
    """L pairs of a region and a ground-truth box that it overlaps."""

    rows: Tensor  # (L,) indices into the RegionSample
    objects: Tensor  # (L,) indices into the data set's GroundTruth
    classes: Tensor  # (L,)
    boxes: Tensor  # (L, 4) the ground-truth box, xyxy as fractions of the upright image
    crowd: Tensor  # (L,) the region lies within a crowd box, and is ignored for that class

    def select_pairs(self, index: Tensor) -> RegionAssignments:
        return RegionAssignments(*(column[index] for column in vars(self).values()))

    def reduce_per_object(self, values: Tensor, reduction: str) -> Tensor:
        """Return (L,) the `sum` or `amax` of (L,) `values` over the pairs of each pair's ground-truth box."""
        totals = values.new_zeros(int(self.objects.max()) + 1 if len(values) else 0)
        return totals.scatter_reduce_(0, self.objects, values, reduction)[self.objects].clamp(min=1e-30)


@dataclass(frozen=True, eq=False)
class RegionSample:
    """N regions from many images."""

    regions: RegionBatch  # a batch of one image with N regions
    image_indices: Tensor  # (N,)
    weights: Tensor  # (N,) the number of its image's regions that each represents
    assignments: RegionAssignments
    exhaustive: Tensor  # (I, C) False where a region without a box is not known to be a negative

    def get_row_mask(self, image_mask: Mask) -> Tensor:
        """Return (N,) whether each region's image is in the (I,) `image_mask`."""
        return torch.from_numpy(image_mask)[self.image_indices]

    def get_assignment_mask(self, image_mask: Mask, assignments: RegionAssignments) -> Tensor:
        """Return (L,) whether each pair's image is in the (I,) `image_mask`."""
        return self.get_row_mask(image_mask)[assignments.rows]

    def compute_logits(self, queries: Queries) -> Tensor:
        """Return (N, C) class logits, ignoring the background prompts."""
        count = len(queries.class_names) + len(queries.synonym_classes)
        biases = None if queries.biases is None else queries.biases[:count]
        class_queries = replace(queries, vectors=queries.vectors[:count], biases=biases)
        is_valid = torch.ones_like(self.regions.shift, dtype=torch.bool)
        return compute_class_logits(self.regions, class_queries, is_valid)[0]

    def compute_refined_ious(self, assignments: RegionAssignments, queries: Queries) -> Tensor:
        """Return (L,) each pair's IoU, after the box regressor of `queries` has refined the region's box."""
        boxes = refine_boxes(self.regions, queries)[0, assignments.rows].clamp(0, 1)
        return compute_iou(boxes.unbind(-1), assignments.boxes.unbind(-1))


def sample_regions(runner: DatasetRunner, queries: Queries, seed: int) -> RegionSample:
    """Return the assigned regions of every image, its best other regions for `queries`, and a random few."""
    rng = np.random.default_rng(seed)
    quota = int(np.clip(_UNASSIGNED_REGION_COUNT // len(runner), *_UNASSIGNED_PER_IMAGE_RANGE))
    sampled_columns, image_indices, weights, assignments, row_count = [], [], [], [], 0
    region_count = runner.session.info.regions * runner.lookup.tiles.view_count
    counter = itertools.count()
    for group in batch_regions(runner.iter_regions(), region_count):
        batch = RegionBatch.from_regions(group)
        boxes = batch.boxes.clamp(0, 1)
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(-1)
        # A region that a background prompt suppresses must remain in the sample; an empty box need not.
        logits = compute_class_logits(batch, queries, has_area).amax(-1).clamp(min=-100)
        logits = logits.masked_fill(~has_area, -torch.inf)
        columns = (batch.boxes, batch.embeddings.half(), batch.shift, batch.scale)
        for batch_index, (regions, image_index) in enumerate(zip(group, counter, strict=False)):
            pairs = _assign_regions(runner.dataset, image_index, regions, boxes[batch_index])
            region_weights = _draw_region_weights(logits[batch_index], pairs.rows[~pairs.crowd], quota, rng)
            kept = region_weights > 0
            pairs = pairs.select_pairs(kept[pairs.rows])
            assignments.append(replace(pairs, rows=(kept.cumsum(0) - 1 + row_count)[pairs.rows]))
            sampled_columns.append([column[batch_index, kept] for column in columns])
            weights.append(region_weights[kept])
            image_indices.append(torch.full_like(weights[-1], image_index, dtype=torch.int64))
            row_count += len(weights[-1])
    boxes, embeddings, shift, scale = (
        torch.cat(column, out=torch.empty(0))[None]  # as float32
        for column in zip(*sampled_columns, strict=True)
    )
    return RegionSample(
        RegionBatch(boxes, embeddings, shift, scale, [ImageHeader(1, 1, 1)]),
        torch.cat(image_indices),
        torch.cat(weights),
        RegionAssignments(*map(torch.cat, zip(*(vars(each).values() for each in assignments), strict=True))),
        torch.tensor(runner.dataset.get_exhaustive_mask()),
    )


def get_upright_boxes(
    dataset: Dataset, image_index: int, header: ImageHeader
) -> tuple[NDArray[np.intp], Floats]:
    """Return one image's (G,) indices into the ground truth, and its (G, 4) xyxy as upright fractions."""
    objects = np.flatnonzero(dataset.truth.images == image_index)
    corners = convert_xywh_to_xyxy(dataset.truth.boxes_xywh[objects])
    upright = to_upright(corners, dataset.sizes[image_index], header)
    return objects, upright / ((header.width, header.height) * 2)


def _assign_regions(dataset: Dataset, image_index: int, regions: Regions, boxes: Tensor) -> RegionAssignments:
    """Pair each ground-truth box of one image with those of the (R, 4) `boxes` that overlap it most."""
    objects, upright_boxes = get_upright_boxes(dataset, image_index, regions.header)
    truth, truth_boxes = dataset.truth, torch.from_numpy(upright_boxes).float()
    crowd = torch.from_numpy(truth.crowd[objects])
    ious = compute_iou(boxes[:, None].unbind(-1), truth_boxes.unbind(-1), crowd)  # (R, G)
    cutoffs = ious.topk(min(_MAX_REGIONS_PER_BOX, len(boxes)), dim=0).values[-1]
    rows, columns = (ious >= torch.where(crowd, 0.5, cutoffs.clamp(min=_MIN_ASSIGNMENT_IOU))).nonzero().T
    classes = torch.from_numpy(truth.classes[objects]).long()
    return RegionAssignments(
        rows, torch.from_numpy(objects)[columns], classes[columns], truth_boxes[columns], crowd[columns]
    )


def _draw_region_weights(
    logits: Tensor, assigned_rows: Tensor, quota: int, rng: np.random.Generator
) -> Tensor:
    """Return (R,) sampling weights, 0 for an omitted region.

    Besides `assigned_rows`, half of `quota` goes to the highest `logits`, and half to a random sample.
    """
    weights = torch.zeros_like(logits).index_fill_(0, assigned_rows, 1)
    order = logits.argsort(descending=True, stable=True)
    unassigned = order[(weights[order] == 0) & logits[order].isfinite()]
    weights[unassigned[: quota // 2]] = 1
    if len(remaining := unassigned[quota // 2 :]):
        sampled = torch.from_numpy(rng.permutation(len(remaining))[: quota // 2])
        weights[remaining[sampled]] = len(remaining) / len(sampled)
    return weights
