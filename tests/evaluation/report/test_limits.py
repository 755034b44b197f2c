from dataclasses import replace

import pytest

from owlbench import Vocabulary
from owlbench_cli.report_view import print_report
from owlbench_eval.detection_limits import DetectionLimits, fit_limits
from owlbench_eval.metrics import match, summarize
from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.report.render.page import render_page
from tests.evaluation.metrics.scenes import make_dataset, make_results


def make_grid_scene(object_count, class_count=1, **dataset_options):
    """Return two images with `object_count` disjoint boxes each, and perfect detections of them."""
    boxes = [
        (image, index % class_count, index % 30 * 10, index // 30 * 10, 8, 8)
        for image in range(2)
        for index in range(object_count)
    ]
    dataset = make_dataset(boxes, 2, "abcdefgh"[:class_count], **dataset_options)
    return dataset, make_results([(*box, 0.9) for box in boxes])


@pytest.mark.parametrize("class_count", [1, 8])
def test_perfect_detections_of_400_objects_score_one_and_have_no_errors(class_count):
    dataset, results = make_grid_scene(400, class_count)
    assert summarize(match(dataset, results)).metrics["AP"] == pytest.approx(1)
    report = build_report(dataset, [Run("perfect", results)], AnalysisOptions(resamples=0))
    (run,) = report.runs
    assert [run.metrics["AP"], run.metrics["AR100"], run.F1, run.VOC_AP] == pytest.approx([1] * 4)
    assert [error.count for error in run.errors] == [0] * 6
    assert sum(cell.count for cell in run.confusions if cell.labelled == cell.detected) == 800
    assert report.notices == []


@pytest.mark.parametrize(
    ("object_count", "class_count", "expected"),
    [
        (0, 1, (100, 100, 300)),
        (100, 1, (100, 100, 300)),
        (101, 1, (300, 300, 300)),
        (300, 3, (100, 600, 300)),
        (400, 2, (400, 800, 800)),
    ],
)
def test_a_limit_is_raised_only_if_an_image_exceeds_its_default(object_count, class_count, expected):
    assert fit_limits(make_grid_scene(object_count, class_count)[0]) == DetectionLimits(*expected)


def test_crowds_do_not_raise_a_limit():
    assert fit_limits(make_grid_scene(101, crowd=[0, 101])[0]).max_detections == 100


def test_an_explicit_top_k_is_honoured_but_tuning_refits_a_resolved_default(tmp_path):
    dataset, _ = make_grid_scene(400)
    plain, explicit = Vocabulary("a"), Vocabulary("a", options={"top_k": 300})
    plain.resolve(["a"]).save(tmp_path / "resolved.yaml")
    resolved = Vocabulary.load(tmp_path / "resolved.yaml")
    vocabularies = plain, explicit, resolved, plain.resolve(["a"], top_k=350)
    assert [fit_limits(dataset, each).top_k for each in vocabularies] == [800, 300, 300, 350]
    assert [fit_limits(dataset, each, tuning=True).top_k for each in vocabularies] == [800, 300, 800, 350]
    assert fit_limits(dataset, explicit, top_k=7, max_detections=5) == DetectionLimits(5, 5, 7)


def test_explicit_limits_below_the_object_count_apply_with_a_notice():
    dataset, results = make_grid_scene(400)
    run = Run("resolved", results, Vocabulary("a").resolve(["a"]))
    report = build_report(dataset, [run], AnalysisOptions(resamples=0, max_detections=100))
    assert report.runs[0].recall == 100 / 400
    max_detections_notice, top_k_notice = report.notices
    assert "--max-detections is 100" in max_detections_notice
    assert "600 of 800" in max_detections_notice
    assert "'resolved' has top_k 300" in top_k_notice
    assert "200 of 800" in top_k_notice
    assert "--top-k 800" in top_k_notice


def test_the_json_the_page_and_the_terminal_state_the_limits(capsys):
    dataset, results = make_grid_scene(400, 2)
    run = Run("perfect", results, Vocabulary("a").resolve("ab", top_k=900))
    report = build_report(dataset, [run], AnalysisOptions(resamples=0))
    assert (report.protocol["max_detections"], report.protocol["max_diagnosed"]) == (400, 800)
    print_report(report)
    expected = "Scored on up to 400 detections per class and image; top_k is 900."
    assert expected in capsys.readouterr().out
    assert expected in render_page(report)
    assert "up to 100 detections" in render_page(replace(report, protocol={}))
