import json
import math
import random

import numpy as np
import pytest
from PIL import ExifTags, Image

from owlbench import InvalidInputError, Vocabulary
from owlbench_eval import Report, evaluate, tune
from owlbench_eval.encoding.cache import compute_content_keys
from tests.evaluation.tuning.synthetic import BOX_SCALE, generate_objects, make_noise_image, write_dataset

pytestmark = pytest.mark.usefixtures("encoder")

CORRECT_PHRASES = {"aa": "apple", "bb": "boat", "cc": "crow"}


def get_content_hashes(vocabulary):
    """Return `fitted_on` without its perceptual hashes, which have a prefix."""
    return {key for key in vocabulary.fitted_on if ":" not in key}


def get_kept_stages(report):
    return [stage["name"] for stage in report.tuning["stages"][1:] if stage["kept"]]


def get_class_ap(report, name):
    return next(entry.AP for entry in report.runs[-1].classes if entry.name == name)


def compute_dataset_keys(dataset):
    return set(compute_content_keys(list(dataset.parent.glob("*.png"))))


def test_learned_queries_and_boxes_detect_objects_that_class_names_miss(train, holdout, out):
    report = tune(train, holdout=holdout, out=out, effort="quick")
    before, after = report.runs
    assert (before.name, after.name) == ("photo", "tuned")
    assert before.metrics["AP"] < 0.1
    assert after.metrics["AP"] > 0.95
    assert after.F1 > 0.95  # at the saved thresholds
    assert get_kept_stages(report) == ["learned queries", "box refinement"]
    assert report.tuning["helped"]
    tuned = Vocabulary.load(out)
    assert tuned.learned.box_regressor[-1] == pytest.approx(
        [0, 0, -math.log(BOX_SCALE), -math.log(BOX_SCALE)], abs=0.04
    )
    assert set(tuned.get_decode_options().class_thresholds) == {"aa", "bb", "cc"}


def test_evaluate_reproduces_the_reported_metrics_and_flags_training_images(train, holdout, out):
    report = tune(train, holdout=holdout, out=out, effort="quick")
    assert get_content_hashes(Vocabulary.load(out)) == compute_dataset_keys(train)
    evaluation = evaluate(holdout, out)
    assert evaluation.runs[0] == report.runs[1]
    assert not any("NOT A HELD-OUT" in notice for notice in evaluation.notices)
    assert "fitted on 24 of these 24" in evaluate(train, out).notices[0]


def test_the_same_seed_gives_the_same_file_and_encodes_nothing_again(train, tmp_path, encoder):
    files = [tmp_path / directory / "tuned.yaml" for directory in "abc"]
    for file, seed in zip(files, (1, 1, 2), strict=True):
        tune(train, out=file, seed=seed, effort="quick")
    assert files[0].read_bytes() == files[1].read_bytes() != files[2].read_bytes()
    assert encoder.encoded_image_count == 24


def test_the_tuned_file_is_independent_of_the_holdout(train, holdout, tmp_path):
    other = write_dataset(tmp_path / "other", range(200, 205))
    files = [tmp_path / directory / "tuned.yaml" for directory in "ab"]
    for file, holdout_path in zip(files, (holdout, other), strict=True):
        tune(train, holdout=holdout_path, out=file, effort="quick")
    assert files[0].read_bytes() == files[1].read_bytes()


def test_words_only_writes_a_plain_vocabulary_with_the_better_phrases(train, holdout, out):
    candidates = {"AA": ["boat", "apple"], "bb": "boat", "cc": ["nonsense"]}
    report = tune(train, holdout=holdout, candidates=candidates, words_only=True, out=out)
    tuned = Vocabulary.load(out)
    assert tuned.classes == {"aa": ("apple",), "bb": ("boat",), "cc": ("cc",)}
    assert tuned.learned is None
    assert not tuned.get_decode_options().class_thresholds
    assert get_content_hashes(tuned) == compute_dataset_keys(train)
    table = report.tuning["words"]
    assert len(table) == (3 + 2 + 2) * 3
    chosen = {cell["name"]: cell for cell in table if cell["chosen"]}
    # Every object is found, with an IoU of 0.71: a hit at five of the ten thresholds.
    assert chosen["aa"]["AP"] == pytest.approx(0.5)
    assert chosen["cc"]["low"] <= chosen["cc"]["AP"] < chosen["cc"]["high"]
    assert get_kept_stages(report) == ["words"]


