import json
import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import supervision
from PIL import Image

from owlbench import InvalidInputError, Vocabulary
from owlbench_eval import evaluate
from owlbench_eval.outputs import open_output_directory
from owlbench_eval.session import EncoderConfig
from owlbench_labelling import job
from owlbench_labelling.export import yolo
from owlbench_labelling.job import OutputConfig, label_images
from owlbench_labelling.sources import find_images
from owlbench_server.runners.owl_runner import OwlRunner
from tests.evaluation.outputs.helpers import copy_legacy_outputs, read_files
from tests.samples import make_random_image, write_photos

VOCABULARY = Vocabulary(["cat", "no", "../x"], options={"top_k": 8})
LEGACY_FINGERPRINT = "7788833da5e3d08d7b16a5d346a3fc1f"  # of the model that wrote the stored outputs


@pytest.fixture
def image_directory(tmp_path):
    write_photos(tmp_path / "photos", 4)
    (tmp_path / "photos" / "sub").mkdir()
    for seed, name in enumerate(["000.JPG", "sub/000.png"], 10):
        make_random_image(80, 100, seed).save(tmp_path / "photos" / name)
    for name in ("notes.txt", "._000.png"):
        (tmp_path / "photos" / name).write_text("not an image")
    return tmp_path / "photos"


@pytest.fixture
def run_labelling(image_directory, tiny_model, tiny_detector, monkeypatch):
    """A function that runs `label_images`, and returns the detections by image and the unreadable names."""
    # Reuse the session-scoped detector, so that the model is loaded once.
    monkeypatch.setattr(EncoderConfig, "open_model", lambda _: nullcontext(tiny_detector))

    def label_sources(
        vocabulary=VOCABULARY, cache=None, on_record=None, options=None, sources=(image_directory,), **outputs
    ):
        detections_by_image, config = {}, EncoderConfig(tiny_model, "cpu", "float32", cache)

        def collect_record(path, record):
            detections_by_image[path.relative_to(image_directory).as_posix()] = record["detections"]

        listing = find_images(sources)
        errors = label_images(
            listing, vocabulary, options or {}, config, OutputConfig(**outputs), on_record or collect_record
        )
        return detections_by_image, [path.name for path in errors]

    return label_sources


@pytest.fixture
def submitted_names(monkeypatch):
    """The file names of the images submitted to the model."""
    names = []

    def wrap_method(method):
        def record_submission(self, image, *arguments, **options):
            names.append(image.name)
            return method(self, image, *arguments, **options)

        return record_submission

    for name in ("submit_detect", "submit_image"):
        monkeypatch.setattr(OwlRunner, name, wrap_method(getattr(OwlRunner, name)))
    return names


def get_scores(detections_by_image):
    return [
        detection["score"] for name in sorted(detections_by_image) for detection in detections_by_image[name]
    ]


def test_directories_are_searched_recursively_and_unreadable_files_are_returned(
    run_labelling, image_directory, tiny_detector
):
    (image_directory / "001.png").write_bytes(b"junk")
    (image_directory / "sub" / "loop").symlink_to(image_directory)
    detections_by_image, errors = run_labelling()
    assert (list(detections_by_image), list(errors)) == (
        ["000.JPG", "000.png", "002.png", "003.png", "sub/000.png"],
        ["001.png"],
    )
    expected = tiny_detector.detect(image_directory / "sub/000.png", vocabulary=VOCABULARY)
    assert np.array([detection["box"] for detection in detections_by_image["sub/000.png"]]) == pytest.approx(
        expected.boxes, abs=0.01
    )


def test_an_interrupted_run_resumes_and_detects_only_missing_or_changed_images(
    run_labelling, image_directory, tmp_path, submitted_names
):
    def raise_interrupt(path, record):
        if record["image"] == "001.png":
            raise KeyboardInterrupt

    journal = tmp_path / "out" / "detections.jsonl"
    with pytest.raises(KeyboardInterrupt):
        run_labelling(out=journal.parent, on_record=raise_interrupt)
    journal.write_bytes(journal.read_bytes()[:-20])  # simulates a kill while writing the third line
    make_random_image(seed=50).save(image_directory / "000.png")
    submitted_names.clear()
    detections_by_image, _ = run_labelling(out=journal.parent)
    assert submitted_names == ["000.png", "001.png", "002.png", "003.png", "000.png"]
    assert sorted(json.loads(line)["image"] for line in journal.read_text().splitlines()) == sorted(
        detections_by_image
    )
    assert get_scores(detections_by_image) == pytest.approx(get_scores(run_labelling()[0]), abs=1e-4)


