"""Random training crops: jittered labels and proposals, recoloured, in mosaics and transformed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from owlbench_eval.tuning.second_stage.images import SourceLoader, TrainingImage
from owlbench_server.postprocessing.iou import compute_iou
from owlbench_server.second_stage.crops import CONTEXT_SCALE, CROP_SIDE, ImagePyramid, compute_cell_centres
from owlbench_server.second_stage.geometry import (
    TRANSFORM_COUNT,
    TRANSPOSE,
    UNIT_EDGES,
    compute_shape_features,
    convert_boxes_to_edges,
    convert_edges_to_boxes,
    transform_crops,
    transform_edges,
)

_MAX_IMAGES_PER_DRAW = 32  # bounds the decoding for a large data set
_PROPOSAL_SHARE = 0.4  # of the crops; the others are labels
_PROPOSAL_JITTER, _LABEL_JITTER_RANGE, _MAX_JITTER = 0.04, (0.02, 0.2), 0.4  # of an edge, over the box's side
_TRANSFORM_WEIGHTS = (3.0, 3.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0)  # inference uses the first two
_MIN_ERROR_WEIGHT = 0.15
_SEAM_PROBABILITY, _MAX_SEAM_DISTANCE = 0.25, 0.25  # for each side of a box; over its side
_SHAPE_NOISE = (0.25, 0.05)


class TrainingCrops(NamedTuple):
    pixels: Tensor  # (N, 3, S, S)
    shapes: Tensor  # (N, 2)
    transforms: Tensor  # (N,)
    target_edges: Tensor  # (N, 4) of the label that overlaps the crop's box most
    target_outputs: Tensor  # (N,) that label's class output
    ious: Tensor  # (N,) with that label; 0 if the image has none
    box_indices: Tensor  # (N,) into CropSampler.errors


class CropSampler:
    """Labels of rare classes are drawn more often, as are proposals with a high score or a high error."""

    def __init__(
        self, images: Sequence[TrainingImage], load_source: SourceLoader, device: torch.device
    ) -> None:
        self._images = [image for image in images if len(image.boxes) or len(image.proposals)]
        self._load_source, self._device = load_source, device
        class_counts = torch.cat([image.outputs for image in self._images]).bincount()
        # The boxes to crop are each image's labels, then its proposals.
        self._box_counts = [len(image.boxes) + len(image.proposals) for image in self._images]
        self._label_weights = torch.cat(
            [pad(class_counts[image.outputs] ** -0.5, (0, len(image.proposals))) for image in self._images]
        )
        self._proposal_weights = torch.cat(
            [pad(image.proposal_scores.sqrt() + 0.03, (len(image.boxes), 0)) for image in self._images]
        )
        self.errors = torch.ones(sum(self._box_counts))  # of each box's predicted quality, when last drawn

    def draw_crops(self, count: int, generator: torch.Generator) -> TrainingCrops:
        """Return `count` crops in random order, on the device."""
        proposal_weights = self._proposal_weights * (self.errors + _MIN_ERROR_WEIGHT)
        weights = normalize(proposal_weights, p=1, dim=0) * _PROPOSAL_SHARE
        weights += normalize(self._label_weights, p=1, dim=0) * (1 - _PROPOSAL_SHARE)
        box_weights = weights.split(self._box_counts)
        image_weights = torch.stack([each.sum() for each in box_weights])
        if len(self._images) > _MAX_IMAGES_PER_DRAW:
            indices = image_weights.multinomial(_MAX_IMAGES_PER_DRAW, True, generator=generator)
            indices = indices[torch.arange(count) % _MAX_IMAGES_PER_DRAW]
        else:
            indices = image_weights.multinomial(count, True, generator=generator)
        groups = [
            self._crop_image(index, box_weights[index], crop_count, generator)
            for index, crop_count in enumerate(indices.bincount().tolist())
            if crop_count
        ]
        order = torch.randperm(count, generator=generator).to(self._device)
        columns = (torch.cat(column).to(self._device)[order] for column in zip(*groups, strict=True))
        crops = _make_mosaics(TrainingCrops(*columns), generator)
        for transform in range(1, TRANSFORM_COUNT):
            mask = crops.transforms == transform
            crops.pixels[mask] = transform_crops(crops.pixels[mask], transform)
            crops.target_edges[mask] = transform_edges(crops.target_edges[mask], transform)
        crops.shapes[crops.transforms & TRANSPOSE > 0, 1] *= -1
        return crops

    def _crop_image(
        self, index: int, box_weights: Tensor, count: int, generator: torch.Generator
    ) -> TrainingCrops:
        def draw_normal(*shape: int) -> Tensor:
            return torch.randn(count, *shape, generator=generator)

        image = self._images[index]
        rows = box_weights.multinomial(count, True, generator=generator)
        label_jitters = torch.empty(count).uniform_(*_LABEL_JITTER_RANGE, generator=generator)
        jitters = label_jitters.where(rows < len(image.boxes), _PROPOSAL_JITTER)[:, None] * draw_normal(4)
        boxes = convert_edges_to_boxes(
            torch.tensor(UNIT_EDGES) + jitters.clamp(-_MAX_JITTER, _MAX_JITTER),
            torch.cat([image.boxes, image.proposals])[rows],
        )
        ious, labels, outputs = torch.zeros(count), boxes, torch.zeros(count, dtype=torch.int64)
        if len(image.boxes):
            ious, label_rows = compute_iou(boxes[:, None].unbind(-1), image.boxes.unbind(-1)).max(1)
            labels, outputs = image.boxes[label_rows], image.outputs[label_rows]
        pixels = ImagePyramid(self._load_source(image.path), self._device).crop_boxes(boxes.to(self._device))
        saturation, contrast, brightness, tint = (
            draw_normal(6, 1, 1).to(self._device).tensor_split([1, 2, 3], 1)
        )
        pixels = pixels.mean(1, keepdim=True).lerp(pixels, 1 + 0.25 * saturation)
        pixels = pixels * (0.2 * contrast).exp() + (0.25 * brightness + 0.06 * tint)
        shapes = compute_shape_features(boxes) + draw_normal(2) * torch.tensor(_SHAPE_NOISE)
        transforms = torch.tensor(_TRANSFORM_WEIGHTS).multinomial(count, True, generator=generator)
        return TrainingCrops(
            pixels,
            shapes,
            transforms,
            convert_boxes_to_edges(labels, boxes),
            outputs,
            ious,
            rows + sum(self._box_counts[:index]),
        )


def _make_mosaics(crops: TrainingCrops, generator: torch.Generator) -> TrainingCrops:
    """Return `crops` with another crop's pixels beyond random seams, which lie outside the box and label."""
    device = crops.pixels.device
    distances, draws = torch.rand(2, len(crops.pixels), 4, generator=generator).to(device)
    seams = crops.target_edges.abs().clamp(min=0.5) + _MAX_SEAM_DISTANCE * distances
    left, top, right, bottom = seams.where(draws < _SEAM_PROBABILITY, torch.inf).split(1, 1)
    positions = compute_cell_centres(CROP_SIDE, device) * CONTEXT_SCALE
    columns, rows = (positions < -left) | (positions > right), (positions < -top) | (positions > bottom)
    is_replaced = columns[:, None, None, :] | rows[:, None, :, None]
    return crops._replace(pixels=crops.pixels.roll(1, 0).where(is_replaced, crops.pixels))
