import numpy as np
import pytest
from numpy.testing import assert_allclose

from owlbench_eval.metrics import (
    compute_operating_points,
    compute_precision_curves,
    find_best_thresholds,
    match,
)
from tests.evaluation.metrics.scenes import make_dataset, make_random_scene, make_results, run_pycocotools


@pytest.mark.parametrize("seed", range(8))
def test_curves_equal_pycocotools(seed):
    dataset, results = make_random_scene(seed)
    expected = run_pycocotools(dataset, results, 5)["precision"][0, :, :, 0, 2].T
    assert_allclose(
        compute_precision_curves(match(dataset, results, 5)), np.where(expected < 0, np.nan, expected)
    )


@pytest.fixture
def matches():
    """Return matches for 3 objects and a crowd. By descending score: true, ignored, false, true, 2 false."""
    boxes = [(0, 0, x, 0, 10, 10) for x in (0, 20, 40)]
    dataset = make_dataset([*boxes, (0, 0, 100, 0, 90, 90)], 1, "ab", crowd=[3])
    detections = [(0, 0.9), (110, 0.8), (70, 0.7), (20, 0.6), (70, 0.2), (0, 0.1)]
    return match(dataset, make_results([(0, 0, x, 0, 10, 10, score) for x, score in detections]))


def test_threshold_is_inclusive_and_crowd_matches_are_ignored(matches):
    served = compute_operating_points(matches, np.array([0.7, 0.7]))
    assert_allclose(
        [served.precision, served.recall, served.f1], [[1 / 2, np.nan], [1 / 3, np.nan], [2 / 5, np.nan]]
    )


def test_best_threshold_is_the_midpoint_to_the_next_score(matches):
    best = find_best_thresholds(matches)
    assert_allclose([best.threshold, best.f1], [[0.4, np.nan], [2 / 3, np.nan]])


@pytest.mark.parametrize("seed", range(8))
def test_best_threshold_maximizes_and_reproduces_f1_despite_ties(seed):
    matches = match(*make_random_scene(seed))
    best = find_best_thresholds(matches)
    has_threshold = ~np.isnan(best.threshold)
    f1_by_threshold = [
        compute_operating_points(matches, np.full(4, score)).f1[has_threshold]
        for score in np.unique(matches.scores)
    ]
    assert has_threshold.sum() == 2
    assert_allclose(best.f1[has_threshold], np.max(f1_by_threshold, axis=0))
    assert_allclose(
        best.f1[has_threshold], compute_operating_points(matches, best.threshold).f1[has_threshold]
    )
