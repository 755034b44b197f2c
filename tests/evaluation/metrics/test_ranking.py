import numpy as np
import pytest

from owlbench_eval.metrics.ranking import sort_by_group_and_score

EDGE_CASE_SCORES = [0.0, -0.0, 5e-324, -5e-324, 1e308, -1e308, 0.5, np.nextafter(0.5, 1), -0.5, 87.0]


@pytest.mark.parametrize("count", [0, 1, 2, 500, 40_000])
def test_ranking_equals_a_stable_sort_for_edge_case_scores(count):
    rng = np.random.default_rng(count)
    groups = rng.choice(np.array([1, 2, 5], np.int32), count)
    scores = np.where(rng.random(count) < 0.5, rng.choice(EDGE_CASE_SCORES, count), rng.normal(size=count))
    order, starts = sort_by_group_and_score(groups, 7, scores)
    assert order.tolist() == np.lexsort((-scores, groups)).tolist()
    assert starts.tolist() == np.searchsorted(groups[order], np.arange(8)).tolist()
