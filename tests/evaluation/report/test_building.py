import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from owlbench import InvalidInputError
from owlbench_eval.datasets import load_dataset
from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.report.schema import ClassDifference, Comparison, Difference
from tests.evaluation.metrics.scenes import (
    compute_pycocotools_metrics,
    make_dataset,
    make_noisy_results,
    make_results,
)


def build_two_run_report(dataset, **options):
    runs = [Run(name, make_noisy_results(dataset, seed)) for seed, name in enumerate("ab")]
    return build_report(dataset, runs, AnalysisOptions(**options))


def test_class_metrics_equal_pycocotools_and_empty_classes_are_excluded(make_labelled_dataset):
    dataset = make_labelled_dataset()
    run = build_two_run_report(dataset, max_detections=2).runs[0]
    expected = compute_pycocotools_metrics(dataset, make_noisy_results(dataset, 0), 2)
    names = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR100")
    actual = np.array([[getattr(entry, name) for name in names] for entry in run.classes], float)
    np.testing.assert_allclose(actual, expected[:, [0, 1, 2, 3, 4, 5, 8]], atol=1e-12)
    assert run.classes[4].AP is run.classes[4].F1 is None
    assert run.metrics["AP"] == pytest.approx(expected[:4, 0].mean())


def test_verdicts_are_plain_sentences(report):
    assert report.verdicts[0].startswith("bad is worse than good: -")
    assert (
        report.verdicts[1]
        == "same shows no measurable difference from good: 0.0 AP (95% interval 0.0 to 0.0). "
        "As served: 0.0 F1 (0.0 to 0.0)."
    )
    assert [entry.call for entry in report.comparisons[0].classes] == ["worse"] * 3 + ["too rare to tell"] * 2


def test_several_comparisons_get_holms_correction(report):
    first, second = report.comparisons
    assert (first.p_adjusted, second.p_adjusted) == (2 * first.AP.p, 1)


def test_a_difference_that_holm_does_not_confirm_is_not_called():
    boxes = [(image, 0, 0, 0, 9, 9) for image in range(60)]
    dataset = make_dataset(boxes, 60, "a")
    base, more = (make_results([(*box, 0.5) for box in boxes[:count]]) for count in (30, 35))
    runs = [Run("base", base), Run("more", more), *(Run(f"copy {n}", base) for n in range(5))]
    single = build_report(dataset, runs[:2], AnalysisOptions()).comparisons[0]
    assert single.call == single.classes[0].call == "better"
    corrected = build_report(dataset, runs, AnalysisOptions()).comparisons[0]
    assert corrected.call == corrected.classes[0].call == "no measurable difference"
    assert corrected.verdict.endswith("Among this many comparisons, that may be chance.")


def test_corrupting_one_common_class_flags_only_that_class(data_directory):
    dataset = load_dataset(data_directory / "coco-500")
    baseline, other = make_noisy_results(dataset, 0), make_noisy_results(dataset, 1)
    car = dataset.class_names.index("car")
    corrupted = replace(other, boxes_xywh=other.boxes_xywh + 500 * (other.classes == car)[:, None])
    (comparison,) = build_report(
        dataset, [Run("a", baseline), Run("b", corrupted)], AnalysisOptions()
    ).comparisons
    assert [(entry.name, entry.call) for entry in comparison.classes if entry.flagged] == [("car", "worse")]
    assert comparison.verdict.endswith("Worse on car.")


def test_largest_changes_limit_rare_classes_to_a_quarter():
    calls = {
        "worse": [-0.01],
        "no measurable difference": [0.02, -0.03, 0.001],
        "too rare to tell": [0.5, -0.9, 0.7],
    }
    classes = [ClassDifference(delta, name=str(delta), call=call) for call in calls for delta in calls[call]]
    changes = Comparison("a", "b", Difference(), classes=classes).get_largest_changes(4)
    assert [entry.delta for entry in changes] == [-0.01, -0.9, -0.03, 0.02]


def test_copies_of_a_frame_narrow_the_interval_unless_they_are_grouped():
    boxes = [(image, 0, 0, 0, 9, 9) for image in range(120)]
    dataset = replace(
        make_dataset(boxes, 120, "a"), file_names=tuple(f"{i // 10}/{i}.jpg" for i in range(120))
    )
    runs = [Run("half", make_results([(*box, 0.5) for box in boxes[:60]]))]
    ungrouped, grouped = (
        build_report(dataset, runs, AnalysisOptions(group_by=by)) for by in (None, "folder")
    )
    # A share of 0.5 among 120 images, or among 12 groups: t × sqrt(0.25 / (n - 1) × (n + 1) / (n - 1)).
    assert ungrouped.runs[0].intervals["AP"].high - 0.505 == pytest.approx(
        1.980 * (0.25 * 121) ** 0.5 / 119, abs=0.01
    )
    assert grouped.runs[0].intervals["AP"].high - 0.505 == pytest.approx(
        2.201 * (0.25 * 13) ** 0.5 / 11, abs=0.02
    )
    assert grouped.notices == ["With only 12 labelled groups, the intervals are rough."]


