import json
import subprocess
import sys

import pytest
from rich.console import Console

from owlbench_cli import report_view
from owlbench_cli.options import parse_flag
from owlbench_eval import Report, score

CLASS_NAMES = ["[red]x", "\x1b[2Jwipe", "traffic light"]


@pytest.fixture(scope="module")
def json_paths(tmp_path_factory):
    """Labels for 12 images with a box per class, and results: `all` has every box, `most` omits class 0."""
    directory = tmp_path_factory.mktemp("score")
    boxes = [
        {"image_id": f"i{i}", "category_id": 10 * c, "bbox": [50 * c, 0, 40, 40]}
        for i in range(12)
        for c in range(3)
    ]
    labels = {
        "images": [{"id": f"i{i}", "file_name": f"{i // 2}/{i}.jpg"} for i in range(12)],
        "categories": [{"id": 10 * c, "name": name} for c, name in enumerate(CLASS_NAMES)],
        "annotations": [{"id": index, **box} for index, box in enumerate(boxes)],
    }
    detections = [{**box, "score": 0.5} for box in boxes]
    contents = {
        "labels": labels,
        "all": detections,
        "most": [row for row in detections if row["category_id"]],
        "none": [],
    }
    for name, content in contents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return {name: directory / f"{name}.json" for name in contents}


def test_json_output_equals_the_saved_report(run_cli, json_paths, tmp_path):
    result = run_cli(
        "score",
        json_paths["labels"],
        json_paths["all"],
        json_paths["most"],
        json_paths["none"],
        "--json",
        "--out",
        tmp_path,
    )
    content = json.loads(result.stdout)
    assert content == json.loads((tmp_path / "report.json").read_text())
    assert [(run["name"], run["metrics"]["AP"]) for run in content["runs"]] == [
        ("all", 1),
        ("most", 2 / 3),
        ("none", 0),
    ]
    assert "intervals are rough" in result.stderr


def test_flags_set_the_protocol_and_class_names_are_not_parsed_as_markup(run_cli, json_paths, tmp_path):
    (tmp_path / "weights.yaml").write_text("traffic light: 3")
    settings = {
        "limit": 11,
        "seed": 4,
        "resamples": 200,
        "group_by": "folder",
        "max_detections": 300,
        "voc_iou": 0.3,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--threshold=0", "--class-weights", tmp_path / "weights.yaml", "--out", tmp_path]
    result = run_cli("score", json_paths["labels"], json_paths["all"], json_paths["most"], *flags)
    report = Report.load(tmp_path)
    assert report.protocol.items() >= settings.items()
    assert (report.runs[1].weighted_AP, report.runs[1].classes[0].threshold) == (0.8, 0)
    assert "most is worse than all: -33.3 AP" in result.stdout
    assert "Worse on [red]x." in result.stdout
    assert "AR300" in result.stdout


@pytest.mark.parametrize("runs", [["most"], ["all", "most", "none"]])
def test_no_metric_wraps_at_80_columns(json_paths, monkeypatch, capsys, runs):
    report = score(json_paths["labels"], [json_paths[name] for name in runs])
    outputs = []
    for width in 80, 200:
        monkeypatch.setattr(report_view, "get_console", lambda width=width: Console(width=width))
        report_view.print_report(report)
        outputs.append(capsys.readouterr().out)
    assert max(map(len, outputs[0].splitlines())) <= 80
    assert outputs[0].split() == outputs[1].split()
    assert "\\x1b[2Jwipe" in outputs[0]


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["all"], "all.json is given twice"),
        (["gone.json"], "gone.json does not exist"),
        (["--resamples=3"], "resamples"),
    ],
)
def test_invalid_input_exits_2_with_a_message(run_cli, json_paths, extra_arguments, message):
    result = run_cli(
        "score",
        json_paths["labels"],
        json_paths["all"],
        *(json_paths.get(item, item) for item in extra_arguments),
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_score_accepts_a_list_or_varargs_and_a_class_subset(json_paths):
    report = score(json_paths["labels"], [json_paths["all"], json_paths["most"]], classes=["Traffic_Light"])
    assert report == score(
        json_paths["labels"], json_paths["all"], json_paths["most"], classes=["traffic light"]
    )
    assert report.runs[1].metrics["AP"] == 1


def test_commas_separate_classes_unless_escaped():
    assert parse_flag("classes", ["cat, dog", r"nut\, hex,"]) == ["cat", "dog", "nut, hex"]


def test_score_imports_no_model_library(json_paths, tmp_path):
    code = (
        "import sys, owlbench_cli.commands.score; from owlbench_eval import score;"
        "score(*sys.argv[1:3], out=sys.argv[3]);"
        "print({'torch', 'transformers', 'openvino', 'matplotlib', 'scipy.stats'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, json_paths["labels"], json_paths["all"], tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"
