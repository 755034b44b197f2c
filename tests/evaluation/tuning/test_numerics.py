import numpy as np
import pytest
import torch
from scipy.optimize import minimize as scipy_minimize
from scipy.special import expit

from owlbench_eval.tuning.learning.lbfgs import minimize_loss
from owlbench_eval.tuning.stages.prompts import select_prompts


def test_lbfgs_reaches_scipys_minimum_of_a_logistic_loss():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(200, 10)) * np.geomspace(0.3, 3, 10), rng.random(200)

    def compute_loss(point):
        logits = features @ point - 3
        return (np.logaddexp(0, logits) - targets * logits).sum(), features.T @ (expit(logits) - targets)

    def compute_tensor_loss(point):
        value, gradient = compute_loss(point.numpy())
        return value, torch.from_numpy(gradient)

    minimum = minimize_loss(compute_tensor_loss, torch.full((10,), 2.0, dtype=torch.float64))
    assert compute_loss(minimum.numpy())[0] == pytest.approx(
        scipy_minimize(compute_loss, np.zeros(10), jac=True).fun, rel=2e-3
    )


def draw_ap_samples(rng, phrase_count=6, template_count=3, class_count=40):
    """Return (P, T, C, 1 + B) AP samples of equally good prompts, with a standard error of 0.03."""
    measured = rng.normal(0.4, 0.03, (phrase_count, template_count, class_count, 1))
    return np.concatenate(
        [measured, measured + rng.normal(0, 0.03, (phrase_count, template_count, class_count, 100))], -1
    )


def test_equally_good_prompts_are_rarely_changed():
    rng = np.random.default_rng(0)
    assert sum(select_prompts(draw_ap_samples(rng), np.full(41, 50)).any() for _ in range(60)) <= 6


def test_a_significant_gain_is_selected_unless_the_class_is_too_rare():
    ap_samples, cluster_counts = draw_ap_samples(np.random.default_rng(1)), np.full(41, 50)
    ap_samples[4, :, [7, 8]] += 0.2
    ap_samples[4, 2, [7, 8]] += 0.3
    cluster_counts[1 + 8] = 3
    expected = np.zeros((40, 2), int)
    expected[7] = 4, 2
    assert select_prompts(ap_samples, cluster_counts).tolist() == expected.tolist()


def test_classes_without_candidates_do_not_count_in_the_multiple_testing_correction():
    ap_samples = draw_ap_samples(np.random.default_rng(3), phrase_count=2)
    ap_samples[1] = np.nan
    ap_samples[1, :, 7] = ap_samples[0, :, 8]
    ap_samples[1, :, 7, 0] = ap_samples[0, :, 7, 0] + 0.11  # 2.6 standard errors of the difference
    assert select_prompts(ap_samples, np.full(41, 50))[:, 0].nonzero()[0].tolist() == [7]


def test_a_gain_too_small_for_any_class_changes_the_template_of_all():
    ap_samples = draw_ap_samples(np.random.default_rng(2))
    ap_samples[:, 1] += 0.04
    assert select_prompts(ap_samples, np.full(41, 50)).tolist() == [[0, 1]] * 40