def test_a_template_can_be_selected_for_one_class(train, holdout, out):
    initial = Vocabulary({"aa": "apple", "bb": "boat"})
    tune(train, initial, holdout=holdout, templates="crow {}", words_only=True, out=out)
    tuned = Vocabulary.load(out)
    assert tuned.class_templates == {"cc": ("crow {}",)}
    assert tuned.templates == ("a photo of a {}",)


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_change_no_prompts(tmp_path, holdout, out, seed):
    def shuffle_image_ids(content):
        images = [box["image_id"] for box in content["annotations"]]
        for box, image in zip(
            content["annotations"], random.Random(seed).sample(images, len(images)), strict=True
        ):
            box["image_id"] = image

    shuffled = write_dataset(tmp_path / "shuffled", range(40), edit=shuffle_image_ids)
    candidates = dict.fromkeys(CORRECT_PHRASES, (*CORRECT_PHRASES.values(), "one", "two", "three"))
    report = tune(shuffled, holdout=holdout, candidates=candidates, words_only=True, out=out)
    assert Vocabulary.load(out).hash == Vocabulary(list(CORRECT_PHRASES)).hash
    assert not report.tuning["helped"]
    assert any(notice.startswith("Tuning did not help") for notice in report.notices)


def test_a_long_phrase_is_refused_unless_only_a_built_in_template_overflows(train, holdout, out, encoder):
    with pytest.raises(InvalidInputError, match="too long"):
        tune(train, holdout=holdout, candidates={"aa": "a b c d e"}, out=out)
    assert encoder.encoded_image_count == 0
    report = tune(train, holdout=holdout, candidates={"aa": "a b c apple"}, words_only=True, out=out)
    assert {cell["template"] for cell in report.tuning["words"]} == {"photo", "bare"}


def test_correct_prompts_get_no_learned_queries(train, holdout, out):
    report = tune(train, Vocabulary(CORRECT_PHRASES), holdout=holdout, out=out, effort="quick")
    assert get_kept_stages(report) == ["box refinement"]
    assert Vocabulary.load(out).learned.classes == ()
    assert report.runs[1].metrics["AP"] > 0.95


def test_learning_preserves_synonyms_and_background_prompts(train, holdout, out):
    initial = Vocabulary({"aa": ["one", "two"]}, background="wall")
    report = tune(train, initial, holdout=holdout, out=out, effort="quick")
    tuned = Vocabulary.load(out)
    assert sorted(tuned.learned.classes) == ["aa", "aa", "bb", "cc"]
    assert tuned.background == ("wall",)
    assert report.runs[1].metrics["AP"] > 0.9


def test_five_training_images_give_a_high_ap(train, holdout, out):
    assert tune(train, limit=5, holdout=holdout, out=out, effort="quick").runs[1].metrics["AP"] > 0.8


def test_a_class_without_training_boxes_keeps_its_prompts(tmp_path, holdout, out):
    partial = write_dataset(tmp_path / "partial", range(24), ids={"aa": 1, "bb": 2})
    report = tune(partial, Vocabulary({"cc": "crow"}), holdout=holdout, out=out, effort="quick")
    tuned = Vocabulary.load(out)
    assert tuned.learned.classes == ("aa", "bb")
    assert tuned.get_decode_options().get_threshold("cc") == 0.1
    assert get_class_ap(report, "cc") >= 0.5
    assert "No training box, so nothing to learn, for cc." in report.notices


def test_boxes_that_overlap_no_region_leave_the_vocabulary_unchanged(tmp_path, holdout, out):
    def shrink_boxes(content):
        for box in content["annotations"]:
            box["bbox"][2:] = [1, 1]

    report = tune(
        write_dataset(tmp_path / "specks", range(8), edit=shrink_boxes),
        holdout=holdout,
        out=out,
        effort="quick",
    )
    assert Vocabulary.load(out).learned is None
    assert report.comparisons[0].AP.delta == 0


def test_regions_in_crowd_boxes_are_not_negative_examples(tmp_path, holdout, out):
    def mark_crowds(content):
        for box in content["annotations"]:
            box["iscrowd"] = int(box["image_id"] >= 10)

    report = tune(
        write_dataset(tmp_path / "crowds", range(60), edit=mark_crowds),
        holdout=holdout,
        out=out,
        report=tmp_path,
        effort="quick",
    )
    scores = sorted(entry["score"] for entry in json.loads((tmp_path / "detections/tuned.json").read_text()))
    assert report.runs[1].metrics["AP50"] > 0.95
    assert np.median(scores[-48:]) > 0.5  # with 5 of 6 objects as negatives, it would be much lower


