import json

import pytest

from owlbench import Vocabulary
from owlbench.options import TileGrid
from tests.evaluation.tuning.synthetic import write_dataset


@pytest.fixture
def dataset(tmp_path):
    def rename_first_class(content):
        content["categories"][0]["name"] = "[red]a"

    return write_dataset(tmp_path / "data", range(8), edit=rename_first_class)


def test_json_output_is_the_holdout_report_and_tiles_are_saved(run_cli, tiny_model, dataset, tmp_path):
    out = tmp_path / "new/mine.yaml"
    result = run_cli(
        "tune",
        dataset,
        "--model",
        tiny_model,
        "--tiles",
        "2x1",
        "--holdout",
        "0.25",
        "--effort",
        "quick",
        "--out",
        out,
        "--json",
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [run["name"] for run in report["runs"]] == ["photo", "mine"]
    assert (report["protocol"]["images"], report["tuning"]["images"]) == (2, 6)
    assert Vocabulary.load(out).get_decode_options().tiles == TileGrid(2, 1)


def test_phrases_are_printed_without_markup_parsing(run_cli, tiny_model, dataset, tmp_path):
    (tmp_path / "phrases.yaml").write_bytes(b'\xef\xbb\xbf"[red]a": no\r\nbb: [x, 10]\r\ncc:\r\n')
    arguments = ["--candidates", "phrases.yaml", "--words-only", "--report", "report", "--out", "mine.yaml"]
    arguments += ["--min-precision", "0.9"]
    result = run_cli("tune", dataset, "--model", tiny_model, *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert all(row in rows for row in (["[red]a", "[red]a"], ["[red]a", "no"], ["bb", "x"], ["bb", "10"]))
    assert "Tuning did not help" in result.stdout
    assert ["[red]a", "pooled"] in rows
    assert "- Classes that need more labels: " in result.stdout
    assert (tmp_path / "report/report.html").exists()


def test_an_invalid_holdout_exits_2_with_a_message(run_cli, dataset, tmp_path):
    result = run_cli("tune", dataset, "--holdout", "1.5", "--out", tmp_path / "mine.yaml")
    assert (result.returncode, result.stdout) == (2, "")
    assert "between 0 and 1" in result.stderr
    assert "Traceback" not in result.stderr
