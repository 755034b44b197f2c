"""Zoomed and shifted copies of training images.

A copy depends only on its original's content, not on the seed or the other images, so its regions are cached.
"""

import io
import math
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from owlbench._internal.arrays import Floats
from owlbench.boxes import convert_xyxy_to_xywh
from owlbench.images import open_image
from owlbench_eval.datasets import GroundTruth
from owlbench_eval.inference import DatasetRunner
from owlbench_eval.metrics.kernels import map_in_threads
from owlbench_eval.tuning.concatenation import concatenate_datasets
from owlbench_eval.tuning.learning.region_sample import get_upright_boxes
from owlbench_eval.tuning.learning.training_set import TrainingSet

MAX_COPY_COUNT = 300  # over all images; each costs one pass of the image tower

# For each copy of an image, the range of its window's sides relative to the image's. Over 1 zooms out.
_WINDOW_SCALES = ((0.75, 0.9), (1.05, 1.3), (0.6, 0.75))
_MIN_VISIBLE_SHARE = 0.9  # of an object's area; with less inside the window, the object is ignored
_MAX_PIXELS_PER_VIEW = 1280**2  # a larger original is downscaled first
_PADDING_COLOUR = (124, 116, 104)  # ImageNet's mean


@dataclass(frozen=True, eq=False)
class AugmentedCopy:
    content: bytes  # an upright JPEG file
    size: tuple[int, int]
    truth: GroundTruth  # in the copy's pixels; a truncated object is a crowd, which training ignores


def add_augmented_copies(runner: DatasetRunner) -> TrainingSet:
    """Return the images of `runner` followed by up to MAX_COPY_COUNT copies, after caching their regions."""
    session, keys = runner.session, runner.lookup.keys
    order = sorted(range(len(runner)), key=lambda index: keys[index] or "")
    pairs = [(index, variant) for variant in range(len(_WINDOW_SCALES)) for index in order][:MAX_COPY_COUNT]
    copies = map_in_threads(lambda pair: make_copy(runner, *pair), pairs)
    lookup = session.cache.look_up_images([copy.content for copy in copies], runner.lookup.tiles)
    if lookup.missing_indices:
        regions = replace(runner, lookup=lookup).iter_regions()
        for _ in session.progress(regions, len(copies), "Encoding augmented copies"):
            pass
    datasets = [
        replace(runner.dataset.select_images([index]), sizes=np.array([copy.size]), truth=copy.truth)
        for (index, _), copy in zip(pairs, copies, strict=True)
    ]
    lookup = replace(
        lookup, images=[*runner.lookup.images, *lookup.images], keys=keys + lookup.keys, missing_indices=[]
    )
    return TrainingSet(
        DatasetRunner(session, concatenate_datasets([runner.dataset, *datasets]), lookup),
        np.array([*range(len(runner)), *(index for index, _ in pairs)], np.int32),
    )


def make_copy(runner: DatasetRunner, image_index: int, variant: int) -> AugmentedCopy:
    """Return the copy of one image whose window has a scale in `_WINDOW_SCALES[variant]`."""
    source = open_image(runner.lookup.images[image_index])
    size = np.array([source.header.width, source.header.height])
    max_pixels = _MAX_PIXELS_PER_VIEW * math.prod(runner.lookup.tiles)
    size = np.ceil(size * min(1, math.sqrt(max_pixels / size.prod()))).astype(int)
    width, height = size.tolist()
    image = source.decode_pixels(min_size=(width, height)).resize((width, height))

    rng = np.random.default_rng([variant, int(runner.lookup.keys[image_index] or "0", 16)])
    window_size = np.ceil(size * rng.uniform(*_WINDOW_SCALES[variant])).astype(int)
    window_start = np.round((size - window_size) * rng.random(2)).astype(int)  # negative when zooming out
    canvas, file = Image.new("RGB", window_size.tolist(), _PADDING_COLOUR), io.BytesIO()
    canvas.paste(image, (-window_start).tolist())
    canvas.save(file, "JPEG", quality=95, subsampling=0)

    _, boxes = get_upright_boxes(runner.dataset, image_index, source.header)
    boxes = boxes.clip(0, 1) * np.tile(size, 2) - np.tile(window_start, 2)
    truth = runner.dataset.truth.select_rows(runner.dataset.truth.images == image_index)
    return AugmentedCopy(file.getvalue(), canvas.size, _clip_truth(truth, boxes, canvas.size))


def _clip_truth(truth: GroundTruth, boxes_xyxy: Floats, size: tuple[int, int]) -> GroundTruth:
    """Return `truth` as that of one image of `size`, with (G, 4) `boxes_xyxy` clipped to it."""
    clipped = convert_xyxy_to_xywh(boxes_xyxy.clip(0, size * 2))
    areas = clipped[:, 2:].prod(axis=1)
    is_truncated = areas < _MIN_VISIBLE_SHARE * convert_xyxy_to_xywh(boxes_xyxy)[:, 2:].prod(axis=1)
    return replace(
        truth,
        images=np.zeros_like(truth.images),
        boxes_xywh=clipped,
        areas=areas,
        crowd=truth.crowd | is_truncated,
    ).select_rows(areas > 0)
