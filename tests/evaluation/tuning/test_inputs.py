import shutil
from pathlib import Path

import pytest

from owlbench import InvalidInputError, Vocabulary
from owlbench.vocabulary.second_stage import NetworkWeights, SecondStage, SecondStageSettings
from owlbench_eval import tune
from owlbench_eval.datasets import load_dataset
from owlbench_eval.tuning import fitting
from owlbench_eval.tuning.inputs import drop_second_stage, load_tuning_data
from owlbench_eval.tuning.output import choose_tuned_name
from tests.evaluation.tuning.synthetic import make_noise_image, write_dataset

pytestmark = pytest.mark.usefixtures("encoder")


def test_a_holdout_with_other_ids_and_order_is_aligned_by_name(train, holdout, out, tmp_path):
    other = write_dataset(tmp_path / "other", range(100, 116), ids={"cc": 0, "aa": 7, "bb": 1})
    assert (
        tune(train, holdout=other, out=out, effort="quick").runs
        == tune(train, holdout=holdout, out=out, effort="quick").runs
    )


def test_the_holdout_can_be_another_split(out, tmp_path):
    write_dataset(tmp_path / "set/train", range(8))
    write_dataset(tmp_path / "set/valid", range(8, 13))
    report = tune(tmp_path / "set", split="train", holdout_split="valid", words_only=True, out=out)
    assert (report.tuning["images"], report.protocol["images"]) == (8, 5)


def test_the_holdout_falls_back_to_the_training_image_directory(out, tmp_path):
    (tmp_path / "labels").mkdir()
    for name, seeds in ("a", range(8)), ("b", range(8, 13)):
        write_dataset(tmp_path / "elsewhere/photos", seeds).rename(tmp_path / "labels" / f"{name}.json")
    labels = tmp_path / "labels"
    report = tune(
        labels / "a.json",
        holdout=labels / "b.json",
        images=tmp_path / "elsewhere/photos",
        out=out,
        effort="quick",
    )
    assert report.protocol["images"] == 5


def test_the_holdout_is_not_reloaded_after_an_error_other_than_missing_images(train):
    def load_or_raise(source, *, images, **options):
        image_directories.append(images)
        if source != train:
            raise InvalidInputError("invalid labels")
        return load_dataset(source, images=images, **options)

    image_directories = []
    with pytest.raises(InvalidInputError, match="invalid labels"):
        load_tuning_data(load_or_raise, train, train.parent, None, None, None, "other.json", None, None)
    assert image_directories == [train.parent, None]


def test_a_holdout_with_a_training_image_under_another_name_is_refused(train, out, tmp_path, encoder):
    leaky = write_dataset(tmp_path / "leaky", [3, 100, 101], name="copy-{seed}.png")
    with pytest.raises(InvalidInputError, match=r"1 training image.*copy-3\.png"):
        tune(train, holdout=leaky, out=out)
    assert (encoder.encoded_image_count, out.exists()) == (0, False)


def test_a_holdout_with_a_resaved_training_image_gets_a_notice(train, out, tmp_path):
    leaky = write_dataset(tmp_path / "leaky", range(100, 104))
    make_noise_image(3).save(leaky.parent / "101.png", "JPEG", quality=95, subsampling=0)
    report = tune(train, holdout=leaky, words_only=True, out=out)
    assert "near-duplicates of 1 held-out image, such as 101.png" in report.notices[0]


def test_the_holdout_consists_of_whole_groups(out, tmp_path):
    frames = write_dataset(tmp_path / "frames", range(24), name="cam{group}/{seed}.png")
    report = tune(frames, group_by="folder", words_only=True, out=out)
    cameras = {name.partition("/")[0] for name in report.tuning["held_out"]}
    assert (len(cameras), report.protocol["images"], report.protocol["groups"]) == (2, 8, 2)


@pytest.mark.parametrize(("name", "group_by"), [("", None), ("{seed}/", "folder")])
def test_roboflow_siblings_share_a_split_and_a_fold(out, tmp_path, monkeypatch, name, group_by):
    def record_folds(runner, clusters, folds, *arguments):
        source_folds.update(zip(map(get_source, runner.dataset.file_names), folds, strict=True))
        return validator_type(runner, clusters, folds, *arguments)

    def get_source(file_name):
        return file_name.rpartition("/")[2].partition(".rf.")[0]

    validator_type, source_folds = fitting.CrossValidator, set()
    monkeypatch.setattr(fitting, "CrossValidator", record_folds)
    export = write_dataset(tmp_path / "export", range(40), name=name + "{group}_jpg.rf.{seed:032x}.png")
    report = tune(export, words_only=True, out=out, group_by=group_by)
    held_out_sources = set(map(get_source, report.tuning["held_out"]))
    assert (len(held_out_sources), report.protocol["images"], len(source_folds)) == (3, 12, 7)
    assert not held_out_sources & {source for source, _ in source_folds}
    assert report.protocol["groups"] == (12 if group_by else 3)


