import csv
import io
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from benchmarks.studies.false_calls import Shape, simulate_comparisons
from owlbench import Vocabulary
from owlbench_cli.report_view import print_report
from owlbench_eval import Report, metrics, statistics
from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.report.comparison import finalize_comparisons
from owlbench_eval.report.render.page import render_page
from owlbench_eval.report.render.tables import render_runs_csv
from owlbench_eval.report.schema import Comparison, Difference, ServedDifference
from tests.evaluation.metrics.scenes import make_dataset, make_random_scene, make_results, repeat_images


@pytest.fixture(scope="module")
def raised_threshold_report():
    """Return a report on the same detections of 12 of 30 objects, at thresholds 0.1 and 0.97."""
    boxes = [(image, 0, 0, 0, 9, 9) for image in range(30)]
    results = make_results([(*box, 0.5) for box in boxes[:12]])
    runs = [
        Run(name, results, Vocabulary("a").resolve("a", threshold=threshold))
        for name, threshold in (("tuned", 0.1), ("raised", 0.97))
    ]
    return build_report(make_dataset(boxes, 30, "a"), runs, AnalysisOptions())


def make_comparison(ap=(0.01, 0.5), precision=(0.01, 0.5), recall=(0.01, 0.5), f1=(0.01, 0.5)):
    """Return a comparison without calls. Each argument is (delta, p)."""

    def make_fields(delta, p):
        margin = abs(delta) * (0.5 if p < 0.05 else 2)
        return delta, delta - margin, delta + margin, p

    served = {"precision": precision, "recall": recall, "F1": f1}
    differences = {name: ServedDifference(*make_fields(*pair)) for name, pair in served.items()}
    return Comparison("a", "b", Difference(*make_fields(*ap)), **differences)


def test_a_raised_threshold_is_worse_as_served_although_ap_is_the_same(raised_threshold_report):
    (comparison,) = raised_threshold_report.comparisons
    assert (comparison.AP.delta, comparison.call) == (0, "no measurable difference")
    assert comparison.recall.call == comparison.served_call == comparison.overall_call == "worse"
    assert comparison.recall.delta == pytest.approx(-0.4)
    assert comparison.recall.high + 0.4 == pytest.approx(2.045 * (0.4 * 0.6 / 29) ** 0.5, abs=0.01)
    assert (comparison.precision.delta, comparison.precision.call) == (None, "too rare to tell")
    assert comparison.verdict.startswith("raised is worse than tuned as served: -40.0 recall (")
    assert comparison.verdict.endswith("AP is the same.")


def test_served_differences_use_the_effective_cluster_count():
    object_counts = [1] * 16 + [20] * 4  # Kish's count is below the lower bound, which is half of 20
    boxes = [(image, 0, 10 * n, 0, 9, 9) for image, count in enumerate(object_counts) for n in range(count)]
    runs = [Run(str(step), make_results([(*box, 0.5) for box in boxes[::step]])) for step in (2, 3)]
    recall = build_report(make_dataset(boxes, 20, "a"), runs, AnalysisOptions()).comparisons[0].recall
    standard_error = (recall.high - recall.delta) / stats.t.ppf(0.975, 9)
    assert recall.p == pytest.approx(2 * stats.t.sf(abs(recall.delta) / standard_error, 9))


def test_the_terminal_the_page_and_the_csv_show_the_served_calls(raised_threshold_report, capsys):
    print_report(raised_threshold_report)
    terminal_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    (recall_row,) = (row for row in terminal_rows if row[:2] == ["raised", "recall"])
    assert (*recall_row[2:5], recall_row[-1]) == ("40.0", "0.0", "-40.0", "worse")
    page = render_page(raised_threshold_report)
    assert '<li class="worse"><b>-57.1<small>F1' in page
    assert "As served: difference from" in page
    _, row = csv.DictReader(io.StringIO(render_runs_csv(raised_threshold_report)))
    assert (float(row["recall_delta"]), row["recall_call"], row["overall_call"]) == (-0.4, "worse", "worse")


def test_report_without_served_differences_keeps_its_ap_call(capsys):
    report = Report.load(Path(__file__).with_name("format-1.json"))
    (comparison,) = report.comparisons
    assert (comparison.served_call, comparison.verdict_call) == ("not tested", "worse")
    print_report(report)
    assert "change from" not in capsys.readouterr().out
    assert "As served: difference from" not in render_page(report)


@pytest.mark.parametrize("seed", range(3))
def test_a_served_resample_equals_the_metrics_on_repeated_images(seed):
    dataset, results = make_random_scene(seed, ties=False)
    groups, thresholds = dataset.group_images(None), np.array([0.1, 0.3, 0.5, 0.7])
    weights = statistics.draw_weights(groups, 1, seed)
    _, resampled, _ = statistics.resample_served_metrics(
        metrics.match(dataset, results), thresholds, weights, groups
    )
    expected = metrics.compute_operating_points(
        metrics.match(*repeat_images(dataset, results, weights[:, 0])), thresholds
    ).pool_classes()
    np.testing.assert_allclose(resampled, [expected.precision, expected.recall, expected.f1])


@pytest.mark.parametrize(
    ("differences", "served_call", "overall_call", "verdict_start"),
    [
        ({}, "no measurable difference", "no measurable difference", "b shows no measurable difference"),
        ({"recall": (-0.1, 0.01)}, "no measurable difference", "no measurable difference", "b may differ"),
        ({"recall": (-0.1, 0.001)}, "worse", "worse", "b is worse than a as served"),
        ({"recall": (-0.1, 1e-4), "precision": (0.1, 1e-4)}, "mixed", "mixed", "b differs from a as served"),
        ({"recall": (-0.1, 1e-4), "f1": (0.1, 1e-4)}, "better", "better", "b is better than a as served"),
        ({"ap": (0.1, 0.01), "f1": (-0.1, 0.01)}, "worse", "mixed", "b is better than a in AP"),
        ({"ap": (0.1, 0.01)}, "no measurable difference", "better", "b is better than a: "),
    ],
)
def test_calls_combine_and_the_verdict_states_both(differences, served_call, overall_call, verdict_start):
    (comparison,) = finalize_comparisons([make_comparison(**differences)])
    assert (comparison.served_call, comparison.overall_call) == (served_call, overall_call)
    assert comparison.verdict.startswith(verdict_start)
    assert " AP (" in comparison.verdict
    assert " F1 (" in comparison.verdict


def test_served_tests_share_half_a_percent_over_all_comparisons_unless_ap_is_called():
    unclear, called = finalize_comparisons(
        [make_comparison(f1=(0.1, 1e-5)), make_comparison((0.1, 1e-3), f1=(0.1, 1e-3))]
    )
    assert (unclear.F1.p_adjusted, called.F1.p_adjusted) == pytest.approx((1e-5 * 10 * 6, 1e-3 * 5))


def test_equal_detectors_are_rarely_called_and_a_gain_is_significant():
    equal = [each.overall_call for each in simulate_comparisons(Shape(20, (20, 2)), 0, 100, seed=0)]
    assert equal.count("no measurable difference") >= 94
    gains = [each.call for each in simulate_comparisons(Shape(20, (20, 12, 8, 3)), 2, 10, seed=0)]
    assert gains.count("better") >= 9
