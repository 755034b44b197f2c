import json

import numpy as np
import pytest

from owlbench import InvalidInputError
from owlbench_eval import evaluate, score
from owlbench_eval.datasets import load_dataset
from tests.samples import write_dataset

IMAGE_COUNT, RARE_CLASS = 500, 5
SAMPLE = set(np.random.default_rng(1).permutation(IMAGE_COUNT)[:50].tolist())


def make_boxes(max_object_count):
    generator = np.random.default_rng(0)
    return [
        {
            "image_id": image,
            "category_id": int(generator.choice(6, p=[0.4, 0.2, 0.2, 0.1, 0.09, 0.01])),
            "bbox": [20 * slot, 0, 15, 15],
        }
        for image in range(IMAGE_COUNT)
        for slot in range(generator.integers(max_object_count) + 1)
    ]


BOXES, SINGLE_BOXES = make_boxes(6), make_boxes(1)


@pytest.fixture
def score_boxes(tmp_path):
    def score_runs(labels, *runs, **options):
        images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(IMAGE_COUNT)]
        categories = [{"id": index, "name": f"class {index}"} for index in range(6)]
        (tmp_path / "labels.json").write_text(
            json.dumps({"images": images, "categories": categories, "annotations": labels})
        )
        paths = [tmp_path / f"run{index}.json" for index in range(len(runs))]
        for path, boxes in zip(paths, runs, strict=True):
            path.write_text(json.dumps([{**box, "score": 0.9} for box in boxes]))
        return score(tmp_path / "labels.json", paths, resamples=0, **options)

    return score_runs


def select_boxes(boxes, image_ids):
    return [box for box in boxes if box["image_id"] in image_ids]


@pytest.mark.parametrize(
    ("labels", "boxes"),
    [
        (BOXES, select_boxes(BOXES, SAMPLE)),
        (BOXES, select_boxes(BOXES, range(0, IMAGE_COUNT, 2))),
        (SINGLE_BOXES, select_boxes(SINGLE_BOXES, range(100, 150))),
        (SINGLE_BOXES, select_boxes(SINGLE_BOXES, range(400)) * 20),
    ],
    ids=["sample", "half", "block", "interrupted-without-threshold"],
)
def test_a_partial_run_is_refused(score_boxes, labels, boxes):
    image_count = len({box["image_id"] for box in boxes})
    with pytest.raises(
        InvalidInputError, match=f"run1.json.*only {image_count} of the 500.*`only_result_images`"
    ):
        score_boxes(labels, labels, boxes)


def test_a_limit_sample_is_named_as_the_cause(score_boxes, tmp_path):
    score_boxes(SINGLE_BOXES, [])
    sample = load_dataset(tmp_path / "labels.json", limit=50, need_images=False).image_ids
    boxes = select_boxes(SINGLE_BOXES, sample)
    with pytest.raises(InvalidInputError, match="a `--limit` sample"):
        score_boxes(SINGLE_BOXES, boxes)
    assert score_boxes(SINGLE_BOXES, boxes, limit=50).runs[0].metrics["AP"] == 1


@pytest.mark.parametrize(
    ("labels", "boxes"),
    [
        (BOXES, BOXES[::30]),
        (BOXES, BOXES[::3]),
        (SINGLE_BOXES, SINGLE_BOXES[::10]),
        (BOXES, [box for box in BOXES if box["category_id"] == RARE_CLASS]),
        (BOXES, [{**box, "bbox": [0, 50, 9, 9]} for box in BOXES[::10]]),
        (BOXES, select_boxes(BOXES, [7])),
        (BOXES, []),
    ],
    ids=["high-threshold", "low-recall", "one-object", "rare-class", "poor", "one-image", "empty"],
)
def test_a_sparse_complete_run_is_scored(score_boxes, labels, boxes):
    report = score_boxes(labels, boxes)
    assert (report.protocol["images"], report.protocol["runs"][0]["detections"]) == (500, len(boxes))


def test_only_result_images_scores_every_run_on_the_partial_runs_images(score_boxes):
    report = score_boxes(BOXES, BOXES, select_boxes(BOXES, SAMPLE), BOXES[::30], only_result_images=True)
    assert [run.metrics["AP"] for run in report.runs[:2]] == [1, 1]
    assert (report.protocol["images"], report.protocol["only_result_images"]) == (50, True)
    assert "only the 50 of 500 images" in report.notices[0]


def test_detections_of_excluded_classes_mark_an_image_as_processed(score_boxes):
    report = score_boxes(BOXES, select_boxes(BOXES, SAMPLE), classes=["class 3"], only_result_images=True)
    assert report.protocol["images"] == 50


def test_runs_with_no_image_in_common_are_refused(score_boxes):
    with pytest.raises(InvalidInputError, match="leaves no image"):
        score_boxes(
            BOXES, select_boxes(BOXES, range(50)), select_boxes(BOXES, range(50, 99)), only_result_images=True
        )


def test_all_images_counts_the_other_images_as_missed(score_boxes):
    report = score_boxes(BOXES, select_boxes(BOXES, SAMPLE), all_images=True)
    assert report.runs[0].metrics["AP"] < 0.2
    assert "450 of the 500 images" in report.notices[0]


def test_evaluate_runs_vocabularies_on_the_result_images_only(tiny_detector, tiny_model, tmp_path):
    labels = write_dataset(tmp_path, tiny_detector, count=30)
    boxes = select_boxes(json.loads(labels.read_text())["annotations"], range(8))
    (results := tmp_path / "other.json").write_text(json.dumps([{**box, "score": 1} for box in boxes]))
    options = {"results": results, "model": tiny_model, "precision": "float32", "resamples": 0}
    with pytest.raises(InvalidInputError, match="`only_result_images`"):
        evaluate(labels, **options)
    report = evaluate(labels, only_result_images=True, **options)
    assert (report.protocol["images"], report.runs[1].metrics["AP"]) == (7, 1)