def test_the_same_seed_gives_the_same_file_and_another_seed_other_intervals(make_labelled_dataset):
    first, repeat, other = (build_two_run_report(make_labelled_dataset(), seed=seed) for seed in (1, 1, 2))
    assert first.to_json() == repeat.to_json()
    assert first.comparisons[0].AP.delta == other.comparisons[0].AP.delta
    assert first.comparisons[0].AP.low != other.comparisons[0].AP.low


def test_without_resamples_nothing_is_called(make_labelled_dataset):
    (comparison,) = build_two_run_report(make_labelled_dataset(), resamples=0).comparisons
    assert (comparison.AP.low, comparison.call, comparison.classes[0].call) == (
        None,
        "not tested",
        "not tested",
    )
    assert "may be chance" in comparison.verdict


def test_weighted_ap_uses_file_weights_and_defaults_to_one(make_labelled_dataset, tmp_path):
    (tmp_path / "weights.yaml").write_text("Cat: 3\ndog: 0\nunicorn: 50\n")
    report = build_two_run_report(make_labelled_dataset(), class_weights=tmp_path / "weights.yaml")
    expected = [
        np.average([entry.AP for entry in run.classes[:4]], weights=[3, 0, 1, 1]) for run in report.runs
    ]
    assert [run.weighted_AP for run in report.runs] == pytest.approx(expected)
    difference = report.comparisons[0].weighted_AP
    assert difference.low < difference.delta == pytest.approx(expected[1] - expected[0])


def test_serving_thresholds_come_from_the_vocabulary_or_the_option(report, make_labelled_dataset):
    assert [entry.threshold for entry in report.runs[1].classes[:2]] == [0.6, 0.1]
    assert report.runs[2].classes[0].threshold == 0.1
    low, high = (
        build_two_run_report(make_labelled_dataset(), threshold=threshold).runs[0] for threshold in (0, 1)
    )
    assert (low.classes[0].threshold, high.recall, high.precision) == (0, 0, None)
    assert low.metrics == high.metrics


def test_protocol_records_prompts_options_and_versions(report):
    protocol = report.protocol
    assert [protocol[key] for key in ("model", "revision", "nms", "images", "seed")] == [
        "owl",
        None,
        0.7,
        40,
        0,
    ]
    assert protocol["runs"][1]["prompts"]["dog"] == [["a photo of a dog"], ["a photo of a puppy"]]
    assert protocol["runs"][1]["background"] == [["a photo of a wall"]]
    assert protocol["runs"][0]["detections_hash"] == protocol["runs"][2]["detections_hash"]
    assert {"owlbench", "numpy", "torch"} <= set(protocol["versions"])


def test_examples_are_the_images_on_which_the_runs_disagree_most():
    boxes = [(image, 0, 20 * n, 0, 9, 9) for image in range(3) for n in range(3)]
    detections = [(*box, 0.5) for box in boxes]
    runs = [
        Run("all", make_results(detections)),
        Run("some", make_results([*detections[:5], (2, 0, 90, 0, 9, 9, 0.5)])),
    ]
    examples = build_report(make_dataset(boxes, 3, "a"), runs, AnalysisOptions()).examples
    assert [example.file_name for example in examples] == ["camera2/2.jpg", "camera1/1.jpg"]
    assert [(p.run, p.true, p.false, p.missed) for p in examples[0].panels] == [
        ("all", 3, 0, 0),
        ("some", 0, 1, 3),
    ]
    assert (examples[0].panels[1].boxes[0].outcome, examples[0].panels[1].boxes[0].xyxy) == (
        "false",
        (90, 0, 99, 9),
    )


def test_detections_are_freed_before_the_next_run_is_generated(make_labelled_dataset):
    dataset, references, live_counts = make_labelled_dataset(), [], []

    def make_run(name):
        gc.collect()
        live_counts.append(sum(reference() is not None for reference in references))
        results = make_noisy_results(dataset, 0)
        references.append(weakref.ref(results.boxes_xywh))
        return Run(name, results)

    build_report(dataset, map(make_run, "abc"), AnalysisOptions(resamples=0))
    assert live_counts == [0, 0, 0]


@pytest.mark.parametrize("boxes", [[], [(0, 0, 0, 0, 9, 9)]])
@pytest.mark.parametrize("detections", [[], [(0, 0, 0, 0, 9, 9, 0.5)]])
@pytest.mark.filterwarnings("error")
def test_minimal_inputs_give_a_complete_report(boxes, detections, tmp_path):
    runs = [Run("a", make_results(detections)), Run("b", make_results([]))]
    report = build_report(make_dataset(boxes, 1, "a"), runs, AnalysisOptions())
    report.save(tmp_path)
    assert report.runs[0].metrics["AP"] == (len(detections) if boxes else None)
    assert report.comparisons[0].call == "not tested"


@pytest.mark.parametrize(("names", "message"), [("", "at least one"), ("aa", "two runs are named 'a'")])
def test_empty_runs_and_duplicate_names_are_rejected(make_labelled_dataset, names, message):
    with pytest.raises(InvalidInputError, match=message):
        build_report(
            make_labelled_dataset(), [Run(name, make_results([])) for name in names], AnalysisOptions()
        )
