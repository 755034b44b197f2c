"""The output directory of `evaluate`, `score`, `tune --report` and `Report.save`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Protocol

from owlbench._internal.files import StrPath, write_atomic
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import Vocabulary
from owlbench_eval.datasets import Dataset, write_results
from owlbench_eval.outputs.directory import OutputDirectory, open_output_directory
from owlbench_eval.report.legacy import find_report_files
from owlbench_eval.report.runs import Run, get_detections_name, get_vocabulary_name
from owlbench_eval.report.schema import REPORT_FILES

_GROUP = "report"


class RenderableReport(Protocol):
    def render_files(self) -> dict[str, str]:
        """Return the content of each of REPORT_FILES, by name."""


class ReportDirectory:
    """A locked directory that stages a report's files, created by `open_report_directory`."""

    def __init__(self, output: OutputDirectory, retained: set[str]) -> None:
        self._output, self._retained = output, retained

    def save_run(self, dataset: Dataset, run: Run) -> None:
        """Stage `detections/NAME.json` and, if the run has a vocabulary, `vocabularies/NAME.yaml`."""
        staging = self._output.staging_directory
        if (name := get_detections_name(run.name)) not in self._retained:
            write_results(staging / name, dataset, run.results)
        if run.vocabulary and (name := get_vocabulary_name(run.name)) not in self._retained:
            run.vocabulary.save(staging / name)

    def save_report(self, report: RenderableReport) -> None:
        """Commit the report's files and the staged runs. Earlier results that differ are archived."""
        for name, content in report.render_files().items():
            write_atomic(self._output.staging_directory / name, content)
        self._output.commit_group(_GROUP, archive=True, retained=self._retained, last="report.json")


@contextmanager
def open_report_directory(
    path: StrPath,
    dataset: Dataset | None = None,
    *,
    vocabularies: Iterable[Vocabulary] = (),
    run_names: Iterable[str] = (),
    results: Mapping[str, StrPath] | None = None,
    copy_results: bool = True,
    retained_runs: Iterable[str] = (),
    inputs: Iterable[object] = (),
    overwrite: bool = False,
) -> Iterator[ReportDirectory]:
    """Lock `path`, and validate every file that the report and its runs will write.

    - `dataset`: its annotation file is an input. It also verifies detections that have no manifest.
    - `vocabularies`: the resolved vocabularies of the runs. One may be an input at its own output path
      if that file loads equal; the file is then not written.
    - `run_names`: further runs with a vocabulary, which is not known yet.
    - `results`: results files by run name. They are inputs; with `copy_results`, `save_run` will copy them.
    - `retained_runs`: runs whose existing files are still current.
    - `inputs`: all other arguments that may be paths of input files.
    """
    results = results or {}
    sources = chain(inputs, results.values(), [dataset and dataset.source])
    with open_output_directory(path, inputs=sources, overwrite=overwrite) as output:
        if not output.manifest.has_group(_GROUP):
            output.adopt_files(_GROUP, find_report_files(output.path, dataset))
        targets, retained = list(REPORT_FILES), set[str]()
        for name in retained_runs:
            retained.update(_get_run_files(name))
        for name in run_names:
            targets += _get_run_files(name)
        for vocabulary in vocabularies:
            targets += _get_run_files(vocabulary.name)
            name = get_vocabulary_name(vocabulary.name)
            if output.path / name in output.inputs and _is_equal_vocabulary_file(
                output.path / name, vocabulary
            ):
                retained.add(name)
        for name, source in results.items():
            target = output.path / get_detections_name(name)
            if target.exists() and target.samefile(source):
                retained.update(_get_run_files(name))
            elif copy_results:
                targets.append(get_detections_name(name))
        output.validate_targets(name for name in targets if name not in retained)
        yield ReportDirectory(output, retained)


def _get_run_files(run_name: str) -> list[str]:
    return [get_detections_name(run_name), get_vocabulary_name(run_name)]


def _is_equal_vocabulary_file(path: Path, vocabulary: Vocabulary) -> bool:
    try:
        return Vocabulary.load(path) == vocabulary
    except InvalidInputError:
        return False