def test_new_prompts_archive_the_journal_and_reuse_cached_regions(run_labelling, tmp_path, submitted_names):
    run_labelling(out=tmp_path / "out", cache=tmp_path / "cache")
    previous_content = (tmp_path / "out" / "detections.jsonl").read_text()
    detections_by_image, _ = run_labelling(Vocabulary("dog"), out=tmp_path / "out", cache=tmp_path / "cache")
    assert len(submitted_names) == 6
    assert (tmp_path / "out" / "previous/1/detections.jsonl").read_text() == previous_content
    assert get_scores(detections_by_image) == pytest.approx(
        get_scores(run_labelling(Vocabulary("dog"))[0]), abs=1e-4
    )


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_exports_load_in_evaluate_and_in_supervision(run_labelling, image_directory, tiny_model, format):
    out = image_directory / "labelled"
    for _ in range(2):
        detections_by_image, _ = run_labelling(out=out, format=format)
    assert len(detections_by_image) == 6
    report = evaluate(
        out, VOCABULARY, model=tiny_model, precision="float32", resamples=0, allow_model_labels=True
    )
    assert json.loads(report.to_json())["runs"][0]["metrics"]["AP"] == pytest.approx(1)
    dataset_class = supervision.DetectionDataset
    if format == "coco":
        dataset = dataset_class.from_coco(str(image_directory), str(out / "instances.json"))
    else:
        dataset = dataset_class.from_yolo(str(out / "images"), str(out / "labels"), str(out / "data.yaml"))
    assert dataset.classes == list(VOCABULARY.classes)
    boxes = np.concatenate([detections.xyxy for _, _, detections in dataset])
    expected = [detection["box"] for detections in detections_by_image.values() for detection in detections]
    assert np.sort(boxes, axis=0) == pytest.approx(np.sort(expected, axis=0), abs=0.01)


