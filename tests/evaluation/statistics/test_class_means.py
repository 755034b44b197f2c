"""Each class's metric is a plain mean over its images here, so the expected intervals are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from owlbench_eval.statistics import ClassSamples, draw_weights, estimate_class_mean

IMAGE_COUNT = 60
WEIGHTS = draw_weights(np.arange(IMAGE_COUNT, dtype=np.int32), 200).astype(float)


def make_samples(image_values, object_counts=None, *, is_difference=True, weights=WEIGHTS):
    """Return class samples from `image_values` (C, I), which is NaN where an image lacks the class."""
    is_present = ~np.isnan(image_values)
    with np.errstate(invalid="ignore"):
        resampled = np.nan_to_num(image_values) @ weights / (is_present @ weights)
    cluster_counts = is_present.sum(axis=1)
    return ClassSamples(
        np.nanmean(image_values, axis=1),
        resampled,
        cluster_counts,
        cluster_counts * (object_counts or 1),
        int(is_present.any(axis=0).sum()),
        np.ones(len(image_values)),
        is_difference,
    )


def draw_image_values(rng, image_counts, deviations=0.2, mean=0.0):
    values = mean + rng.normal(size=(len(image_counts), IMAGE_COUNT)) * np.reshape(deviations, (-1, 1))
    for row, image_count in zip(values, image_counts, strict=True):
        row[rng.permutation(IMAGE_COUNT)[image_count:]] = np.nan
    return values


def measure_call_rate(image_counts, deviations=0.2, object_counts=None, mean=0.0, trial_count=400):
    rng = np.random.default_rng(0)
    trials = (draw_image_values(rng, image_counts, deviations, mean) for _ in range(trial_count))
    return np.mean([estimate_class_mean(make_samples(each, object_counts)).p[0] < 0.05 for each in trials])


@pytest.mark.parametrize(
    ("image_counts", "deviations", "object_counts"),
    [
        ([60, 1], 0.2, None),
        ([60, 2], 0.2, None),
        ([60, 40, 20, 3], 0.2, None),
        ([1] * 10, 0.2, None),
        ([60, 1, 1, 1], [0.03, 0.2, 0.2, 0.2], [40, 1, 1, 1]),
        ([60, 2], [0.01, 0.2], None),
        ([60, 1], [0, 0.2], None),
    ],
)
def test_equal_runs_are_called_different_in_at_most_6_percent(image_counts, deviations, object_counts):
    assert measure_call_rate(image_counts, deviations, object_counts) <= 0.06


def test_gain_of_four_standard_errors_is_significant_despite_a_rare_class():
    image_counts = np.array([60, 40, 20, 3])
    standard_error = 0.2 * np.sqrt((1 / image_counts).sum()) / 4
    assert measure_call_rate(image_counts, mean=4 * standard_error, trial_count=200) > 0.7


def test_large_gain_is_significant_despite_a_single_image_class():
    assert measure_call_rate([60, 1], mean=0.6, trial_count=100) > 0.9


@pytest.mark.parametrize("copy_count", [1, 5])
def test_one_class_or_copies_of_it_get_students_interval_with_the_inflation(copy_count):
    values = np.random.default_rng(0).normal(0.03, 0.2, IMAGE_COUNT)
    weights = draw_weights(np.arange(IMAGE_COUNT, dtype=np.int32), 10_000)
    estimates = estimate_class_mean(
        make_samples(np.tile(values, (copy_count, 1)), weights=weights.astype(float))
    )
    expected_margin = stats.ttest_1samp(values, 0).confidence_interval().high - values.mean()
    assert estimates.high[0] - values.mean() == pytest.approx(expected_margin * (61 / 59) ** 0.5, rel=0.02)


def test_rare_classes_that_are_identical_or_have_weight_zero_leave_p_unchanged():
    values = draw_image_values(np.random.default_rng(0), [60, 1, 2], mean=0.05)
    expected = estimate_class_mean(make_samples(values[:1])).p
    identical = make_samples(values * [[1], [0], [0]])
    unweighted = replace(make_samples(values), weights=np.array([2.0, 0, 0]))
    assert estimate_class_mean(identical).p == pytest.approx(expected)
    assert estimate_class_mean(unweighted).p == pytest.approx(expected)


def test_single_run_interval_covers_the_mean_despite_rare_classes():
    rng = np.random.default_rng(0)
    trials = (draw_image_values(rng, [60, 2, 1], mean=0.5) for _ in range(400))
    estimates = [estimate_class_mean(make_samples(each, is_difference=False)) for each in trials]
    assert np.mean([each.low[0] <= 0.5 <= each.high[0] for each in estimates]) >= 0.92
