import json
from dataclasses import replace

import pytest

from owlbench import InvalidInputError, Vocabulary
from owlbench_eval.datasets import load_dataset, read_results
from owlbench_eval.report import Report, Run
from owlbench_eval.report.directory import open_report_directory
from owlbench_eval.report.schema import REPORT_FILES
from tests.evaluation.outputs.helpers import copy_legacy_outputs, read_files

PHOTO_FILES = ["detections/photo.json", "vocabularies/photo.yaml"]


@pytest.fixture
def output_directory(tmp_path):
    """The runs `photo` and `bare`, as version 0.1 wrote them."""
    return copy_legacy_outputs(tmp_path) / "evaluate"


@pytest.fixture
def save_photo_run(output_directory):
    dataset = load_dataset(output_directory.parent / "data/labels.json")
    vocabulary = Vocabulary.load(output_directory / "vocabularies/photo.yaml")
    results = read_results(output_directory / "detections/photo.json", dataset)
    report = Report.load(output_directory)
    report = replace(report, runs=report.runs[:1], comparisons=[], examples=[])

    def save_run(vocabulary=vocabulary, **options):
        vocabularies = [vocabulary] if vocabulary else []
        with open_report_directory(output_directory, dataset, vocabularies=vocabularies, **options) as output:
            output.save_run(dataset, Run("photo", results, vocabulary))
            output.save_report(report)

    return save_run


def list_current_files(output_directory):
    return sorted(name for name in read_files(output_directory) if not name.startswith("previous/"))


def test_a_directory_of_version_0_1_is_recognised_and_archived(output_directory, save_photo_run):
    previous_files = read_files(output_directory)
    save_photo_run()
    assert read_files(output_directory / "previous/1") == previous_files
    assert list_current_files(output_directory) == sorted([*REPORT_FILES, *PHOTO_FILES])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("classes.csv", b"photo,cat", b"photo,dog"),
        ("runs.csv", b"run,", b"name,"),
        ("runs.tex", b"Box AP", b"Our AP"),
        ("report.html", b"</body>", b"notes</body>"),
        ("report.json", b'"runs":', b'"runs": '),
        ("detections/photo.json", b'"score":0.', b'"score":0.0'),
        ("vocabularies/photo.yaml", b"top_k: 2", b"top_k: 3"),
        ("vocabularies/photo.yaml", b"top_k: 2", b"top_k: 2  # enough"),
    ],
)
@pytest.mark.parametrize("has_manifest", [False, True])
def test_an_edited_file_is_rejected_and_named_in_the_error(
    output_directory, save_photo_run, name, old, new, has_manifest
):
    if has_manifest:
        save_photo_run()
    content = (output_directory / name).read_bytes()
    assert old in content
    (output_directory / name).write_bytes(content.replace(old, new, 1))
    previous_files = read_files(output_directory)
    with pytest.raises(InvalidInputError, match=f"{name}.*`overwrite`"):
        save_photo_run()
    assert read_files(output_directory) == previous_files


def test_scoring_a_run_in_place_retains_its_files(output_directory, save_photo_run):
    previous_files = read_files(output_directory)
    save_photo_run(None, results={"photo": output_directory / "detections/photo.json"}, copy_results=False)
    assert list_current_files(output_directory) == sorted([*REPORT_FILES, *PHOTO_FILES])
    assert read_files(output_directory / "previous/1") == {
        k: v for k, v in previous_files.items() if k not in PHOTO_FILES
    }


def test_an_input_vocabulary_at_its_output_path_is_never_written(output_directory, save_photo_run):
    path = output_directory / "vocabularies/photo.yaml"
    path.write_text(text := f"# mine\n{path.read_text()}")
    save_photo_run(inputs=[path])
    with pytest.raises(InvalidInputError, match="its input"):
        save_photo_run(Vocabulary("dog", name="photo"), inputs=[path], overwrite=True)
    assert path.read_text() == text


def test_the_labels_file_is_protected_as_an_input(output_directory):
    labels_path = (output_directory.parent / "data/labels.json").replace(
        output_directory / "detections/photo.json"
    )
    dataset = load_dataset(labels_path, need_images=False)
    with (
        pytest.raises(InvalidInputError, match="its input"),
        open_report_directory(output_directory, dataset, run_names=["photo"], overwrite=True),
    ):
        pass


def test_saving_a_loaded_report_retains_its_runs(output_directory):
    names = list_current_files(output_directory)
    Report.load(output_directory).save(output_directory)
    assert list_current_files(output_directory) == names


def test_saving_a_report_replaces_an_untracked_file_only_with_overwrite(output_directory, tmp_path):
    (tmp_path / "report.json").write_text('{"mine":1}\n')
    with pytest.raises(InvalidInputError, match=r"report\.json"):
        Report.load(output_directory).save(tmp_path)
    Report.load(output_directory).save(tmp_path, overwrite=True)
    assert Report.load(tmp_path) == Report.load(output_directory)
    assert json.loads((tmp_path / "previous/1/report.json").read_text()) == {"mine": 1}
