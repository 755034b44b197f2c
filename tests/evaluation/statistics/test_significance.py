import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from owlbench_eval.statistics import (
    Estimates,
    adjust_benjamini_hochberg,
    adjust_holm,
    call_classes,
    draw_weights,
    estimate_intervals,
)


def test_for_a_plain_mean_the_interval_and_p_are_those_of_students_t_test():
    values = np.random.default_rng(0).normal(0.03, 0.05, 12)
    resampled = values @ draw_weights(np.arange(12, dtype=np.int32), 10_000) / 12
    estimates = estimate_intervals(values.mean(keepdims=True), resampled[None], np.array([12]))
    expected = stats.ttest_1samp(values, 0)
    assert_allclose([estimates.low[0], estimates.high[0]], expected.confidence_interval(), atol=0.0005)
    assert estimates.p[0] == pytest.approx(expected.pvalue, rel=0.1)


def test_interval_is_centred_on_the_value_despite_biased_resamples():
    estimates = estimate_intervals(
        np.array([0.3]), np.random.default_rng(0).normal(0.4, 0.01, (1, 1000)), np.array([500])
    )
    assert_allclose([estimates.low[0], estimates.high[0]], [0.28, 0.32], atol=0.001)


def test_identical_runs_have_a_p_of_one_and_a_single_image_has_no_interval():
    estimates = estimate_intervals(np.array([0, 0.5]), np.array([[0.0] * 9, [0.5] * 9]), np.array([40, 1]))
    assert_allclose([estimates.low, estimates.high, estimates.p], [[0, np.nan], [0, np.nan], [1, np.nan]])


def test_zero_variance_in_five_clusters_gives_no_p_value():
    estimates = estimate_intervals(np.array([0.3, 0.3]), np.full((2, 100), 0.3), np.array([5, 6]))
    assert_allclose(estimates.p, [np.nan, 0], atol=1e-12)


def test_interval_is_clipped_to_the_metric_range():
    estimates = estimate_intervals(np.array([0.5]), np.array([[0.0, 1.0] * 50]), np.array([2]), floor=0)
    assert (estimates.low[0], estimates.high[0]) == (0, 1)


def test_benjamini_hochberg_equals_scipy_and_skips_nan():
    p = np.random.default_rng(0).random(40) ** 4
    assert_allclose(
        adjust_benjamini_hochberg(np.append(np.nan, p)), np.append(np.nan, stats.false_discovery_control(p))
    )


def test_holm_scales_by_remaining_test_count_and_is_monotonic():
    assert_allclose(
        adjust_holm(np.array([0.01, 0.04, np.nan, 0.03, 0.6, 0.7])), [0.05, 0.12, np.nan, 0.12, 1, 1]
    )


def test_class_calls_control_false_discoveries_and_skip_rare_classes():
    delta, p = np.array([0.1, -0.1, 0.1, 0.1, 0.9]), np.array([0.001, 0.02, 0.04, 0.9, 1e-9])
    calls, _ = call_classes(Estimates(delta, delta, delta, p), np.array([10, 10, 10, 10, 9]))
    assert calls == ["better", "worse", *["no measurable difference"] * 2, "too rare to tell"]
