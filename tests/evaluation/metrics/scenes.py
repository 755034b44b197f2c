"""Synthetic data sets and results, and pycocotools as their oracle."""

import contextlib
import io
from dataclasses import replace

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from owlbench_eval.datasets.model import Dataset, GroundTruth, Results


def make_dataset(rows, image_count, class_names, *, crowd=(), difficult=(), areas=None):
    """Return a data set from (image, class, x, y, w, h) `rows`. `crowd` and `difficult` are row indices."""
    rows = np.array(rows, float).reshape(-1, 6)
    row_indices = np.arange(len(rows))
    truth = GroundTruth(
        images=rows[:, 0].astype(np.int32),
        classes=rows[:, 1].astype(np.int32),
        boxes_xywh=rows[:, 2:].copy(),
        areas=rows[:, 4] * rows[:, 5] if areas is None else areas,
        crowd=np.isin(row_indices, crowd),
        difficult=np.isin(row_indices, difficult),
    )
    return Dataset(
        source="synthetic",
        format="coco",
        digest="0",
        image_ids=tuple(range(1, image_count + 1)),
        file_names=tuple(f"camera{index % 4}/{index}.jpg" for index in range(image_count)),
        image_folder=None,
        sizes=np.full((image_count, 2), 320),
        class_ids=tuple(range(1, len(class_names) + 1)),
        class_names=tuple(class_names),
        truth=truth,
    )


def make_results(rows):
    """Return results from (image, class, x, y, w, h, score) `rows`."""
    rows = np.array(rows, float).reshape(-1, 7)
    return Results(
        rows[:, 0].astype(np.int32), rows[:, 1].astype(np.int32), rows[:, 2:6].copy(), rows[:, 6].copy()
    )


def make_random_scene(seed, *, images=8, classes=4, boxes=40, detections=200, ties=True):
    """Return a data set and results on a coarse grid, with tied IoUs and areas on size boundaries.

    Some IoUs equal a threshold. The last class has no ground-truth box, and the first no detection.
    """
    rng = np.random.default_rng(seed)

    def generate_rows(count, low, high):
        corners, sides = (
            rng.integers(0, 5, (count, 2)) * 8,
            rng.choice([16, 32, 32, 40, 96, 96, 128], (count, 1)),
        )
        sides = sides + rng.choice([0, 0, 8], (count, 2))
        return np.column_stack(
            [rng.integers(images, size=count), rng.integers(low, high, count), corners, sides]
        )

    rows = generate_rows(boxes, 0, classes - 1)
    areas = rows[:, 4] * rows[:, 5] * rng.choice([1, 1, 0.6], boxes)
    crowd = np.flatnonzero(rng.random(boxes) < 0.12)
    dataset = make_dataset(rows, images, [f"class {c}" for c in range(classes)], crowd=crowd, areas=areas)
    jittered = rows[rng.integers(boxes, size=detections // 2)].astype(float)
    jittered[:, 2:] += rng.choice([0, 0, 0, 2, -4, 8], (len(jittered), 4))
    detection_rows = np.vstack([jittered[jittered[:, 1] > 0], generate_rows(detections // 2, 1, classes)])
    scores = rng.integers(-2, 10, len(detection_rows)) / 10 if ties else rng.random(len(detection_rows))
    return dataset, make_results(rng.permutation(np.column_stack([detection_rows, scores])))


def run_pycocotools(dataset, results, max_detections=100):
    truth = dataset.truth

    def make_coco(images, classes, boxes, areas, crowd, scores):
        coco = COCO()
        columns = (column.tolist() for column in (images, classes, boxes, areas, crowd, scores))
        keys = ("image_id", "category_id", "bbox", "area", "iscrowd", "score")
        coco.dataset = {
            "images": [{"id": index} for index in range(len(dataset.image_ids))],
            "categories": [{"id": index} for index in range(len(dataset.class_ids))],
            "annotations": [
                {"id": number, **dict(zip(keys, row, strict=True))}
                for number, row in enumerate(zip(*columns, strict=True), 1)
            ],
        }
        coco.createIndex()
        return coco

    boxes = results.boxes_xywh
    with contextlib.redirect_stdout(io.StringIO()):
        labels = make_coco(
            truth.images, truth.classes, truth.boxes_xywh, truth.areas, truth.crowd, truth.areas
        )
        detections = make_coco(
            results.images,
            results.classes,
            boxes,
            boxes[:, 2] * boxes[:, 3],
            0 * results.images,
            results.scores,
        )
        evaluation = COCOeval(labels, detections, "bbox")
        evaluation.params.maxDets = [1, min(10, max_detections), max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval


def compute_pycocotools_metrics(dataset, results, max_detections=100):
    """Return pycocotools' (C, 12) metrics, with NaN for -1."""
    evaluation = run_pycocotools(dataset, results, max_detections)
    precision, recall = evaluation["precision"][..., 2].mean(axis=1), evaluation["recall"].mean(axis=0)
    ap = precision.mean(axis=0)
    columns = [ap[:, 0], precision[0, :, 0], precision[5, :, 0], ap[:, 1:], recall[:, 0], recall[:, 1:, 2]]
    class_metrics = np.column_stack(columns)
    return np.where(class_metrics < 0, np.nan, class_metrics)


def make_noisy_results(
    dataset, seed, *, box_noise=0.1, miss_rate=0.2, wrong_class_rate=0.15, false_per_image=3
):
    """Return two jittered detections per box, some misclassified, and `false_per_image` random ones."""
    rng, truth = np.random.default_rng(seed), dataset.truth
    class_count, image_count = len(dataset.class_ids), len(dataset.image_ids)
    truth_indices = np.repeat(np.flatnonzero(rng.random(len(truth.images)) >= miss_rate), 2)
    boxes = truth.boxes_xywh[truth_indices]
    boxes = np.abs(boxes + rng.normal(0, box_noise, boxes.shape) * boxes[:, [2, 3, 2, 3]])
    is_wrong_class = rng.random(len(truth_indices)) < wrong_class_rate
    classes = np.where(
        is_wrong_class, rng.integers(class_count, size=len(truth_indices)), truth.classes[truth_indices]
    )
    jittered = np.column_stack([truth.images[truth_indices], classes, boxes, rng.random(len(truth_indices))])
    background = rng.random((false_per_image * image_count, 7)) * [
        image_count,
        class_count,
        300,
        300,
        150,
        150,
        0.5,
    ]
    return make_results(np.vstack([jittered, background]))


def repeat_images(dataset, results, weights):
    """Return `dataset` and `results` with image i duplicated `weights[i]` times."""
    sources = np.repeat(np.arange(len(weights)), weights)

    def repeat_rows(table):
        images, rows = np.nonzero(sources[:, None] == table.images)
        return replace(type(table)(*(column[rows] for column in vars(table).values())), images=images)

    return replace(
        dataset, image_ids=tuple(range(len(sources))), truth=repeat_rows(dataset.truth)
    ), repeat_rows(results)