def test_unverified_classes_of_federated_labels_are_not_negative_examples(tmp_path, holdout, out):
    def drop_most_labels(content):
        content["annotations"] = [
            box for box in content["annotations"] if box["image_id"] < 10 or box["category_id"] != 1
        ]
        for image in content["images"]:
            labelled = {
                box["category_id"] for box in content["annotations"] if box["image_id"] == image["id"]
            }
            verified = {1, 2, 3} if image["id"] < 10 else {2, 3}
            image.update(neg_category_ids=sorted(verified - labelled), not_exhaustive_category_ids=[])

    federated = write_dataset(tmp_path / "federated", range(60), edit=drop_most_labels)
    tune(federated, holdout=holdout, out=out, report=tmp_path, effort="quick")
    detections = json.loads((tmp_path / "detections/tuned.json").read_text())
    scores = sorted(entry["score"] for entry in detections if entry["category_id"] == 1)
    assert np.median(scores[-10:]) > 0.5  # with 5 of 6 objects as negatives, it would be much lower


def test_labels_in_the_stored_frame_of_exif_rotated_images_are_learned_upright(tmp_path, holdout, out):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 5  # stored transposed

    def transpose_images(content):
        content["annotations"] = []
        for image in content["images"]:
            upright = make_noise_image(image["id"], (100, 60))
            upright.transpose(Image.Transpose.TRANSPOSE).save(tmp_path / image["file_name"], exif=exif)
            image.update(width=60, height=100)
            for c, box in zip(*generate_objects(upright), strict=True):
                stored = (box * [100, 60, 100, 60])[[1, 0, 3, 2]].tolist()
                content["annotations"].append(
                    {"image_id": image["id"], "category_id": int(c) + 1, "bbox": stored}
                )

    transposed = write_dataset(tmp_path, range(24), edit=transpose_images)
    assert tune(transposed, holdout=holdout, out=out, effort="quick").runs[1].metrics["AP"] > 0.95


def test_options_that_the_user_sets_are_not_tuned(train, holdout, out):
    report = tune(train, holdout=holdout, out=out, nms=0.6, class_thresholds={"aa": 0.25}, effort="quick")
    options = Vocabulary.load(out).get_decode_options()
    assert (options.nms, options.get_threshold("aa")) == (0.6, 0.25)
    assert options.get_threshold("bb") not in (0.1, 0.25)
    assert "NMS" not in [stage["name"] for stage in report.tuning["stages"]]


def test_refit_fits_on_every_image_but_reports_the_first_fit(train, holdout, out, tmp_path):
    plain = tune(train, holdout=holdout, out=out, effort="quick")
    report = tune(train, holdout=holdout, out=out, refit=True, report=tmp_path / "report", effort="quick")
    assert report.runs == plain.runs
    assert get_content_hashes(Vocabulary.load(out)) == compute_dataset_keys(train) | compute_dataset_keys(
        holdout
    )
    assert report.tuning["vocabulary_hash"] == Vocabulary.load(out).hash != plain.tuning["vocabulary_hash"]
    assert "all 40 images" in report.notices[-1]
    assert Report.load(tmp_path / "report").tuning == report.tuning


def test_retuning_preserves_learned_parameters_and_fitted_on(train, holdout, out, tmp_path):
    tune(train, holdout=holdout, out=out, effort="quick")
    extra_dataset = write_dataset(tmp_path / "more", range(300, 308), ids={"aa": 1})
    report = tune(extra_dataset, out, holdout=holdout, out=tmp_path / "next.yaml", effort="quick")
    assert get_content_hashes(Vocabulary.load(tmp_path / "next.yaml")) == compute_dataset_keys(
        train
    ) | compute_dataset_keys(extra_dataset)
    assert get_class_ap(report, "bb") > 0.9
    leaky = tune(extra_dataset, out, holdout=train, out=tmp_path / "next.yaml", effort="quick")
    assert any(notice.startswith("NOT A HELD-OUT FIGURE") for notice in leaky.notices)
    with pytest.raises(InvalidInputError, match="already tuned"):
        tune(extra_dataset, out, holdout=holdout, words_only=True, out=tmp_path / "next.yaml")
