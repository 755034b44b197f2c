import errno
import json

import numpy as np
import pytest
from PIL import Image

from owlbench import Client, InvalidInputError, Vocabulary
from owlbench_eval import Report, evaluate, score, tune
from owlbench_eval.encoding import cache as embedding_cache
from owlbench_eval.encoding.cache import compute_content_keys
from owlbench_server import DEFAULT_MODEL
from owlbench_server.rpc import serving
from tests.oracles import compute_pycocotools_metrics
from tests.samples import encode_with_orientation, fetch_served_results, make_random_image, write_dataset


@pytest.fixture
def dataset(tmp_path, tiny_detector):
    return write_dataset(tmp_path / "data", tiny_detector)


@pytest.fixture
def run_evaluation(dataset, tiny_model, tmp_path):
    def evaluate_to_dict(*vocabularies, **options):
        defaults = {
            "model": tiny_model,
            "precision": "float32",
            "cache": tmp_path / "cache",
            "resamples": 100,
        }
        return json.loads(evaluate(dataset, vocabularies, **defaults | options).to_json())

    return evaluate_to_dict


def edit_annotations(dataset, change):
    content = json.loads(dataset.read_text())
    change(content)
    dataset.write_text(json.dumps(content))


def test_metrics_equal_pycocotools_on_the_saved_detections(run_evaluation, dataset, tmp_path):
    report = run_evaluation("photo", "bare", out=tmp_path / "out")
    assert [entry["name"] for entry in report["runs"]] == ["photo", "bare"]
    assert 0.1 < report["runs"][0]["metrics"]["AP"] < 1
    for entry in report["runs"]:
        expected = compute_pycocotools_metrics(
            dataset, tmp_path / "out" / "detections" / f"{entry['name']}.json"
        )
        assert {name: entry["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert json.loads(Report.load(tmp_path / "out" / "report.json").to_json()) == report
    assert (report["protocol"]["nms"], report["protocol"]["precision"]) == (0.7, "float32")


@pytest.mark.parametrize(
    "options", [{}, {"nms_mode": "soft", "top_k": 20}, {"tiles": "2x1", "one_label": True}]
)
def test_the_served_vocabulary_gives_the_evaluated_ap(
    run_evaluation, dataset, tiny_detector, tmp_path, options
):
    vocabulary = Vocabulary({"Cat": ["cat", "person"]}, name="mine", background="car", options=options)
    measured = run_evaluation(vocabulary, out=tmp_path / "out")["runs"][0]["metrics"]["AP"]
    with (
        serving(tiny_detector, [tmp_path / "out/vocabularies/mine.yaml"]) as address,
        Client(address) as client,
    ):
        assert compute_pycocotools_metrics(dataset, fetch_served_results(client, dataset, "mine"))[
            "AP"
        ] == pytest.approx(measured, abs=1e-3)
        remote = run_evaluation(vocabulary, server=address, cache=tmp_path / "other")
    assert remote["runs"][0]["metrics"]["AP"] == pytest.approx(measured, abs=1e-6)


def test_a_cached_run_gives_an_identical_report(run_evaluation):
    assert run_evaluation("photo", "ensemble") == run_evaluation("photo", "ensemble")


def test_vocabularies_with_different_tiles_keep_their_order_and_metrics(run_evaluation):
    tiled = Vocabulary(name="tiled", options={"tiles": "2x2"})
    runs = run_evaluation("photo", tiled, "bare")["runs"]
    assert [entry["metrics"] for entry in runs] == [
        run_evaluation(v)["runs"][0]["metrics"] for v in ("photo", tiled, "bare")
    ]


def test_a_results_file_is_scored_as_an_additional_run(run_evaluation, dataset, tmp_path):
    run_evaluation("bare", out=tmp_path / "out")
    results = tmp_path / "out" / "detections" / "bare.json"
    before = results.read_bytes()
    report = run_evaluation("photo", results=[results], limit=3, out=tmp_path / "out")
    assert (
        report["runs"][1]["metrics"]
        == json.loads(score(dataset, results, limit=3).to_json())["runs"][0]["metrics"]
    )
    assert results.read_bytes() == before


def test_labels_in_an_exif_rotated_images_stored_frame_give_the_same_ap(run_evaluation, dataset):
    expected = run_evaluation()["runs"][0]["metrics"]["AP"]
    for path in (dataset.parent / "images").iterdir():
        path.write_bytes(encode_with_orientation(Image.open(path).transpose(Image.Transpose.ROTATE_90), 6))
    assert run_evaluation()["runs"][0]["metrics"]["AP"] == pytest.approx(expected, abs=1e-6)

    def rotate_labels(content):
        for image in content["images"]:
            image.update(width=90, height=120)
        for box in content["annotations"]:
            left, top, width, height = box["bbox"]
            box["bbox"] = [top, 120 - left - width, height, width]

    edit_annotations(dataset, rotate_labels)
    assert run_evaluation()["runs"][0]["metrics"]["AP"] == pytest.approx(expected, abs=1e-6)


def test_a_size_that_fits_no_frame_is_refused_with_or_without_cached_regions(
    run_evaluation, dataset, tmp_path
):
    run_evaluation()
    edit_annotations(dataset, lambda content: content["images"][2].update(width=640))
    for cache in ("cache", "empty"):
        with pytest.raises(InvalidInputError, match=r"002\.png is 120 × 90, not 640 × 90"):
            run_evaluation(cache=tmp_path / cache)
    assert not (tmp_path / "empty" / "regions").exists()


def test_corrupt_images_are_listed_at_the_end_and_the_others_are_cached(run_evaluation, dataset, tmp_path):
    for name in ("000.png", "004.png"):
        (dataset.parent / "images" / name).write_bytes(name.encode())
    with pytest.raises(InvalidInputError, match=r"(?s)2 images of 6.*000\.png.*004\.png"):
        run_evaluation(out=tmp_path / "out")
    assert len(list((tmp_path / "cache" / "regions").glob("*/*/*"))) == 4
    assert not list((tmp_path / "out").iterdir())


def test_classes_that_the_data_set_lacks_are_named_or_refused(run_evaluation):
    report = run_evaluation(Vocabulary({"CAT": "kitten", "dgo": None}))
    assert "'dgo' (nearest: 'dog')" in report["notices"][0]
    assert "a photo of a kitten" in json.dumps(report["protocol"])
    [notice, _] = run_evaluation(Vocabulary({"dog": "puppy", "cta": "kitten"}), classes=["cat"])["notices"]
    assert "1 class that the data set lacks, which will not be scored: 'cta' (nearest: 'cat')" in notice
    with pytest.raises(InvalidInputError, match="no class in common"):
        run_evaluation(Vocabulary("unicorn"))
    with pytest.raises(InvalidInputError, match="two runs are named 'photo'"):
        run_evaluation("photo", "photo")
    with pytest.raises(InvalidInputError, match="unknown keyword 'tile'"):
        run_evaluation(tile="2x2")


def test_evaluating_on_training_images_adds_a_notice(run_evaluation, dataset):
    keys = compute_content_keys(sorted((dataset.parent / "images").iterdir())[:2])
    assert "fitted on 2 of these 6 images" in run_evaluation(Vocabulary(fitted_on=keys))["notices"][0]


def test_resaved_training_images_are_recognised_and_hashed_once(
    run_evaluation, dataset, tiny_model, tmp_path, monkeypatch
):
    tuned = tmp_path / "tuned.yaml"
    report = tune(dataset, out=tuned, words_only=True, model=tiny_model, precision="float32")
    for path in (dataset.parent / "images").iterdir():
        Image.open(path).convert("RGB").save(path, "JPEG", quality=80)
    training_name = min({f"{index:03}.png" for index in range(6)} - set(report.tuning["held_out"]))
    make_random_image(seed=99).save(dataset.parent / "images" / training_name)
    expected = "fitted on 3 of these 6 images (3 as re-saved copies"
    assert expected in run_evaluation(tuned)["notices"][0]
    monkeypatch.setattr(embedding_cache, "compute_perceptual_hash", None)
    assert expected in run_evaluation(tuned)["notices"][0]
    assert not any(
        "HELD-OUT" in notice for notice in run_evaluation("photo", cache=tmp_path / "empty")["notices"]
    )


def test_a_name_resolves_to_the_served_vocabulary(run_evaluation, dataset, tiny_detector, tmp_path):
    served = [Vocabulary({"cat": "person"}, name="photo"), Vocabulary({"dog": "car"}, name="mine")]
    expected = [entry["metrics"] for entry in run_evaluation(*served, "bare")["runs"]]
    assert expected[0] != run_evaluation("photo")["runs"][0]["metrics"]
    with serving(tiny_detector, served) as address:
        report = run_evaluation("photo", "mine", "bare", server=address)
        tuning = tune(dataset, "mine", out=tmp_path / "tuned.yaml", words_only=True, server=address)
        with pytest.raises(InvalidInputError, match=r"'other' is not a file.*which has 'photo', 'mine'"):
            run_evaluation("other", server=address)
    assert [entry["metrics"] for entry in report["runs"]] == expected
    assert [notice.split()[:4] for notice in report["notices"][:3]] == [
        ["'photo'", "is", "the", "vocabulary"],
        ["'mine'", "is", "the", "vocabulary"],
        ["'bare'", "is", "the", "built-in"],
    ]
    assert tuning.protocol["runs"][0]["prompts"]["dog"] == [["a photo of a car"]]


def test_a_model_that_is_not_the_servers_is_refused(dataset, tiny_detector, run_cli):
    with serving(tiny_detector) as address:
        detect = ["detect", dataset.parent / "images/000.png", "-p", "cat", "--server", address]
        assert run_cli(*detect).returncode == 0
        assert f"not {DEFAULT_MODEL}" in run_cli(*detect, "--model", DEFAULT_MODEL).stderr
        assert evaluate(dataset, server=address).protocol["model"] == tiny_detector.info.model
        with pytest.raises(InvalidInputError, match=f"not {DEFAULT_MODEL}"):
            evaluate(dataset, server=address, model=DEFAULT_MODEL)


def test_files_stay_inside_out_and_inputs_are_not_replaced(run_evaluation, tmp_path):
    out = tmp_path / "deep" / "out"
    run_evaluation(Vocabulary(name="../../x"), out=out)
    assert list((tmp_path / "deep").iterdir()) == [out]
    [resolved] = (out / "vocabularies").iterdir()
    run_evaluation(resolved, out=out)
    with pytest.raises(InvalidInputError, match="would replace its input"):
        run_evaluation(resolved, classes=["cat"], out=out)


def test_tune_replaces_neither_labels_nor_its_initial_vocabulary(dataset, tiny_model, tmp_path):
    with pytest.raises(InvalidInputError, match="would replace its input"):
        tune(dataset.parent, out=dataset, overwrite=True, model=tiny_model)
    Vocabulary("cat", name="mine").save(start := tmp_path / "report" / "vocabularies" / "mine.yaml")
    with pytest.raises(InvalidInputError, match="would replace its input"):
        tune(dataset, start, out=tmp_path / "tuned.yaml", report=tmp_path / "report", model=tiny_model)


def test_a_full_disk_leaves_the_earlier_report_intact(run_evaluation, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def read_output_files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    run_evaluation(out=tmp_path / "out")
    before = read_output_files()
    monkeypatch.setattr(Report, "render_files", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_evaluation(nms=0.1, out=tmp_path / "out")
    assert read_output_files() == before


@pytest.mark.real_model
def test_the_real_model_reproduces_the_reference_on_coco(data_directory, tmp_path):
    """At the default precision; `python -m benchmarks.studies.reference` also checks float32."""
    reference = json.loads((data_directory / "coco-500" / "reference.json").read_text())["runs"]
    vocabularies = [
        Vocabulary(name=str(number), templates=entry["templates"], options={"nms": entry["nms"]})
        for number, entry in enumerate(reference)
    ]
    mislabelled = Vocabulary({"car": "pineapple"}, name="spoiled")
    annotations = data_directory / "coco-500" / "instances.json"
    report = json.loads(evaluate(annotations, [*vocabularies, mislabelled], out=tmp_path).to_json())
    measured = np.array([entry["metrics"]["AP"] for entry in report["runs"][:-1]])
    assert measured == pytest.approx([entry["metrics"]["AP"] for entry in reference], abs=0.003)
    expected = compute_pycocotools_metrics(annotations, tmp_path / "detections" / "0.json")
    assert {name: report["runs"][0]["metrics"][name] for name in expected} == pytest.approx(
        expected, abs=1e-9
    )
    _, bare, ensemble, mislabelled_comparison = report["comparisons"]
    assert bare["AP"]["high"] < 0
    assert ensemble["AP"]["low"] < 0 < ensemble["AP"]["high"]
    assert [
        entry["name"] for entry in mislabelled_comparison["classes"] if entry["call"] in ("better", "worse")
    ] == ["car"]


@pytest.mark.real_model
def test_three_exports_of_the_same_labels_give_the_same_coco_ap(data_directory):
    directory = data_directory / "three-formats"
    coco, yolo, voc = (
        evaluate(directory / name, images=directory / "images", resamples=0).runs[0]
        for name in ("coco", "yolo", "voc")
    )
    assert coco.metrics["AP"] > 0.3
    assert [yolo.metrics["AP"], voc.metrics["AP"]] == pytest.approx([coco.metrics["AP"]] * 2, abs=0.001)
    assert abs(voc.VOC_AP - coco.VOC_AP) > 0.001  # only that export marks boxes as difficult
