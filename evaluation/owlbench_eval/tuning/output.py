"""The outputs of `tune`: the vocabulary file, an interim version of it, and the report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from owlbench._internal.files import StrPath
from owlbench._internal.text import fold_case, sanitize_file_stem
from owlbench.errors import InvalidInputError, OwlbenchError, Parameter
from owlbench.vocabulary import Vocabulary
from owlbench_eval.datasets import Dataset
from owlbench_eval.outputs.vocabulary_file import open_vocabulary_file
from owlbench_eval.progress import logger
from owlbench_eval.report import Report, Run
from owlbench_eval.report.directory import ReportDirectory, open_report_directory
from owlbench_eval.report.runs import get_detections_name, get_vocabulary_name
from owlbench_eval.report.schema import REPORT_FILES


@dataclass
class TuningOutput:
    """Locked and validated outputs, from `open_tuning_output`."""

    path: Path
    name: str  # of the tuned vocabulary
    is_new: bool  # no file was at `path` when this run started
    _write_vocabulary: Callable[[Vocabulary], None]
    _report_directory: ReportDirectory | None
    saved_result: str | None = None  # a description of what this run has written to `path`

    def save_interim(self, vocabulary: Vocabulary, description: str = "the quick stages' result") -> None:
        """Write an unfinished result if `is_new`: only a finished one replaces an earlier run's file."""
        if self.is_new:
            self._write_vocabulary(vocabulary)
            self.saved_result = description
            logger.info("Until tuning finishes, %s holds %s", self.path, description)

    def save_result(
        self, vocabulary: Vocabulary, dataset: Dataset, runs: Sequence[Run], report: Report
    ) -> None:
        """Write `vocabulary` first, so that a failure to write the report does not discard it."""
        self._write_vocabulary(vocabulary)
        self.saved_result = "the finished result"
        if not self._report_directory:
            return
        try:
            for run in runs:
                self._report_directory.save_run(dataset, run)
            self._report_directory.save_report(report)
        except (OSError, InvalidInputError) as error:
            parts = error.args if isinstance(error, InvalidInputError) else (error,)
            raise OwlbenchError(
                f"the tuned vocabulary is saved as {self.path}, but its report is not: ", *parts
            ) from error

    def describe_file(self) -> str:
        if self.saved_result:
            return f"{self.path} holds {self.saved_result}, which is usable as it is"
        return f"{self.path} is {'not written yet' if self.is_new else 'unchanged'}"


@contextmanager
def open_tuning_output(
    out: StrPath,
    report: StrPath | None,
    dataset: Dataset,
    initial: Vocabulary,
    *,
    inputs: Sequence[object],
    overwrite: bool,
) -> Iterator[TuningOutput]:
    """Lock and validate the file `out` and the directory `report`. On an interrupt, log what is saved."""
    path = Path(out)
    name = choose_tuned_name(path, initial.name)
    with ExitStack() as stack:
        if report is not None:
            _validate_out_path(path, report, [initial.name, name])
        write_vocabulary = stack.enter_context(open_vocabulary_file(out, inputs=inputs, overwrite=overwrite))
        directory = None
        if report is not None:
            directory = stack.enter_context(
                open_report_directory(
                    report,
                    dataset,
                    vocabularies=[initial],
                    run_names=[name],
                    inputs=inputs,
                    overwrite=overwrite,
                )
            )
        output = TuningOutput(path, name, not path.exists(), write_vocabulary, directory)
        try:
            yield output
        except KeyboardInterrupt, SystemExit:  # the CLI converts SIGTERM to SystemExit
            logger.warning(
                "Interrupted: %s. The same command resumes from the work in the cache.",
                output.describe_file(),
            )
            raise


def choose_tuned_name(out: Path, initial_name: str) -> str:
    """Return the stem of `out`, plus `-tuned` if it collides with `initial_name` as a file name."""
    stem = out.stem.strip() or "tuned"
    collides = sanitize_file_stem(fold_case(stem)) == sanitize_file_stem(fold_case(initial_name))
    return f"{stem}-tuned" if collides else stem


def _validate_out_path(out: Path, report: StrPath, run_names: Sequence[str]) -> None:
    """Raise InvalidInputError if a report in the directory `report` would also write the path `out`."""
    names = [*REPORT_FILES, *map(get_detections_name, run_names), *map(get_vocabulary_name, run_names)]
    report_paths = {Path(report, name).resolve() for name in names}
    if out.resolve() in report_paths or Path(report).resolve().is_relative_to(out.resolve()):
        raise InvalidInputError(
            Parameter("out"),
            f" {out} is also written by ",
            Parameter("report"),
            f" {report}; choose another ",
            Parameter("out"),
        )
