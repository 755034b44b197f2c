"""`evaluate` and `tune` on images with more objects than the default limits on detections."""

import json
from dataclasses import replace

import numpy as np
import pytest

from owlbench import Vocabulary
from owlbench.regions import Regions
from owlbench_eval import evaluate, tune
from tests.evaluation.tuning.synthetic import DIMENSION, IMAGE_SIDE, write_dataset

OBJECT_COUNT = 400
CORNERS = np.indices((20, 20)).reshape(2, -1).T / 20
BOXES_XYXY = np.hstack([CORNERS, CORNERS + 0.04]).astype(np.float32)
VOCABULARY = Vocabulary({"aa": "apple"}, name="start")


@pytest.fixture
def dense_dataset(encoder, tmp_path):
    """Write a data set in which every region is an object of the class `aa`, which `apple` detects."""

    def embed_images(images, tiles=None):
        embeddings = np.tile(np.eye(DIMENSION, dtype=np.float16)[0], (OBJECT_COUNT, 1))
        shift, scale = np.linspace(-0.6, -0.5, OBJECT_COUNT, dtype=np.float32), np.full(OBJECT_COUNT, 8, "f4")
        return (Regions(BOXES_XYXY, embeddings, shift, scale, IMAGE_SIDE, IMAGE_SIDE, 1) for _ in images)

    encoder.embed_images, encoder.info = embed_images, replace(encoder.info, regions=OBJECT_COUNT)
    path = write_dataset(tmp_path / "dense", range(6), ids={"aa": 1})
    annotations = [
        {"image_id": image_id, "category_id": 1, "bbox": [*corner, 4, 4]}
        for image_id in range(6)
        for corner in (CORNERS * IMAGE_SIDE).tolist()
    ]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"annotations": annotations}))
    return path


def test_perfect_detections_score_1_unless_top_k_is_given(dense_dataset):
    assert evaluate(dense_dataset, VOCABULARY, resamples=0).runs[0].metrics["AP"] == pytest.approx(1)
    limited = evaluate(dense_dataset, VOCABULARY, resamples=0, top_k=200)
    assert limited.runs[0].metrics["AP"] == pytest.approx(0.5, abs=0.01)


def test_a_tuned_vocabulary_can_report_every_object(dense_dataset, out):
    report = tune(dense_dataset, VOCABULARY, out=out, resamples=0, effort="quick")
    assert report.runs[1].metrics["AP"] == pytest.approx(1)
    assert report.tuning["stages"][0]["AP"] == pytest.approx(1)
    assert Vocabulary.load(out).get_decode_options().top_k >= OBJECT_COUNT
