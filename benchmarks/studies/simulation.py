"""Synthetic data sets and detectors whose statistics resemble COCO's and OWL-ViT's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from owlbench_eval.datasets import Dataset, GroundTruth, Results

CLASS_COUNT = 80
_RANKS = np.arange(1, CLASS_COUNT + 1)
# The fraction of images with each class. Of 500 images, the first is in 250, and a third in under 10.
_CLASS_FREQUENCIES = 0.5 * _RANKS**-0.78 * (1 - 0.75 * (_RANKS / CLASS_COUNT) ** 8)
_CLASS_QUALITY_OFFSETS = np.random.default_rng(0).normal(0, 0.7, CLASS_COUNT)
_IMAGE_SIDE = 640


@dataclass(frozen=True, eq=False)
class SimulatedDataset:
    dataset: Dataset
    quality_offsets: NDArray[np.float64]  # (G,) added to every detector's skill on each box
    false_logit_offsets: NDArray[np.float64]  # (I,) added to the logits of false detections


def generate_coco_like_dataset(rng: np.random.Generator, image_count: int) -> SimulatedDataset:
    images, classes = np.nonzero(rng.random((image_count, CLASS_COUNT)) < _CLASS_FREQUENCIES)
    object_counts = rng.geometric(0.45, len(images))
    quality_offsets = np.repeat(
        rng.normal(0, 0.8, len(images)) + _CLASS_QUALITY_OFFSETS[classes], object_counts
    )
    images, classes = (np.repeat(column, object_counts).astype(np.int32) for column in (images, classes))
    return generate_dataset(rng, images, classes, quality_offsets, np.arange(image_count), CLASS_COUNT)


def generate_dataset(
    rng: np.random.Generator,
    images: NDArray[np.int32],
    classes: NDArray[np.int32],
    quality_offsets: NDArray[np.float64],
    groups: NDArray[np.int64],
    class_count: int,
) -> SimulatedDataset:
    """Generate a box per item of `images`, `classes` and `quality_offsets` (G,).

    `groups` (I,) become the directories of the file names.
    """
    image_count, class_ids = len(groups), _RANKS[:class_count].tolist()
    boxes = _generate_boxes(rng, len(images))
    areas = boxes[:, 2] * boxes[:, 3]
    quality_offsets = quality_offsets + 0.3 * np.log(areas / 50**2) + rng.normal(0, 0.5, len(images))
    truth = GroundTruth(
        images, classes, boxes, areas, rng.random(len(images)) < 0.013, np.zeros(len(images), bool)
    )
    dataset = Dataset(
        source="simulation",
        format="coco",
        digest="",
        image_ids=tuple(range(1, image_count + 1)),
        file_names=tuple(f"{group}/{index}.jpg" for index, group in enumerate(groups)),
        image_folder=None,
        sizes=np.full((image_count, 2), _IMAGE_SIDE),
        class_ids=tuple(class_ids),
        class_names=tuple(f"class {rank}" for rank in class_ids),
        truth=truth,
    )
    return SimulatedDataset(dataset, quality_offsets, rng.normal(0, 0.5, image_count))


def simulate_detections(
    rng: np.random.Generator, simulated: SimulatedDataset, detections_per_image: int, skill: float = 0.0
) -> Results:
    """Return 3 detections per box, of decreasing quality, and false ones up to `detections_per_image`.

    `detections_per_image` is a mean over the images.
    """
    truth, image_count = simulated.dataset.truth, len(simulated.false_logit_offsets)
    truth_indices = np.tile(np.arange(len(truth.images)), 3)
    quality = (
        simulated.quality_offsets[truth_indices]
        + skill
        - 1.5 * (np.arange(len(truth_indices)) // len(truth.images))
    )
    box_noise = rng.normal(0, 1, (len(truth_indices), 4)) * (0.08 * np.exp(-0.4 * quality))[:, None]
    corners, sides = truth.boxes_xywh[truth_indices, :2], truth.boxes_xywh[truth_indices, 2:]
    jittered_boxes = np.hstack([corners + box_noise[:, :2] * sides, sides * np.exp(box_noise[:, 2:])])

    false_images = rng.integers(image_count, size=detections_per_image * image_count - len(truth_indices))
    false_rates = _CLASS_FREQUENCIES[: len(simulated.dataset.class_ids)] ** 0.5
    false_classes = rng.choice(len(false_rates), len(false_images), p=false_rates / false_rates.sum())
    logits = np.append(quality - 1, simulated.false_logit_offsets[false_images] - 3.5) + rng.normal(
        0, 0.8, len(truth_indices) + len(false_images)
    )
    images = np.append(truth.images[truth_indices], false_images).astype(np.int32)
    order = np.lexsort((-logits, images))
    return Results(
        images[order],
        np.append(truth.classes[truth_indices], false_classes).astype(np.int32)[order],
        np.vstack([jittered_boxes, _generate_boxes(rng, len(false_images))]).round(2)[order],
        1 / (1 + np.exp(-logits[order])),
    )


def _generate_boxes(rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    sides = np.exp(rng.normal(3.9, 0.95, (count, 1)) + rng.normal(0, 0.3, (count, 2))).clip(2, _IMAGE_SIDE)
    return np.hstack([rng.random((count, 2)) * (_IMAGE_SIDE - sides), sides]).round(2)
