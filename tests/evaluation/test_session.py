"""`evaluate` on open models and loaded data sets, and its handling of several vocabularies."""

import pytest

from owlbench import Client, InvalidInputError, Vocabulary
from owlbench_eval import evaluate
from owlbench_eval.datasets import load_dataset
from owlbench_server.rpc import serving
from tests.samples import PHOTOS, write_dataset, write_photos


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, tiny_detector):
    return write_dataset(tmp_path_factory.mktemp("data"), tiny_detector, count=3)


def test_open_models_give_the_same_metrics_and_stay_open(dataset, tiny_model, tiny_detector, tmp_path):
    expected = evaluate(dataset, model=tiny_model, precision="float32", resamples=0).runs[0].metrics["AP"]
    assert expected > 0
    with serving(tiny_detector) as address, Client(address) as client:
        for index, options in enumerate([{"model": tiny_detector}, {"model": client}, {"server": client}]):
            report = evaluate(load_dataset(dataset), cache=tmp_path / str(index), resamples=0, **options)
            assert report.runs[0].metrics["AP"] == pytest.approx(expected, abs=1e-6)
            assert any("built-in vocabulary" in notice for notice in report.notices) == (index > 0)
        assert len(client.detect(PHOTOS[0], "cat", threshold=0, top_k=1)) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": 7}, "a Detector or a Client, not int"),
        ({"server": 50051}, "an address or a Client, not int"),
        ({"ray": "local"}, "open Detector; leave out `ray`"),
        ({"precision": "int8"}, "at float32, not int8"),
    ],
)
def test_invalid_or_conflicting_model_options_are_rejected(dataset, tiny_detector, options, expected):
    with pytest.raises(InvalidInputError, match=expected):
        evaluate(dataset, **{"model": tiny_detector} | options)


def test_vocabulary_files_with_one_name_are_named_after_their_paths(dataset, tiny_detector, tmp_path):
    names_by_file = {"a/x.yaml": "x", "b/x.yaml": "x", "b/copy.yaml": "x", "b/photo.yaml": "photo"}
    for file_name, name in names_by_file.items():
        Vocabulary(name=name).save(tmp_path / file_name)
    sources = ["photo", *(tmp_path / file_name for file_name in names_by_file)]
    report = evaluate(dataset, sources, model=tiny_detector, resamples=0, out=tmp_path / "out")
    assert [run.name for run in report.runs] == ["photo", "a/x", "b/x", "copy", "photo-2"]
    assert len(list((tmp_path / "out" / "vocabularies").glob("*.yaml"))) == 5
    with pytest.raises(InvalidInputError, match="two runs are named 'x'"):
        evaluate(dataset, [sources[1], sources[1]], model=tiny_detector)


def test_classes_without_names_need_phrases(tiny_detector, tmp_path):
    write_photos(tmp_path / "images", 1)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "000.txt").write_text("0 0.5 0.5 0.2 0.2\n1 0.2 0.2 0.1 0.1\n")
    (tmp_path / "data.yaml").write_text("val: images\nnc: 2\n")
    with pytest.raises(InvalidInputError, match="no names for unnamed_1,"):
        evaluate(tmp_path, Vocabulary({"unnamed_0": "cat"}), model=tiny_detector)
    report = evaluate(tmp_path, Vocabulary({"unnamed_0": "cat", "unnamed_1": "dog"}), model=tiny_detector)
    assert [run.name for run in report.runs] == ["vocabulary"]


def test_prompt_notices_reach_the_report(dataset, tiny_detector):
    vocabulary = Vocabulary({"cat": "cat, kitten", "dog": "狗"}, name="mine")
    report = evaluate(dataset, vocabulary, model=tiny_detector, resamples=0)
    notices = [notice for notice in report.notices if notice.startswith("In the vocabulary 'mine'")]
    assert len(notices) == 2
    assert "['cat', 'kitten']" in notices[0]
    assert "Translate '狗'" in notices[1]


def test_every_long_prompt_of_every_vocabulary_is_listed(dataset, tiny_detector):
    # Each of these words is one token, and the tiny model takes 38.
    first = Vocabulary({"cat": "cat " * 39, "dog": "dog " * 50, "cup": "cup " * 38}, name="a", templates="{}")
    second = Vocabulary({"cup": "car " * 41}, name="b", templates="{}")
    with pytest.raises(InvalidInputError, match="2 prompts are too long; the limit is 38") as error_info:
        evaluate(dataset, [first, second], model=tiny_detector)
    message = str(error_info.value)
    assert all(text in message for text in ("cat ': 39 tokens", "dog ': 50 tokens", "too long: 41 tokens"))
    assert "cup" not in message
