import numpy as np
import pytest
from numpy.testing import assert_allclose

from owlbench_eval.metrics import compute_nan_mean, match, summarize
from owlbench_eval.statistics import count_support, draw_weights, resample_ap
from tests.evaluation.metrics.scenes import (
    compute_pycocotools_metrics,
    make_dataset,
    make_random_scene,
    make_results,
    repeat_images,
)


@pytest.mark.parametrize("seed", range(12))
def test_a_weighted_resample_equals_pycocotools_on_repeated_images(seed):
    dataset, results = make_random_scene(seed, boxes=10 + 5 * seed, ties=False)
    matches, weights = match(dataset, results), draw_weights(dataset.group_images(None), 300, seed)
    column = 299 - 25 * seed
    expected = compute_pycocotools_metrics(*repeat_images(dataset, results, weights[:, column]))
    assert_allclose(summarize(matches, weights[:, column]).classes, expected, rtol=0, atol=1e-12)
    resampled = resample_ap(matches, weights)
    assert_allclose(resampled[0][:, column], expected[:, 0], rtol=0, atol=1e-12)
    means = np.ma.masked_invalid(expected[:, :6]).mean(axis=0).filled(np.nan)
    assert_allclose(compute_nan_mean(resampled[:, :, column].T), means, rtol=0, atol=1e-12)


def test_skipping_size_ranges_leaves_other_metrics_unchanged():
    dataset, results = make_random_scene(1)
    matches, weights = match(dataset, results), draw_weights(dataset.group_images(None), 50)
    without_sizes, with_sizes = resample_ap(matches, weights, by_size=False), resample_ap(matches, weights)
    assert_allclose(without_sizes[:3], with_sizes[:3], rtol=0)
    assert np.isnan(without_sizes[3:]).all()


def test_class_absent_from_a_resample_is_excluded_from_the_mean():
    dataset = make_dataset([(0, 0, 0, 0, 9, 9), (1, 1, 0, 0, 9, 9)], 2, "ab")
    matches = match(dataset, make_results([(0, 0, 0, 0, 9, 9, 0.9), (0, 1, 0, 0, 9, 9, 0.9)]))
    resampled = resample_ap(matches, np.array([[1, 2, 0], [1, 0, 2]], np.uint8))
    assert compute_nan_mean(resampled[0]).tolist() == [0.5, 1, 0]


def test_resamples_are_seeded_and_drawn_with_replacement():
    images = np.arange(200, dtype=np.int32)
    weights = draw_weights(images, seed=3)
    assert (weights.sum(axis=0) == 200).all()
    assert (weights == 0).mean() == pytest.approx((1 - 1 / 200) ** 200, abs=0.005)
    assert np.array_equal(weights, draw_weights(images, seed=3))
    assert not np.array_equal(weights, draw_weights(images, seed=4))


def test_images_of_a_group_share_their_weights():
    weights = draw_weights(np.array([0, 1, 0, 2, 1], np.int32), 100)
    assert np.array_equal(weights[[0, 1]], weights[[2, 4]])
    assert (weights[[0, 1, 3]].sum(axis=0) == 3).all()


@pytest.mark.parametrize(
    ("cluster_sizes", "expected"), [([3] * 20, 20), ([1, 3] * 10, 16), ([1] * 19 + [99], 10), ([1, 1, 9], 3)]
)
def test_unequal_object_counts_lower_the_effective_cluster_count_down_to_half(cluster_sizes, expected):
    rows = [(image, 0, 0, 0, 9, 9) for image, size in enumerate(cluster_sizes) for _ in range(size)]
    matches = match(make_dataset(rows, len(cluster_sizes), "a"), make_results([]))
    assert count_support(matches).effective_counts[0] == pytest.approx(expected)


def test_support_counts_images_or_groups_and_not_boxes_or_crowds():
    rows = [(0, 0, 0, 0, 9, 9), (0, 0, 9, 9, 9, 9), (1, 0, 0, 0, 200, 200), (2, 1, 0, 0, 50, 50)]
    matches = match(make_dataset(rows, 3, "ab", crowd=[3]), make_results([]))
    assert count_support(matches).classes.tolist() == [2, 0]
    assert count_support(matches).object_counts[[0, 3], 0].tolist() == [3, 2]
    assert count_support(matches).cluster_counts[:, 0].tolist() == [2, 2, 2, 1, 0, 1]
    assert count_support(matches, np.array([0, 0, 1], np.int32)).classes.tolist() == [1, 0]
