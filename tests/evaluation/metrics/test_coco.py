import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from owlbench import InvalidInputError
from owlbench_eval.datasets import load_dataset, read_results
from owlbench_eval.metrics import match, summarize
from tests.evaluation.metrics.scenes import (
    compute_pycocotools_metrics,
    make_dataset,
    make_random_scene,
    make_results,
)


def assert_equals_pycocotools(dataset, results, max_detections=100):
    summary = summarize(match(dataset, results, max_detections))
    expected = compute_pycocotools_metrics(dataset, results, max_detections)
    assert_allclose(summary.classes, expected, rtol=0, atol=1e-12)
    assert_allclose(
        summary.overall, np.ma.masked_invalid(expected).mean(axis=0).filled(np.nan), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("seed", range(40))
def test_equals_pycocotools_with_crowds_ties_size_boundaries_and_empty_classes(seed):
    assert_equals_pycocotools(*make_random_scene(seed, images=1 + seed % 9, ties=seed % 4 > 0))


@pytest.mark.parametrize("limit", [1, 3, 20, 300])
def test_all_metrics_apply_max_detections(limit):
    assert_equals_pycocotools(*make_random_scene(limit, images=2, detections=900), limit)


def test_equals_pycocotools_when_the_work_is_split_over_threads():
    assert_equals_pycocotools(*make_random_scene(0, images=90, classes=6, boxes=500, detections=36_000), 20)


@pytest.mark.parametrize("hit_count", [7, 14, 28, 35, 57, 58, 70, 100])
def test_a_recall_on_one_of_the_101_points_rounds_as_in_pycocotools(hit_count):
    rows = [(image, 0, 0, 0, 10, 10) for image in range(100)]
    assert_equals_pycocotools(
        make_dataset(rows, 100, "a"), make_results([(*row, 0.5) for row in rows[:hit_count]])
    )


def test_empty_results_score_zero_and_metrics_without_boxes_are_undefined():
    summary = summarize(match(make_dataset([(0, 0, 0, 0, 10, 10)], 2, "ab"), make_results([])))
    assert (summary.metrics["AP"], summary.metrics["APs"], summary.metrics["APl"]) == (0, 0, None)
    assert np.isnan(summary.classes[1]).all()


def test_a_detection_on_an_image_without_boxes_is_false():
    results = make_results([(0, 0, 0, 0, 10, 10, 0.5), (1, 0, 0, 0, 10, 10, 0.9)])
    assert summarize(match(make_dataset([(0, 0, 0, 0, 10, 10)], 2, "a"), results)).metrics["AP"] == 0.5


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, 0.5], [1, 256], [1, np.nan]])
def test_invalid_image_weights_are_rejected(weights):
    matches = match(make_dataset([(0, 0, 0, 0, 10, 10)], 2, "a"), make_results([]))
    with pytest.raises(InvalidInputError, match="2 whole numbers"):
        summarize(matches, weights)


def test_metrics_equal_the_published_coco_api_sample(data_directory):
    directory = data_directory / "coco-api-results"
    dataset = load_dataset(directory / "instances_val2014_100.json", need_images=False)
    results = read_results(directory / "instances_val2014_fakebbox100_results.json", dataset)
    expected = json.loads((directory / "expected_pycocotools.json").read_text())["stats"]
    assert summarize(match(dataset, results)).metrics == pytest.approx(expected, abs=1e-12)
    assert_equals_pycocotools(dataset, results)


def test_perfect_detections_score_one_although_an_annotation_has_id_0(data_directory):
    dataset = load_dataset(data_directory / "chess" / "test")
    truth = dataset.truth
    results = make_results(
        np.column_stack([truth.images, truth.classes, truth.boxes_xywh, 1 + 0 * truth.areas])
    )
    assert summarize(match(dataset, results)).metrics["AP"] == 1
