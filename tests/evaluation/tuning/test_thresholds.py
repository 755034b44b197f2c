from dataclasses import replace

import numpy as np
import pytest

from owlbench import Vocabulary
from owlbench_eval import evaluate, tune
from owlbench_eval.datasets import Results, load_dataset
from owlbench_eval.metrics import match
from owlbench_eval.tuning.options import Target
from owlbench_eval.tuning.stages.thresholds import choose_thresholds, find_target_threshold
from tests.evaluation.tuning.synthetic import CLASS_NAMES, write_dataset


@pytest.mark.parametrize(
    ("outcomes", "box_count", "target", "kept_count", "status"),
    [
        # Wilson's lower bounds at one standard error: 10/10 is 0.909, 12/13 is 0.817, 13/16 is 0.698.
        ("1" * 10 + "011001", 20, Target("precision", 0.8), 13, "reached"),
        ("1" * 10 + "011001", 20, Target("precision", 0.9), 10, "reached"),
        ("1" * 10 + "011001", 20, Target("precision", 0.95), 10, "uncertain"),
        ("0101" + "0" * 9 + "1", 20, Target("precision", 0.9), 4, "unreachable"),
        # 10/20 is 0.391, 12/20 is 0.488, 13/20 is 0.539.
        ("1" * 10 + "011001", 20, Target("recall", 0.45), 13, "reached"),
        ("1" * 10 + "011001", 20, Target("recall", 0.6), 16, "uncertain"),
        ("1" * 10 + "0110010", 20, Target("recall", 0.7), 16, "unreachable"),
    ],
)
def test_the_threshold_keeps_the_expected_detections(outcomes, box_count, target, kept_count, status):
    scores = np.linspace(0.9, 0.1, len(outcomes))
    threshold, actual = find_target_threshold(scores, np.array(list(outcomes), np.int8), box_count, target)
    assert ((scores >= threshold).sum(), actual) == (kept_count, status)


def test_detections_with_equal_scores_are_counted_together():
    scores, outcomes = np.full(40, 0.5), np.repeat(np.int8([1, 0]), 20)
    assert find_target_threshold(scores, outcomes, 20, Target("precision", 0.8))[1] == "unreachable"


def test_a_reached_precision_usually_holds_in_the_population():
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(200):  # a score is its detection's probability, so the precision above t is (1 + t) / 2
        scores = np.sort(rng.random(150))[::-1]
        outcomes = (rng.random(150) < scores).astype(np.int8)
        threshold, status = find_target_threshold(scores, outcomes, 100, Target("precision", 0.8))
        thresholds += [threshold] * (status == "reached")
    assert len(thresholds) > 150
    assert np.mean(np.array(thresholds) >= 0.6) > 0.75


def test_a_class_with_few_boxes_in_a_subset_gets_the_pooled_threshold(train):
    dataset = load_dataset(train).select_images(range(12))
    rows = (dataset.truth.classes < 2) | ((dataset.truth.classes == 2).cumsum() == 1)
    truth = dataset.truth.select_rows(rows)
    scores = np.where(truth.classes == 2, 0.9, 0.6)
    results = Results(  # each box, and a false positive beside it
        *(np.tile(column, 2) for column in (truth.images, truth.classes)),
        np.concatenate([truth.boxes_xywh, truth.boxes_xywh + np.array([500, 0, 0, 0])]),
        np.concatenate([scores, np.full(len(scores), 0.2)]),
    )
    matches, clusters = match(replace(dataset, truth=truth), results), np.arange(12, dtype=np.int32)
    selection = choose_thresholds(Vocabulary(CLASS_NAMES), matches, clusters, Target("recall", 0.8))
    assert selection.selected == dict.fromkeys(CLASS_NAMES, 0.4)
    assert selection.evidence["cc"] == {"status": "pooled", "boxes": 1, "true": 1, "false": 0}
    assert selection.best_f1 == {"aa": 0.4, "bb": 0.4}


@pytest.mark.usefixtures("encoder")
def test_the_held_out_rates_are_those_that_evaluate_measures(train, holdout, out):
    options = {"holdout": holdout, "effort": "quick", "class_thresholds": {"cc": 0.25}}
    best_f1_run = tune(train, out=out, **options).runs[1]
    point = tune(train, out=out, min_recall=0.3, **options).tuning["operating_point"]
    run = evaluate(holdout, out, resamples=0).runs[0]
    for key, expected in ("held_out", run), ("best_f1", best_f1_run):
        assert (point[key]["precision"], point[key]["recall"]) == (expected.precision, expected.recall)
        assert [entry[key]["recall"] for entry in point["classes"]] == [
            each.recall for each in expected.classes
        ]
    assert 0.3 <= run.recall < best_f1_run.recall
    assert (point["classes"][2]["out_of_fold"], point["classes"][2]["held_out"]["threshold"]) == (None, 0.25)


@pytest.mark.usefixtures("encoder")
def test_an_unreachable_target_is_stated(tmp_path, holdout, out):
    def add_undetectable_boxes(content):
        content["annotations"] += [
            {"image_id": image["id"], "category_id": 1, "bbox": [0, 97, 2, 2]} for image in content["images"]
        ]

    dataset = write_dataset(tmp_path / "data", range(24), edit=add_undetectable_boxes)
    report = tune(dataset, holdout=holdout, out=out, effort="quick", min_recall=0.9)
    box_count = int((load_dataset(dataset).truth.classes == 0).sum())
    expected = (
        f"A recall of 90% cannot be reached in cross-validation for aa ({box_count - 24} of {box_count})."
    )
    assert any(notice.startswith(expected) for notice in report.notices)