def test_a_holdout_with_siblings_of_training_images_is_refused(out, tmp_path, encoder):
    name = "{group}_jpg.rf.{seed:032x}.png"
    training = write_dataset(tmp_path / "train", range(14), name=name)
    holdout = write_dataset(tmp_path / "valid", range(14, 24), name=name)
    with pytest.raises(InvalidInputError, match=r"variants.* of 2 holdout images.*3_jpg\.rf\."):
        tune(training, holdout=holdout, out=out)
    assert (encoder.encoded_image_count, out.exists()) == (0, False)


def test_a_holdout_of_one_group_has_no_interval(out, tmp_path):
    frames = write_dataset(tmp_path / "frames", range(12), name="cam{group}/{seed}.png")
    report = tune(frames, group_by="folder", words_only=True, out=out)
    assert report.comparisons[0].AP.low is None
    assert any("one group" in notice for notice in report.notices)


def test_inseparable_near_duplicates_get_a_notice(out, tmp_path):
    frames = write_dataset(tmp_path / "frames", range(10))
    for index in range(10):
        image = make_noise_image(0)
        image.putpixel((index, 0), (0, 0, 0))
        image.save(frames.parent / f"{index}.png")
    assert "could not all be kept on one side" in tune(frames, words_only=True, out=out).notices[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"holdout": 0}, "between 0 and 1"),
        ({"holdout": "30"}, "between 0 and 1"),
        ({"holdout": "nan"}, "between 0 and 1"),
        ({"holdout": "nowhere"}, "nowhere"),
        ({"holdout": 0.5, "holdout_split": "val"}, "need a data set"),
        ({"limit": 2}, "2 distinct images, and tuning needs 3"),
        ({"candidates": {"ab": "x"}}, "unknown class 'ab'"),
        ({"candidates": {"aa": [" "]}}, "not blank"),
        ({"candidates": {"aa": list(map(str, range(101)))}}, "over 100 phrases"),
        ({"candidates": {}}, "is empty"),
        ({"templates": "a photo"}, "has no {}"),
        ({"effort": "fast"}, "`effort` must be quick, normal or thorough, not 'fast'"),
        ({"min_precision": 90}, "`min_precision` must be a fraction .* 0.9 for 90%, not 90"),
        ({"min_recall": 0}, "`min_recall` must be a fraction"),
        ({"min_recall": float("nan")}, "`min_recall` must be a fraction"),
        ({"min_precision": 0.9, "min_recall": 0.5}, "`min_precision` or `min_recall`, not both"),
        ({"min_recall": 0.9, "threshold": 0.2}, "`min_recall` or `threshold`, not both"),
        ({"refitt": True}, "unknown keyword"),
    ],
)
def test_invalid_arguments_are_refused_before_any_encoding(train, out, encoder, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        tune(train, out=out, **arguments)
    assert (encoder.encoded_image_count, out.exists()) == (0, False)


def test_out_may_be_neither_a_directory_nor_an_input(train, out):
    Vocabulary(["aa"]).save(out)
    before = out.read_bytes()
    with pytest.raises(InvalidInputError, match="would replace"):
        tune(train, out, out=out)
    with pytest.raises(InvalidInputError, match="is a directory"):
        tune(train, out=out.parent)
    assert out.read_bytes() == before


def test_a_tuned_name_that_collides_with_the_initial_name_gets_a_suffix(train, tmp_path):
    report = tune(train, words_only=True, out=tmp_path / "Photo.yaml")
    assert [run.name for run in report.runs] == ["photo", "Photo-tuned"]


def test_a_tuned_name_that_differs_only_in_unicode_normalization_gets_a_suffix():
    assert choose_tuned_name(Path("cafe\u0301.yaml"), "Caf\xe9") == "cafe\u0301-tuned"


def test_loaded_datasets_give_the_same_result_as_their_paths(train, holdout, out):
    expected = tune(train, holdout=holdout, out=out, effort="quick")
    training_set, holdout_set = load_dataset(train), load_dataset(holdout)
    assert tune(training_set, holdout=holdout_set, out=out, effort="quick") == expected
    with pytest.raises(InvalidInputError, match="`holdout_split` cannot apply"):
        tune(training_set, holdout_split="valid", out=out)
    with pytest.raises(InvalidInputError, match="would replace its input"):
        tune(training_set, out=train, overwrite=True)


def test_a_second_stage_is_dropped_with_its_thresholds_but_not_the_fixed_ones():
    stage = SecondStage(("aa", "bb"), SecondStageSettings(8, 1, 1, 1), NetworkWeights(b""))
    fixed_options = {"class_thresholds": {"bb": 0.3}}
    initial = Vocabulary(["aa", "bb"], second_stage=stage, options={"class_thresholds": {"aa": 0.7}})
    start = drop_second_stage(initial.resolve(["aa", "bb"], **fixed_options), fixed_options)
    assert (start.second_stage, start.get_decode_options().class_thresholds) == (None, {"bb": 0.3})


def test_a_holdout_of_other_classes_is_refused(train, holdout, out, tmp_path):
    other = shutil.copytree(holdout.parent, tmp_path / "other") / holdout.name
    other.write_text(other.read_text().replace('"name": "', '"name": "x'))
    with pytest.raises(InvalidInputError, match="no class in common"):
        tune(train, holdout=other, out=out)
