import numpy as np
import pytest

from owlbench import Client, InvalidInputError, Vocabulary
from owlbench_eval import tune
from owlbench_eval.datasets import Results, load_dataset
from owlbench_eval.metrics import match, summarize
from owlbench_eval.tuning.stages import second_stage
from owlbench_server import Detector
from owlbench_server.rpc import serving


def compute_served_ap(client, dataset, vocabulary):
    paths = dataset.get_image_paths()
    detections = list(client.detect_many(paths, vocabulary=vocabulary, threshold=0))
    boxes = np.concatenate([each.boxes for each in detections], dtype=np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    results = Results(
        np.repeat(np.arange(len(detections), dtype=np.int32), [len(each.scores) for each in detections]),
        np.array(
            [dataset.class_names.index(label) for each in detections for label in each.labels], np.int32
        ),
        boxes,
        np.concatenate([each.scores for each in detections], dtype=np.float64),
    )
    return summarize(match(dataset, results)).metrics["AP"]


def test_an_open_detector_tunes_and_stays_open(train, out, tiny_detector, tmp_path):
    report = tune(train, limit=6, out=out, effort="quick", model=tiny_detector, cache=tmp_path / "cache")
    assert report.protocol["fingerprint"] == tiny_detector.info.fingerprint
    assert tiny_detector.detect(train.parent / "0.png", vocabulary=Vocabulary.load(out)).width == 100


@pytest.mark.real_model
def test_the_served_file_gives_the_reported_ap_and_another_model_refuses_it(
    data_directory, out, tiny_detector, monkeypatch
):
    monkeypatch.setattr(second_stage, "STEP_COUNTS", {"normal": (60, 10)})
    dataset_path = data_directory / "blood-cells/train"
    with Detector(device="cpu") as detector, serving(detector) as address, Client(address) as client:
        report = tune(dataset_path, limit=14, out=out, server=address)
        dataset = load_dataset(dataset_path)
        holdout = dataset.select_images(
            [dataset.file_names.index(name) for name in report.tuning["held_out"]]
        )
        tuned = Vocabulary.load(out)
        assert tuned.learned.classes
        assert tuned.second_stage
        assert report.runs[1].metrics["AP"] > 0.25
        assert compute_served_ap(client, holdout, tuned) == pytest.approx(
            report.runs[1].metrics["AP"], abs=0.001
        )
    with pytest.raises(InvalidInputError, match="was tuned for the model"):
        tiny_detector.detect(holdout.image_path(0), vocabulary=tuned)
