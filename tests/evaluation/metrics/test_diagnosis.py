import numpy as np
import pytest
import tidecv
from numpy.testing import assert_allclose

from owlbench_eval.datasets import load_dataset
from owlbench_eval.metrics import (
    ERROR_KINDS,
    compute_error_costs,
    count_confusions,
    diagnose_errors,
    select_served_detections,
)
from tests.evaluation.metrics.scenes import make_dataset, make_noisy_results, make_random_scene, make_results


def assert_agrees_with_tidecv(dataset, results, limit=100):
    labels, detections, truth = tidecv.Data("labels", limit), tidecv.Data("detections"), dataset.truth
    for image in range(len(dataset.image_ids)):
        labels.add_image(image, "")
    for image, label, box, crowd in zip(
        truth.images, truth.classes, truth.boxes_xywh, truth.crowd, strict=True
    ):
        (labels.add_ignore_region if crowd else labels.add_ground_truth)(image, label, box.tolist())
    for image, label, box, score in zip(*vars(results).values(), strict=True):
        detections.add_detection(image, label, score, box.tolist())
    run = tidecv.TIDE().evaluate(labels, detections)
    counts, costs = compute_error_costs(dataset, diagnose_errors(dataset, results, limit))
    assert counts.tolist() == list(run.count_errors().values())
    assert_allclose(costs * 100, list(run.fix_main_errors().values()), atol=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_tidecv_on_crowded_scenes(seed):
    dataset, results = make_random_scene(seed, ties=False)
    labelled = results.classes < 3  # tidecv averages a class without boxes in, as 0
    results = type(results)(*(column[labelled] for column in vars(results).values()))
    assert_agrees_with_tidecv(dataset, results, 10 + 3 * seed)


def test_agrees_with_tidecv_on_real_labels(data_directory):
    dataset = load_dataset(data_directory / "coco-500")
    assert_agrees_with_tidecv(dataset, make_noisy_results(dataset, 0, box_noise=0.15))


@pytest.fixture
def scene():
    """Return a data set and its diagnosis: cats at x = 0 and 100, dogs at 200 and 300, one error per kind."""
    dataset = make_dataset([(0, x // 200, x, 0, 40, 40) for x in (0, 100, 200, 300)], 1, ["cat", "dog"])
    detections = [(0, 0, 0.9), (0, 1, 0.8), (0, 125, 0.7), (0, 200, 0.6), (0, 325, 0.5), (1, 500, 0.05)]
    return dataset, diagnose_errors(
        dataset, make_results([(0, c, x, 0, 40, 40, score) for c, x, score in detections])
    )


def test_six_error_kinds_are_distinguished(scene):
    kinds = [(*ERROR_KINDS, "hit")[kind] for kind in scene[1].kinds]
    assert kinds == ["hit", "duplicate", "poor box", "wrong class", "both", "background"]
    assert compute_error_costs(*scene)[0].tolist() == [1] * 6


def test_the_confusion_matrix_counts_each_object_and_each_served_false_detection_once(scene):
    dataset, diagnosis = scene
    cells = count_confusions(dataset, select_served_detections(diagnosis, np.array([0.1, 0.1])))
    actual = dict(zip(zip(cells.labelled, cells.detected, strict=True), cells.counts, strict=True))
    assert actual == {(0, 0): 1, (0, -1): 1, (1, 0): 1, (1, -1): 1, (-1, 0): 3}
