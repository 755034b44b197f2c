import numpy as np
import pytest

from owlbench_eval import tune
from owlbench_eval.datasets import load_dataset
from owlbench_eval.tuning.advice.learning_curve import describe_learning_curve
from tests.evaluation.tuning.synthetic import write_dataset

pytestmark = pytest.mark.usefixtures("encoder")


def test_the_curve_runs_from_the_start_to_the_last_stage_whatever_is_held_out(train, holdout, out, tmp_path):
    other = write_dataset(tmp_path / "other", range(200, 205))
    tuning, other_tuning = (
        tune(train, holdout=each, out=out, effort="quick").tuning for each in (holdout, other)
    )
    advice, stage_ap = tuning["advice"], {stage["name"]: stage["AP"] for stage in tuning["stages"]}
    curve = advice["learning_curve"]
    assert [point["images"] for point in curve] == [0, 4, 9, 18]  # of the 18 images outside each fold
    assert (
        stage_ap["start"] == curve[0]["AP"] < curve[1]["AP"] < curve[-1]["AP"] == stage_ap["box refinement"]
    )
    assert not advice["tiles"]["recommended"]
    assert not any(entry["needs_labels"] for entry in advice["classes"])
    assert advice == other_tuning["advice"]


def test_a_rare_class_and_small_uncovered_objects_are_named(tmp_path, holdout, out):
    def add_small_boxes(content):
        content["categories"].append({"id": 4, "name": "speck"})
        content["annotations"] += [
            {"image_id": n % 2, "category_id": 4, "bbox": [4 * n, 97, 2, 2]} for n in range(24)
        ]

    dataset = write_dataset(tmp_path / "data", range(24), edit=add_small_boxes)
    advice = tune(dataset, holdout=holdout, out=out, effort="quick").tuning["advice"]
    sides = np.sqrt(load_dataset(dataset).truth.boxes_xywh[:, 2:].prod(axis=1)) / 100 * np.sqrt(40)
    expected = {"median_side": np.median(sides), "small": np.mean(sides < 1.5), "uncovered": 24 / 96}
    assert advice["tiles"] == pytest.approx(expected | {"recommended": True})
    assert advice["suggestions"][1] == "Classes that need more labels: speck (24 boxes in 2 images)."
    assert advice["suggestions"][2].startswith("Try --tiles 2x2, at 5 times")


@pytest.mark.parametrize(
    ("start_ap", "low", "high", "expected"),
    [
        (0.1, 0.005, 0.03, "Label more images"),
        (0.1, -0.01, 0.015, "More images of the same kind will add little"),
        (0.1, -0.03, 0.05, "More images may help"),
        (0.1, None, None, "Label more images: there are too few"),
        (0.41, 0, 0, "Learning from these images did not beat the start"),
    ],
)
def test_the_suggestion_follows_the_last_gain(start_ap, low, high, expected):
    points = (0, start_ap), (10, 0.4), (20, 0.41)
    curve = [{"images": count, "AP": ap, "gain_low": low, "gain_high": high} for count, ap in points]
    assert describe_learning_curve(curve, "normal").startswith(expected)
