import json
import os
import shutil
from pathlib import Path

import pytest

from owlbench import InvalidInputError
from owlbench_eval import Report, evaluate, score, tune
from owlbench_eval.datasets import load_dataset
from tests.samples import write_photos


@pytest.fixture(scope="module")
def exports(tmp_path_factory, tiny_model, run_cli):
    root = tmp_path_factory.mktemp("exports")
    write_photos(root / "photos", 6)
    for format in "coco", "yolo":
        options = ["--model", tiny_model, "--precision", "float32", "--threshold", 0, "--top-k", 4]
        process = run_cli(
            "detect",
            root / "photos",
            "-p",
            "cat",
            "-p",
            "dog",
            "--out",
            root / format,
            "--format",
            format,
            *options,
        )
        assert process.returncode == 0, process.stderr
    return root


@pytest.fixture
def options(tiny_model):
    return {"model": tiny_model, "precision": "float32", "resamples": 0}


def copy_export(exports, format, directory, *, with_journal):
    ignore = None if with_journal else shutil.ignore_patterns("*.jsonl", "labelling.json", ".*")
    return shutil.copytree(exports / format, directory / "copy", ignore=ignore)


@pytest.mark.parametrize("with_journal", [True, False])
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_an_uncorrected_export_is_refused_unless_allowed(exports, options, tmp_path, format, with_journal):
    labels = copy_export(exports, format, tmp_path, with_journal=with_journal)
    if format == "coco":
        path = labels / "instances.json"
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True))
    with pytest.raises(InvalidInputError, match=r"model's own output.*`allow_model_labels`"):
        evaluate(labels, **options)
    with pytest.raises(InvalidInputError, match="model's own output"):
        tune(labels, out=tmp_path / "tuned.yaml", **options)
    report = evaluate(labels, allow_model_labels=True, **options)
    assert report.notices[0].startswith("MODEL-LABELLED")
    report = tune(labels, out=tmp_path / "tuned.yaml", words_only=True, allow_model_labels=True, **options)
    assert report.notices[0].startswith("MODEL-LABELLED")


def test_score_refuses_an_uncorrected_export(exports, tmp_path):
    (tmp_path / "empty.json").write_text("[]")
    with pytest.raises(InvalidInputError, match="model's own output"):
        score(exports / "coco", tmp_path / "empty.json")
    assert score(exports / "coco", tmp_path / "empty.json", allow_model_labels=True).protocol[
        "allow_model_labels"
    ]


@pytest.mark.parametrize("name", ["instances.json", "data.yaml"])
def test_an_export_of_version_0_1_is_refused(tmp_path, name):
    root = Path(__file__).parent / "outputs/version_0_1"
    images = tmp_path / "images"
    shutil.copytree(root / "data/images", images, ignore=shutil.ignore_patterns("[2-7].png"))
    with pytest.raises(InvalidInputError, match="model's own output"):
        evaluate(root / "detect" / name, images=images)


CORRECTIONS = {
    "moved": lambda rows: [{**rows[0], "bbox": [rows[0]["bbox"][0] + 1, *rows[0]["bbox"][1:]]}, *rows[1:]],
    "relabelled": lambda rows: [{**rows[0], "category_id": 3 - rows[0]["category_id"]}, *rows[1:]],
    "deleted": lambda rows: rows[1:],
    "added": lambda rows: [*rows, {**rows[0], "bbox": [1, 2, 30, 40]}],
}


@pytest.mark.parametrize("with_journal", [True, False])
@pytest.mark.parametrize("apply_correction", CORRECTIONS.values(), ids=CORRECTIONS)
def test_single_correction_is_accepted_with_info_and_scores_unchanged(
    exports, options, tmp_path, apply_correction, with_journal
):
    path = copy_export(exports, "coco", tmp_path, with_journal=with_journal) / "instances.json"
    content = json.loads(path.read_text())
    content["annotations"] = apply_correction(content["annotations"])
    path.write_text(json.dumps(content))
    # A relabelled box may repeat another class's box on the same region.
    distinct = {(row["image_id"], row["category_id"], *row["bbox"]) for row in content["annotations"]}
    assert evaluate(path, **options).protocol["boxes"] == len(distinct)


def test_corrected_yolo_labels_are_accepted(exports, options, tmp_path):
    labels = copy_export(exports, "yolo", tmp_path, with_journal=True)
    (labels / "labels/000.txt").write_text("")
    assert evaluate(labels, **options).protocol["boxes"] == 20


def test_an_export_with_a_file_name_that_is_not_utf8_can_be_evaluated(tiny_model, run_cli, options, tmp_path):
    write_photos(tmp_path / "photos", 2)
    source, name = min((tmp_path / "photos").iterdir()), os.fsdecode(b"caf\xe9.jpg")
    source.rename(source.with_name(name))
    flags = ["-p", "cat", "--model", tiny_model, "--threshold", 0, "--top-k", 4, "--format", "coco"]
    assert run_cli("detect", tmp_path / "photos", "--out", tmp_path / "export", *flags).returncode == 0
    assert name in load_dataset(tmp_path / "export").file_names
    evaluate(tmp_path / "export", out=tmp_path / "report", allow_model_labels=True, threshold=1, **options)
    assert r"caf\udce9.jpg" in [example.file_name for example in Report.load(tmp_path / "report").examples]


def test_tune_reports_labels_in_another_box_format(exports, options, tmp_path):
    content = json.loads((exports / "coco/instances.json").read_text())
    for row in content["annotations"]:
        x, y, width, height = row["bbox"]
        row["bbox"] = [x + width / 2, y + height / 2, width, height]
    path = tmp_path / "centres.json"
    path.write_text(json.dumps(content | {"info": {}}))
    report = tune(path, images=exports / "photos", out=tmp_path / "tuned.yaml", words_only=True, **options)
    [notice] = [notice for notice in report.notices if notice.startswith("CHECK THE LABELS")]
    assert "the labels' boxes are a centre and a size" in notice