def test_user_written_or_edited_labels_are_never_replaced(run_labelling, tmp_path):
    run_labelling(out=tmp_path / "out", format="yolo")
    (tmp_path / "out" / "labels" / "001.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    (tmp_path / "out" / "instances.json").write_text("mine")
    for format in ("yolo", "coco"):
        with pytest.raises(InvalidInputError, match="owlbench did not write"):
            run_labelling(out=tmp_path / "out", format=format)
    assert (tmp_path / "out" / "instances.json").read_text() == "mine"


def test_draw_never_replaces_a_source_image(run_labelling, image_directory, tmp_path):
    for _ in range(2):
        run_labelling(draw=tmp_path / "drawn")
    assert Image.open(tmp_path / "drawn" / "sub" / "000.png.jpg").size == (80, 100)
    for target in (image_directory, shutil.copytree(image_directory, tmp_path / "copy")):
        with pytest.raises(InvalidInputError, match="would replace"):
            run_labelling(draw=target)


def test_the_journal_accumulates_records_across_runs(
    run_labelling, image_directory, tmp_path, submitted_names
):
    for source in (image_directory / "sub", image_directory / "001.png", image_directory / "sub" / "000.png"):
        detections_by_image, _ = run_labelling(sources=[source], out=tmp_path / "out", format="coco")
    images = json.loads((tmp_path / "out" / "instances.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["sub/000.png", "001.png"]
    assert (list(detections_by_image), submitted_names) == (["sub/000.png"], ["000.png", "001.png"])


def test_an_invalid_prompt_leaves_the_previous_outputs_unchanged(run_labelling, tmp_path):
    run_labelling(out=tmp_path / "out")
    previous_files = {path: path.read_bytes() for path in (tmp_path / "out").glob("[a-z]*")}
    with pytest.raises(InvalidInputError, match="too long"):
        run_labelling(Vocabulary("cat " * 50), out=tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").glob("[a-z]*")} == previous_files


def test_only_marked_output_directories_are_skipped(run_labelling, image_directory):
    run_labelling(
        sources=[image_directory / "sub"],
        out=image_directory / "sub",
        format="yolo",
        draw=image_directory / "drawn",
        top=1,
    )
    assert len(run_labelling()[0]) == 6
    with pytest.raises(InvalidInputError, match="would replace its input"):
        run_labelling(
            sources=[image_directory / "sub" / "images"], out=image_directory / "sub", format="yolo"
        )


def test_annotated_images_are_redrawn_after_the_prompts_change(run_labelling, tmp_path):
    annotated_path = tmp_path / "drawn" / "001.png.jpg"
    run_labelling(out=tmp_path / "out", draw=annotated_path.parent)
    previous_content = annotated_path.read_bytes()
    run_labelling(Vocabulary("dog"), out=tmp_path / "out")
    run_labelling(Vocabulary("dog"), out=tmp_path / "out", draw=annotated_path.parent)
    assert annotated_path.read_bytes() != previous_content


def test_an_interrupted_export_preserves_the_previous_export(run_labelling, tmp_path, monkeypatch):
    def raise_interrupt(record):
        raise KeyboardInterrupt

    run_labelling(out=tmp_path / "out", format="yolo")
    previous_files = read_files(tmp_path / "out" / "labels")
    monkeypatch.setattr(yolo, "_iter_boxes", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_labelling(out=tmp_path / "out", format="yolo")
    assert read_files(tmp_path / "out" / "labels") == previous_files
    with pytest.raises(KeyboardInterrupt):
        run_labelling(Vocabulary("dog"), out=tmp_path / "out", format="yolo")
    assert read_files(tmp_path / "out" / "previous/1/labels") == previous_files


@pytest.mark.parametrize("class_thresholds", [{}, {"no": 0.2}])
def test_top_selects_the_highest_scores_and_those_nearest_the_threshold(
    run_labelling, tmp_path, class_thresholds
):
    vocabulary = Vocabulary(["cat", "no", "../x"])
    all_detections, _ = run_labelling(vocabulary, options={"threshold": 0})
    cat_scores = {
        name: [detection["score"] for detection in detections if detection["label"] == "cat"]
        for name, detections in all_detections.items()
    }
    threshold = float(np.median([max(values) for values in cat_scores.values()]))
    options = {"threshold": threshold, "class_thresholds": class_thresholds}
    detections_by_image, _ = run_labelling(vocabulary, options=options, out=tmp_path / "out", top=2)
    assert get_scores(detections_by_image) == pytest.approx(
        get_scores(run_labelling(vocabulary, options=options)[0]), abs=1e-4
    )
    sheets = json.loads((tmp_path / "out" / "top" / "top.json").read_text())
    sheet_scores = {
        sheet["kind"]: [box["score"] for box in sheet["boxes"]] for sheet in sheets if sheet["class"] == "cat"
    }

    def get_threshold_distance(value):
        return abs(value - threshold)

    assert sheet_scores["best"] == pytest.approx(
        sorted(map(max, cat_scores.values()), reverse=True)[:2], abs=1e-4
    )
    assert sheet_scores["borderline"] == pytest.approx(
        sorted((min(v, key=get_threshold_distance) for v in cat_scores.values()), key=get_threshold_distance)[
            :2
        ],
        abs=1e-4,
    )
    assert sheets
    assert all(Image.open(tmp_path / "out" / "top" / sheet["sheet"]).width for sheet in sheets)


@pytest.mark.parametrize("format", ["jsonl", "coco", "yolo"])
def test_superseded_runs_are_archived_and_restored_by_matching_settings(
    run_labelling, image_directory, tmp_path, submitted_names, format
):
    out = tmp_path / "out"
    run_labelling(out=out, format=format, top=1)
    expected = read_files(out)
    for prompt in ("dog", "cup", "car"):
        run_labelling(Vocabulary(prompt), sources=[image_directory / "001.png"], out=out, format=format)
    assert read_files(out / "previous/1") == expected
    assert not list((out / "top").glob("*.jpg"))
    submitted_names.clear()
    run_labelling(out=out, format=format, top=1)
    assert submitted_names == []
    assert {name: data for name, data in read_files(out).items() if "previous/" not in name} == expected


def test_new_settings_archive_other_formats_unless_user_edited(run_labelling, tmp_path, caplog):
    out = tmp_path / "out"
    run_labelling(out=out, format="coco")
    run_labelling(out=out, format="yolo")
    (out / "labels/001.txt").write_text("corrected")
    expected = read_files(out / "labels")
    run_labelling(Vocabulary("dog"), out=out)
    assert sorted(read_files(out / "previous/1")) == ["detections.jsonl", "instances.json", "labelling.json"]
    assert read_files(out / "labels") == expected
    assert "does not update data.yaml" in caplog.text


def test_overwrite_archives_the_entire_edited_label_directory(run_labelling, tmp_path):
    out = tmp_path / "out"
    run_labelling(out=out, format="yolo")
    exported = read_files(out / "labels")
    (out / "labels/001.txt").write_text("corrected")
    (out / "labels/extra.txt").write_text("added")
    corrected = read_files(out / "labels")
    run_labelling(out=out, format="yolo", overwrite=True)
    assert (read_files(out / "labels"), read_files(out / "previous/1/labels")) == (exported, corrected)


@pytest.mark.parametrize(
    "name",
    [
        "detections.jsonl",
        "labelling.json",
        "top/cat.best.jpg",
        "top/top.json",
        "images/mine.jpg",
        "001.png.jpg",
    ],
)
def test_an_untracked_file_is_rejected_before_detection_and_archived_by_overwrite(
    run_labelling, tmp_path, submitted_names, name
):
    out = tmp_path / "out"
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(InvalidInputError, match=f"{name}.*`overwrite`"):
        run_labelling(out=out, draw=out, format="yolo", top=1)
    assert (submitted_names, read_files(out)) == ([], {name: b"{}"})
    run_labelling(out=out, draw=out, format="yolo", top=1, overwrite=True)
    assert read_files(out / "previous/1") == {name: b"{}"}


def test_a_user_added_journal_line_is_archived(run_labelling, tmp_path):
    run_labelling(out=tmp_path / "out")
    with (tmp_path / "out/detections.jsonl").open("a") as file:
        file.write('{"note": "checked"}\n')
    run_labelling(out=tmp_path / "out")
    assert "checked" in (tmp_path / "out/previous/1/detections.jsonl").read_text()


def test_top_deletes_only_stale_sheets_in_the_manifest(run_labelling, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/holiday.best.jpg").write_text("mine")
    for prompt in ("cat", "dog"):
        run_labelling(Vocabulary(prompt), options={"threshold": 0}, draw=tmp_path, top=1)
    expected = ["dog.best.jpg", "dog.borderline.jpg", "holiday.best.jpg", "top.json"]
    assert sorted(path.name for path in (tmp_path / "top").iterdir()) == expected


def test_an_edited_annotated_image_is_rejected_despite_its_jpeg_mark(run_labelling, tmp_path):
    run_labelling(draw=tmp_path / "drawn")
    with (tmp_path / "drawn/001.png.jpg").open("ab") as file:
        file.write(b"edited")
    with pytest.raises(InvalidInputError, match=r"001\.png\.jpg.*`overwrite`"):
        run_labelling(draw=tmp_path / "drawn")


def test_overwrite_never_replaces_an_input_image(run_labelling, image_directory):
    with pytest.raises(InvalidInputError, match=r"its input .*000\.JPG"):
        run_labelling(draw=image_directory, overwrite=True)


def test_colliding_long_and_non_utf8_names_get_distinct_output_files(
    run_labelling, image_directory, tmp_path
):
    names = ["001.png.jpg", "猫" * 83 + ".png", "猫" * 82 + "犬.png", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        shutil.copy(image_directory / "001.png", image_directory / name)
    for _ in range(2):
        run_labelling(out=tmp_path / "out", format="yolo", draw=tmp_path / "drawn")
    counts = [len(read_files(tmp_path / name)) for name in ("drawn", "out/images", "out/labels")]
    assert counts == [6 + len(names)] * 3


def test_writing_to_exported_images_does_not_modify_the_sources(run_labelling, image_directory, tmp_path):
    originals = read_files(image_directory)
    run_labelling(out=tmp_path / "out", format="yolo")
    copies = read_files(tmp_path / "out/images")
    assert (len(copies), copies["sub__000.png"]) == (6, originals["sub/000.png"])
    for name in copies:
        (tmp_path / "out/images" / name).write_bytes(b"rewritten")
    assert read_files(image_directory) == originals


def test_yolo_needs_disk_space_only_for_new_copies(run_labelling, tmp_path, submitted_names, monkeypatch):
    run_labelling(out=tmp_path / "out", format="yolo")
    submitted_names.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(InvalidInputError, match=r"copies the images.*0\.0 MB free"):
        run_labelling(out=tmp_path / "other", format="yolo")
    assert submitted_names == []
    run_labelling(Vocabulary("dog"), out=tmp_path / "out", format="yolo")
    assert len(read_files(tmp_path / "out/images")) == 6


@pytest.mark.parametrize("flag", ["out", "draw"])
def test_a_concurrent_run_in_one_directory_is_rejected(run_labelling, tmp_path, flag):
    with open_output_directory(tmp_path / "out"), pytest.raises(InvalidInputError, match="another run"):
        run_labelling(**{flag: tmp_path / "out"})


@pytest.fixture
def rerun_legacy_command(tmp_path, run_labelling, image_directory, monkeypatch):
    """A function that repeats version 0.1's command, after restoring the mtimes and links that git drops."""
    root = copy_legacy_outputs(tmp_path / "legacy")
    shutil.copytree(root / "data/images", image_directory / "legacy")
    shutil.rmtree(root / "data/images")
    (root / "data/images").symlink_to(image_directory / "legacy")
    sources = []
    for record in map(json.loads, (root / "detect/detections.jsonl").read_text().splitlines()):
        sources.append(path := image_directory / "legacy" / record["image"])
        os.utime(path, ns=(int(record["stamp"].split("-")[1]),) * 2)
        (root / "detect/images" / path.name).symlink_to(path)
    hash_settings = job._hash_settings  # the fingerprint depends on the machine
    monkeypatch.setattr(job, "_hash_settings", lambda request, _: hash_settings(request, LEGACY_FINGERPRINT))
    vocabulary = Vocabulary({"cat": "cat"})
    options = {"threshold": 0.01, "top_k": 2}
    outputs = {"out": root / "detect", "draw": root / "drawn", "top": 1}
    return lambda format: run_labelling(
        vocabulary, options=options, sources=sources, format=format, **outputs
    )


def test_a_directory_of_version_0_1_resumes_and_exports_again(
    rerun_legacy_command, tmp_path, image_directory, submitted_names
):
    out = tmp_path / "legacy/detect"
    labels = read_files(out / "labels")
    for format in ("yolo", "coco"):
        rerun_legacy_command(format)
    assert (submitted_names, read_files(out / "labels")) == ([], labels)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert read_files(out / "images") == {
        name: (image_directory / "legacy" / name).read_bytes() for name in ("0.png", "1.png")
    }
    assert not (out / "previous").exists()


def test_edited_labels_of_version_0_1_are_rejected(rerun_legacy_command, tmp_path):
    (tmp_path / "legacy/detect/labels/0.txt").write_text("corrected")
    with pytest.raises(InvalidInputError, match=r"0\.txt"):
        rerun_legacy_command("yolo")


@pytest.mark.parametrize("class_thresholds", [{}, {"no": 0.2}])
@pytest.mark.parametrize("top", [0, 1])
def test_truncation_is_reported_once_with_the_requested_options(
    run_labelling, image_directory, tmp_path, tiny_detector, caplog, top, class_thresholds
):
    options = {"threshold": 0.3, "class_thresholds": class_thresholds}
    paths = [image_directory / name for name in find_images([image_directory]).names]
    counts = [len(tiny_detector.detect(path, vocabulary=VOCABULARY, top_k=1000, **options)) for path in paths]
    options["top_k"] = min(counts)
    expected = [count > options["top_k"] for count in counts]
    expected_hash = tiny_detector.detect(paths[0], vocabulary=VOCABULARY, **options).vocabulary_hash
    assert any(expected)
    for _ in ("detects", "resumes"):
        records = []
        caplog.clear()
        run_labelling(
            options=options, out=tmp_path / "out", top=top, on_record=lambda _, r, to=records: to.append(r)
        )
        assert [record.get("truncated", False) for record in records] == expected
        assert {record["vocabulary_hash"] for record in records} == {expected_hash}
        [message] = [message for message in caplog.messages if "raise top_k" in message]
        assert message.startswith(f"On {sum(expected)} image")
    caplog.clear()
    run_labelling(options={**options, "top_k": max(counts)}, draw=tmp_path / "drawn", top=top)
    assert "--top-k" not in caplog.text
