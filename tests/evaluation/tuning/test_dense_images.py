"""Images with 400 objects of one class, above both default limits on detections."""

from dataclasses import replace

import numpy as np
import pytest

from owlbench import Vocabulary
from owlbench.regions import Regions
from owlbench_eval import evaluate, tune
from owlbench_eval.metrics import match
from tests.evaluation.tuning.synthetic import DIMENSION, IMAGE_SIDE, write_dataset

GRID_SIDE, OBJECT_COUNT = 22, 400
CELL_CORNERS = np.indices((GRID_SIDE, GRID_SIDE)).reshape(2, -1).T / GRID_SIDE
CELL_SIDE = 0.8 / GRID_SIDE
VOCABULARY = Vocabulary({"aa": "apple"})


@pytest.fixture
def dense_dataset(encoder, tmp_path):
    """Write a data set with one region per grid cell; `apple` detects the first OBJECT_COUNT, the objects."""
    rng, region_count = np.random.default_rng(0), len(CELL_CORNERS)

    def embed_images(images, tiles=None):
        for _ in images:
            embeddings = rng.normal(size=(region_count, DIMENSION))
            embeddings[:OBJECT_COUNT, 0] += 8
            yield Regions(
                np.hstack([CELL_CORNERS, CELL_CORNERS + CELL_SIDE]).astype(np.float32),
                (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float16),
                np.full(region_count, -0.6, np.float32),
                np.full(region_count, 8, np.float32),
                IMAGE_SIDE,
                IMAGE_SIDE,
                1,
            )

    def label_cells(content):
        content["annotations"] = [
            {
                "image_id": image["id"],
                "category_id": 1,
                "bbox": [*corner, CELL_SIDE * IMAGE_SIDE, CELL_SIDE * IMAGE_SIDE],
            }
            for image in content["images"]
            for corner in (CELL_CORNERS[:OBJECT_COUNT] * IMAGE_SIDE).tolist()
        ]

    encoder.info, encoder.embed_images = replace(encoder.info, regions=region_count), embed_images
    return write_dataset(tmp_path / "dense", range(8), ids={"aa": 1}, edit=label_cells)


def test_evaluate_scores_every_object_by_default(dense_dataset):
    report = evaluate(dense_dataset, VOCABULARY, resamples=0)
    assert report.runs[0].metrics["AP"] > 0.99
    assert report.notices == []


@pytest.mark.parametrize("initial", [VOCABULARY, VOCABULARY.resolve(["aa"])], ids=["plain", "resolved"])
def test_tune_writes_a_top_k_and_a_threshold_that_serve_every_object(dense_dataset, out, initial):
    report = tune(dense_dataset, initial, out=out, effort="quick")
    assert Vocabulary.load(out).get_decode_options().top_k == 2 * OBJECT_COUNT
    assert min(report.runs[1].recall, report.runs[1].precision) > 0.99
    assert report.tuning["stages"][0]["AP"] > 0.99


def test_tune_uses_explicit_limits_in_every_stage(dense_dataset, out, monkeypatch):
    limits = set()

    def record_limit(dataset, results, max_detections):
        limits.add(max_detections)
        return match(dataset, results, max_detections)

    monkeypatch.setattr("owlbench_eval.tuning.cross_validation.match", record_limit)
    report = tune(dense_dataset, VOCABULARY, out=out, max_detections=200, top_k=350, effort="quick")
    assert limits == {report.protocol["max_detections"]} == {200}
    assert Vocabulary.load(out).get_decode_options().top_k == 350
    # Half of the objects can be matched: 51 of the 101 recall points.
    assert report.tuning["stages"][0]["AP"] == report.runs[1].metrics["AP"] == pytest.approx(51 / 101)


def test_tune_fits_top_k_to_a_holdout_that_is_denser_than_the_training_set(dense_dataset, out, tmp_path):
    sparse_dataset = write_dataset(tmp_path / "sparse", range(100, 108), ids={"aa": 1})
    report = tune(sparse_dataset, VOCABULARY, holdout=dense_dataset, words_only=True, out=out)
    assert Vocabulary.load(out).get_decode_options().top_k == 2 * OBJECT_COUNT
    assert report.runs[0].metrics["AP"] > 0.99
