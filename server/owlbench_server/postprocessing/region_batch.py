"""The regions of several images, as tensors on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from owlbench.boxes import convert_cxcywh_to_xyxy
from owlbench.images import ImageHeader
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions
from owlbench_server.backends.base import TowerOutput
from owlbench_server.preprocessing.tiles import discount_tile_scores, drop_truncated_boxes
from owlbench_server.preprocessing.views import Views


@dataclass(frozen=True, eq=False)
class RegionBatch:
    """The `Regions` of B images, in float32. A region whose box is empty is never reported."""

    boxes: Tensor  # (B, R, 4) xyxy as fractions
    embeddings: Tensor  # (B, R, D) rounded to float16, so that cached and uncached regions score equally
    shift: Tensor  # (B, R)
    scale: Tensor  # (B, R)
    headers: Sequence[ImageHeader]

    def __len__(self) -> int:
        return len(self.headers)

    def __getitem__(self, images: slice) -> Self:
        tensors = (self.boxes, self.embeddings, self.shift, self.scale)
        boxes, embeddings, shift, scale = (tensor[images] for tensor in tensors)
        return type(self)(boxes, embeddings, shift, scale, self.headers[images])

    @classmethod
    def from_tower(cls, output: TowerOutput, images: Sequence[Views], grid: TileGrid) -> Self:
        """Map each view's boxes to its image's coordinates, and concatenate the views of each image."""
        image_count, region_count = len(images), output.shift.shape[1]
        extents = output.shift.new_tensor([image.extents for image in images])[:, :, None]  # (B, V, 1, 4)
        origin, size = extents[..., :2], extents[..., 2:] - extents[..., :2]
        view_boxes = output.boxes_cxcywh.reshape(image_count, -1, region_count, 4)
        centre, box_size = origin + view_boxes[..., :2] * size, view_boxes[..., 2:] * size
        boxes = convert_cxcywh_to_xyxy(torch.cat([centre, box_size], -1))
        shift, scale = (
            values.reshape(image_count, -1, region_count) for values in (output.shift, output.scale)
        )
        if grid != WHOLE_FRAME:
            boxes, shift = drop_truncated_boxes(boxes, grid), discount_tile_scores(shift, scale)
        return cls(
            boxes.reshape(image_count, -1, 4),
            output.embeddings.half().float().reshape(image_count, -1, output.embeddings.shape[-1]),
            shift.flatten(1),
            scale.flatten(1),
            [image.header for image in images],
        )

    @classmethod
    def from_regions(cls, images: Sequence[Regions], device: torch.device | str = "cpu") -> Self:
        """Stack images that have the same number of regions."""

        def stack_field(field: str) -> Tensor:
            return torch.from_numpy(np.stack([getattr(image, field) for image in images])).to(device).float()

        headers = [image.header for image in images]
        return cls(
            stack_field("boxes"),
            stack_field("embeddings"),
            stack_field("shift"),
            stack_field("scale"),
            headers,
        )

    def to_regions(self) -> list[Regions]:
        tensors = (self.boxes, self.embeddings.half(), self.shift, self.scale)
        arrays = zip(*(tensor.cpu().numpy() for tensor in tensors), self.headers, strict=True)
        return [
            Regions(boxes, embeddings, shift, scale, header.width, header.height, header.orientation)
            for boxes, embeddings, shift, scale, header in arrays
        ]
