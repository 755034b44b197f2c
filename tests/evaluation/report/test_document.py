import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from owlbench import InvalidInputError
from owlbench_eval import Report
from owlbench_eval.report import AnalysisOptions, Run, build_report
from tests.evaluation.metrics.scenes import make_noisy_results

FORMAT_1_PATH = Path(__file__).with_name("format-1.json")  # never regenerate this: users have files like it
FILES = ["classes.csv", "report.html", "report.json", "runs.csv", "runs.tex"]


def test_json_has_the_documented_keys_and_null_where_undefined(report):
    content = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert content["format"] == 1
    assert {"model", "revision", "precision", "nms", "images"} <= set(content["protocol"])
    assert " ".join(content["runs"][0]["metrics"]) == "AP AP50 AP75 APs APm APl AR1 AR10 AR100 ARs ARm ARl"
    assert content["runs"][0]["classes"][4].items() >= {"name": "unicorn", "AP": None}.items()
    comparison = content["comparisons"][0]
    assert (comparison["baseline"], comparison["candidate"]) == ("good", "bad")
    assert comparison["AP"]["low"] < comparison["AP"]["delta"] < comparison["AP"]["high"] < 0


def test_save_and_load_round_trip(report, tmp_path):
    tuned = replace(report, tuning={"words": {"cat": ["kitten"]}}, extras={"mine": [1]})
    tuned.save(tmp_path / "first")
    loaded = Report.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert loaded == tuned
    assert sorted(path.name for path in (tmp_path / "first").glob("[!.]*")) == FILES
    for name in FILES:
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


def test_unknown_keys_round_trip_at_any_depth(report, tmp_path):
    content = json.loads(report.to_json())
    content["later"] = {"a": None}
    content["runs"][1]["classes"][2]["later"] = [1, 2]
    content["comparisons"][0]["AP"]["later"] = 0
    (tmp_path / "report.json").write_text(json.dumps(content))
    assert json.loads(Report.load(tmp_path / "report.json").to_json()) == content


def test_unknown_protocol_and_tuning_keys_are_indexable_after_loading(report, tmp_path):
    content = json.loads(report.to_json())
    content["protocol"]["later"] = content["protocol"]["runs"][0]["later"] = 1
    content["tuning"] = {"later": 2}
    (tmp_path / "report.json").write_text(json.dumps(content))
    loaded = Report.load(tmp_path)
    assert (loaded.protocol, loaded.tuning) == (content["protocol"], content["tuning"])


def test_format_1_report_loads(tmp_path):
    loaded = Report.load(FORMAT_1_PATH)
    loaded.save(tmp_path)
    assert [run.metrics["AP"] for run in loaded.runs] == [1, 0]
    assert "none is worse than all" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2, "runs": 1}', "format 2, and this release reads 1; upgrade"),
        ('{"format": 1, "protocol": {}, "runs": [], "comparisons": []}', "no runs"),
        ('{"images": []}', "not an owlbench report"),
        ("[]", "not an owlbench report"),
        ('{"format": 1', "not an owlbench report"),
    ],
)
def test_newer_format_and_other_files_are_rejected(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        Report.load(tmp_path)


def test_disk_full_error_leaves_the_previous_report_unchanged(report, tmp_path, monkeypatch):
    Report.load(FORMAT_1_PATH).save(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    flushed = []

    def fail_third_fsync(descriptor):
        flushed.append(descriptor)
        if len(flushed) == 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail_third_fsync)
    with pytest.raises(OSError, match="No space"):
        report.save(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_text_that_is_not_utf8_is_escaped_in_every_file(make_labelled_dataset, tmp_path):
    name, dataset = os.fsdecode(b"caf\xe9"), make_labelled_dataset()
    directory = tmp_path / name
    directory.mkdir()
    Image.new("RGB", (320, 320)).save(directory / f"{name}.png")
    dataset = replace(dataset, source=name, image_folder=directory, file_names=(f"{name}.png",) * 40)
    runs = [Run("run", make_noisy_results(dataset, 0))]
    report = build_report(
        dataset.add_notices(name), runs, AnalysisOptions(resamples=0), {"results": {name: name}}
    )
    report.save(tmp_path / "out")
    loaded = Report.load(tmp_path / "out")
    assert (loaded.notices, loaded.protocol["results"]) == ([r"caf\udce9"], {r"caf\udce9": r"caf\udce9"})
    page = (tmp_path / "out/report.html").read_text()
    assert r"caf\udce9.png" in page
    assert "data:image/jpeg" in page


def test_a_picture_of_a_very_thin_image_is_embedded(make_labelled_dataset, tmp_path):
    Image.new("RGB", (1, 3000)).save(tmp_path / "thin.png")
    dataset = replace(make_labelled_dataset(), image_folder=tmp_path, file_names=("thin.png",) * 40)
    report = build_report(dataset, [Run("run", make_noisy_results(dataset, 0))], AnalysisOptions(resamples=0))
    assert "data:image/jpeg" in report.render_files()["report.html"]
