"""The rule for output files, as `evaluate`, `score` and `tune` apply it."""

import errno
import shutil
import stat
from pathlib import Path

import pytest

from owlbench import InvalidInputError, OwlbenchError, Vocabulary
from owlbench_eval import Report, evaluate, score, tune
from owlbench_eval.report.directory import open_report_directory

VERSION_0_1 = Path(__file__).parent / "outputs/version_0_1"
LABELS, RESULTS = "data/labels.json", "evaluate/detections/photo.json"
USER_CONTENT = "classes: [cat]\n"


@pytest.fixture
def run_command(tiny_model, tmp_path, monkeypatch):
    """Return a function that runs a command in a copy of the files that version 0.1 wrote."""
    monkeypatch.chdir(shutil.copytree(VERSION_0_1, tmp_path / "work"))
    model = {"model": tiny_model, "precision": "float32"}

    def call_command(command, directory, labels=LABELS, **options):
        if command == "score":
            return score(labels, options.pop("results", RESULTS), out=directory, resamples=0, **options)
        if command == "evaluate":
            return evaluate(labels, out=directory, resamples=0, **model, **options)
        return tune(
            labels, report=directory, words_only=True, resamples=0, **{"out": "mine.yaml"} | model | options
        )

    return call_command


def write_file(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("evaluate", "p/vocabularies/photo.yaml"),
        ("score", "p/classes.csv"),
        ("tune", "p/report.html"),
        ("tune", "mine.yaml"),
    ],
)
def test_a_users_file_is_replaced_only_with_overwrite(run_command, command, name):
    path = write_file(name, USER_CONTENT)
    path.chmod(0o600)
    with pytest.raises(InvalidInputError, match=f"{path.name}.*`overwrite`"):
        run_command(command, "p")
    assert (path.read_text(), Path("p/report.json").exists()) == (USER_CONTENT, False)
    run_command(command, "p", overwrite=True)
    assert path.read_text() != USER_CONTENT
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("command", ["evaluate", "tune"])
@pytest.mark.parametrize("labels", ["p/detections/photo.json", "p/detections"])
def test_input_labels_are_not_replaced_even_with_overwrite(run_command, command, labels):
    path = write_file("p/detections/photo.json", content := Path(LABELS).read_text())
    with pytest.raises(InvalidInputError, match="would replace its input"):
        run_command(command, "p", labels, images="data/images", overwrite=True)
    assert path.read_text() == content


def test_input_results_are_not_replaced_even_with_overwrite(run_command):
    path = write_file("p/report.json", "[]")
    with pytest.raises(InvalidInputError, match="would replace its input"):
        run_command("score", "p", results=path, overwrite=True)
    assert path.read_text() == "[]"


@pytest.mark.parametrize("command", ["evaluate", "score", "tune"])
def test_a_rerun_replaces_the_output_of_version_0_1(run_command, command):
    for _ in range(2):
        report = run_command(command, "evaluate")
        assert Report.load("evaluate").to_json() == report.to_json()


@pytest.mark.parametrize("command", ["evaluate", "score", "tune"])
def test_a_second_command_into_one_directory_is_refused(run_command, command):
    with open_report_directory("p"), pytest.raises(InvalidInputError, match="another run is writing"):
        run_command(command, "p")


def test_an_earlier_run_of_another_name_is_archived(run_command):
    run_command("evaluate", "p", vocabulary="bare")
    earlier = Path("p/detections/bare.json").read_bytes()
    run_command("evaluate", "p")
    assert [path.name for path in Path("p/detections").iterdir()] == ["photo.json"]
    assert [path.read_bytes() for path in Path("p/previous").rglob("bare.json")] == [earlier]


def test_a_failed_report_keeps_the_tuned_vocabulary(run_command, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Report, "render_files", raise_disk_full)
    with pytest.raises(OwlbenchError, match=r"saved as new\.yaml.*No space"):
        run_command("tune", "p", out="new.yaml")
    assert Vocabulary.load("new.yaml").fitted_on
    assert not list(Path("p").glob("*.partial"))


@pytest.mark.parametrize("out", ["p/vocabularies/mine.yaml", "p/report.json", "p"])
def test_out_cannot_be_a_path_of_the_report(run_command, out):
    with pytest.raises(InvalidInputError, match="also written by `report`"):
        run_command("tune", "p", out=out)
