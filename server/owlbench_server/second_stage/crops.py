"""Square crops around boxes, sampled from an image pyramid.

Stored networks were trained on these crops, so a change here needs a new vocabulary format.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from owlbench.boxes import convert_xyxy_to_cxcywh
from owlbench.images import OpenImage
from owlbench.options import WHOLE_FRAME, TileGrid

CROP_SIDE = 64
CONTEXT_SCALE = 1.5  # a crop's extent over its box's

_MAX_SOURCE_SIDE = 2048  # doubled for tiles, which find smaller objects
_PIXEL_MEAN, _PIXEL_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's


def compute_cell_centres(count: int, device: torch.device | None = None) -> Tensor:
    """Return the (count,) centres of equal cells that span -0.5 to 0.5."""
    return (torch.arange(count, device=device) + 0.5) / count - 0.5


def get_max_source_side(tiles: TileGrid) -> int:
    return _MAX_SOURCE_SIDE * (1 if tiles == WHOLE_FRAME else 2)


def decode_crop_source(image: OpenImage, tiles: TileGrid) -> Tensor:
    """Return the upright (1, 3, H, W) uint8 pixels, halved until they fit `get_max_source_side`."""
    max_side, size = get_max_source_side(tiles), (image.header.width, image.header.height)
    while max(size) > max_side:
        size = (max(1, size[0] // 2), max(1, size[1] // 2))
    pixels = torch.from_numpy(np.array(image.decode_pixels(size)))[None].permute(0, 3, 1, 2)
    return pixels if max(pixels.shape[2:]) <= max_side else _resize_pixels(pixels, size[::-1])


class ImagePyramid:
    """An image at successive halvings, each moved to `device` and converted to floats on first use."""

    def __init__(self, source: Tensor, device: torch.device) -> None:
        self._levels = [source]
        self._float_levels: dict[int, Tensor] = {}
        self._mean, self._std = (
            torch.tensor(values, device=device)[:, None, None] for values in (_PIXEL_MEAN, _PIXEL_STD)
        )

    def crop_boxes(self, boxes: Tensor) -> Tensor:
        """Return normalised (N, 3, CROP_SIDE, CROP_SIDE) crops for (N, 4) xyxy `boxes`, as fractions.

        Each is sampled from the level nearest to its scale, which limits aliasing. Beyond the image it is 0.
        """
        centres, sizes = convert_xyxy_to_cxcywh(boxes).split(2, 1)
        sizes = sizes * CONTEXT_SCALE
        pixel_sides = (sizes.prod(1) * self._levels[0][0, 0].numel()).sqrt()
        levels = ((pixel_sides / CROP_SIDE).log2() + 0.25).clamp(min=0).long()
        steps = compute_cell_centres(CROP_SIDE, boxes.device)
        x, y = ((centres[..., None] + sizes[..., None] * steps) * 2 - 1).unbind(1)
        grids = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
        crops = boxes.new_empty(len(boxes), CROP_SIDE, CROP_SIDE, 3).permute(0, 3, 1, 2)
        for level in levels.unique().tolist():
            rows = (levels == level).nonzero()[:, 0]
            pixels = self._get_level(level).expand(len(rows), -1, -1, -1)
            crops[rows] = grid_sample(pixels, grids[rows], padding_mode="border", align_corners=False)
        is_inside = (x.abs() < 1)[:, None, None, :] & (y.abs() < 1)[:, None, :, None]
        return crops.sub_(self._mean).div_(self._std).mul_(is_inside)

    def _get_level(self, level: int) -> Tensor:
        while len(self._levels) <= level:
            height, width = self._levels[-1].shape[2:]
            self._levels.append(_resize_pixels(self._levels[-1], (max(1, height // 2), max(1, width // 2))))
        if level not in self._float_levels:
            self._float_levels[level] = self._levels[level].to(self._mean.device).float()
        return self._float_levels[level]


def _resize_pixels(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    resized: Tensor = interpolate(pixels, size, mode="bilinear", antialias=True)
    return resized
