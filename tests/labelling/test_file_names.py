"""Unusual file names through `detect`'s outputs, and what other tools' importers need in the exports."""

import io
import json
import os
import shutil

import pytest
import supervision
import yaml
from PIL import Image

from owlbench import Vocabulary
from owlbench_eval import score
from owlbench_eval.datasets import load_dataset
from owlbench_eval.session import EncoderConfig
from owlbench_labelling.annotated_images import encode_marked_jpeg
from owlbench_labelling.job import OutputConfig, label_images
from owlbench_labelling.sources import find_images
from tests.samples import encode_image, make_random_image, write_photos

CLASSES = ["no", "-1:30", "red cup"]
NAMES = [
    *("a.png", "a.png.jpg", "a.jpg", "a.jfif", "a", "b/c.png", "b__c.png", "b\\c.png"),
    *(
        "x" * 48 + "." * 201 + ".png",
        "猫" * 83 + ".png",
        os.fsdecode(b"caf\xe9.png"),
        os.fsdecode(b"caf\xe8.png"),
    ),
]


@pytest.fixture
def label_sources(tiny_detector):
    def run_labelling(sources, **outputs):
        vocabulary, config = Vocabulary(CLASSES, options={"top_k": 2}), EncoderConfig(tiny_detector)
        listing = find_images(sources)
        assert not label_images(listing, vocabulary, {}, config, OutputConfig(**outputs), lambda *_: None)

    return run_labelling


@pytest.fixture
def image_paths(tmp_path):
    """One image for each of NAMES, whose width is 40 plus its index."""
    (tmp_path / "photos" / "b").mkdir(parents=True)
    paths = [tmp_path / "photos" / name for name in NAMES]
    for index, path in enumerate(paths):
        path.write_bytes(encode_image(make_random_image(40 + index, 30, index)))
    return paths


def test_each_name_gets_its_own_yolo_files_and_picture(label_sources, image_paths, tmp_path):
    out = tmp_path / "out"
    label_sources(image_paths, out=out, format="yolo", draw=tmp_path / "drawn", top=len(NAMES))
    assert len(list((tmp_path / "drawn").rglob("*.jpg"))) == len(NAMES)
    assert sorted(load_dataset(out).sizes[:, 0]) == list(range(40, 40 + len(NAMES)))
    imported = supervision.DetectionDataset.from_yolo(
        str(out / "images"), str(out / "labels"), str(out / "data.yaml")
    )
    assert [len(detections) for _, _, detections in imported] == [2] * len(NAMES)
    # Ultralytics and FiftyOne read data.yaml with PyYAML, and Label Studio reads classes.txt.
    assert yaml.safe_load((out / "data.yaml").read_text())["names"] == CLASSES
    assert (out / "classes.txt").read_text().splitlines() == CLASSES


def test_each_name_survives_the_coco_export(label_sources, image_paths, tmp_path):
    label_sources(image_paths, out=tmp_path / "out", format="coco")
    dataset = load_dataset(tmp_path / "out" / "instances.json")
    assert list(dataset.get_image_paths()) == image_paths
    # CVAT requires `segmentation` and `iscrowd`, and reads category 0 as no label.
    annotations = json.loads((tmp_path / "out" / "instances.json").read_text())["annotations"]
    assert {(str(row["segmentation"]), row["iscrowd"], row["category_id"] > 0) for row in annotations} == {
        ("[]", 0, True)
    }


@pytest.mark.parametrize(("size", "expected"), [((1, 70_000), (1, 35_000)), ((70_000, 1), (35_000, 1))])
def test_a_side_beyond_the_jpeg_limit_is_reduced(size, expected):
    assert Image.open(io.BytesIO(encode_marked_jpeg(Image.new("RGB", size)))).size == expected


def test_named_pipes_are_skipped_but_broken_links_are_listed(tmp_path):
    write_photos(tmp_path, 1)
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "link.jpg").symlink_to("absent.jpg")
    assert find_images([tmp_path]).names == ["000.png", "link.jpg"]
    assert find_images([tmp_path / "000.png", tmp_path / "pipe.jpg"]).names == ["000.png"]


def test_images_on_another_drive_than_the_output_are_resumed(label_sources, tmp_path, monkeypatch, caplog):
    def raise_drive_error(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    write_photos(tmp_path / "photos", 2)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", raise_drive_error)
        label_sources([tmp_path / "photos"], out=tmp_path / "out")
    shutil.move(tmp_path / "out", tmp_path / "photos" / ".moved")
    with caplog.at_level("INFO", "owlbench"):
        label_sources([tmp_path / "photos"], out=tmp_path / "photos" / ".moved")
    assert "Resuming: 2 images done, 0 to go" in caplog.messages


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_the_journal_matches_each_name_in_its_own_export(label_sources, image_paths, tmp_path, format):
    out = tmp_path / "out"
    label_sources(image_paths, out=out, format=format)
    report = score(out, out / "detections.jsonl", allow_model_labels=True, resamples=0)
    assert report.runs[0].metrics["AP"] == 1
    assert report.notices[0].startswith("MODEL-LABELLED")
