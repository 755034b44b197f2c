import pytest

from owlbench import InvalidInputError, Vocabulary
from owlbench_eval.datasets import read_results
from owlbench_eval.report import AnalysisOptions, Run, build_report, name_results_files, validate_run_names
from owlbench_eval.report.directory import open_report_directory
from owlbench_eval.report.runs import disambiguate_run_names
from tests.evaluation.metrics.scenes import make_noisy_results


@pytest.mark.parametrize("names", [["a", "b", "a"], ["Photo", "photo"], ["a/b", "a?b"], ["a", " "]])
def test_blank_and_colliding_run_names_are_rejected(names):
    with pytest.raises(InvalidInputError, match="run"):
        validate_run_names(names)


def test_equal_file_stems_are_prefixed_with_their_directories(tmp_path):
    paths = [
        tmp_path / name for name in ("yolo/val/results.json", "detr/val/results.json", "yolo/other.json")
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert name_results_files(paths) == ["yolo/val/results", "detr/val/results", "other"]


@pytest.mark.parametrize(
    ("names", "paths", "expected"),
    [
        (["photo", "photo"], [None, "out/photo.json"], ["photo", "photo-2"]),
        (["Photo", "photo"], ["a/Photo.json", "b/photo.json"], ["a/Photo", "b/photo"]),
        (["x", "x", "x-2"], ["a/x.json", "a/x.jsonl", None], ["x", "x-3", "x-2"]),
        (["x", "x"], ["a/../b/x.json", "c/x.json"], ["b/x", "c/x"]),
        (["x" * 200] * 2, [None, None], ["x" * 200, "2-" + "x" * 200]),
    ],
)
def test_colliding_run_names_become_distinct(names, paths, expected):
    assert disambiguate_run_names(names, paths) == expected


def test_run_files_stay_inside_the_output_directory_and_round_trip(make_labelled_dataset, tmp_path):
    dataset = make_labelled_dataset()
    run = Run("../../x", make_noisy_results(dataset, 0), Vocabulary.load("bare").resolve(dataset.class_names))
    with open_report_directory(tmp_path / "out", vocabularies=[run.vocabulary]) as output:
        output.save_run(dataset, run)
        output.save_report(build_report(dataset, [run], AnalysisOptions(resamples=0)))
    paths = (path for path in tmp_path.rglob("*x.*") if path.is_file())
    detections, vocabulary = sorted(paths)
    assert [detections.parent, vocabulary.parent] == [
        tmp_path / "out/detections",
        tmp_path / "out/vocabularies",
    ]
    assert read_results(detections, dataset).scores.tolist() == run.results.scores.tolist()
    assert Vocabulary.load(vocabulary).hash == run.vocabulary.hash
