"""Recognising the files of a report directory that has no manifest, as version 0.1 wrote them.

The evidence is report.json. It cannot prove every file unchanged, but recognised files are only ever
archived, so an edit that goes unnoticed is not lost.
"""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from owlbench._internal.files import read_bytes, read_text
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import Vocabulary
from owlbench_eval.datasets import Dataset, read_results
from owlbench_eval.outputs.vocabulary_file import has_yaml_comment
from owlbench_eval.report.render.tables import render_classes_csv, render_runs_csv, render_runs_latex
from owlbench_eval.report.runs import get_detections_name, get_vocabulary_name
from owlbench_eval.report.schema import ReportData, RunProtocol
from owlbench_eval.report.serialization import read_report

_MTIME_TOLERANCE_SECONDS = 2  # the files of one report are written, or copied, together


def find_report_files(directory: Path, dataset: Dataset | None) -> Iterator[str]:
    """Yield the names of the files in `directory` that are consistent with its report.json."""
    report_path = directory / "report.json"
    if not _is_verified_file(report_path, _is_compact_json):
        return
    try:
        report = read_report(report_path, ReportData)
    except InvalidInputError:
        return
    max_mtime = report_path.stat().st_mtime + _MTIME_TOLERANCE_SECONDS
    checks: dict[str, Callable[[Path], bool]] = {
        "report.html": partial(_is_report_page, max_mtime),
        "runs.csv": partial(_is_column_subset, render_runs_csv(report)),
        "classes.csv": partial(_is_column_subset, render_classes_csv(report)),
        "runs.tex": lambda path: read_text(path) == render_runs_latex(report),
    }
    if dataset and not _has_same_ids(report, dataset):
        dataset = None
    for run in report.protocol.get("runs", ()):
        checks[get_detections_name(run["name"])] = partial(_is_run_detections, run, dataset, max_mtime)
        checks[get_vocabulary_name(run["name"])] = partial(_is_run_vocabulary, run)
    yield "report.json"
    yield from (name for name, check in checks.items() if _is_verified_file(directory / name, check))


def _is_verified_file(path: Path, check: Callable[[Path], bool]) -> bool:
    with suppress(InvalidInputError, msgspec.MsgspecError, csv.Error, RecursionError, ValueError):
        return path.is_file() and not path.is_symlink() and check(path)
    return False


def _is_compact_json(path: Path) -> bool:
    content = read_bytes(path)
    return msgspec.json.format(content, indent=-1) + b"\n" == content


def _is_report_page(max_mtime: float, path: Path) -> bool:
    page = read_text(path)
    is_complete = page.startswith("<!doctype html>") and page.endswith("</script>\n</body>\n</html>")
    return (
        is_complete and '<p class="brand">owlbench report</p>' in page and path.stat().st_mtime <= max_mtime
    )


def _is_column_subset(expected_csv: str, path: Path) -> bool:
    """Return whether the CSV at `path` equals `expected_csv`, except for columns that later versions add."""
    actual, expected = (list(csv.DictReader(io.StringIO(text))) for text in (read_text(path), expected_csv))
    return len(actual) == len(expected) and all(
        row.items() <= expected_row.items() for row, expected_row in zip(actual, expected, strict=True)
    )


def _has_same_ids(report: ReportData, dataset: Dataset) -> bool:
    """Return whether `dataset` has the image and class indices that `detections_hash` was computed on."""
    return (
        report.protocol.get("annotations_hash") == dataset.digest
        and report.protocol.get("image_ids_hash") == dataset.hash_image_ids()
        and tuple(entry.name for entry in report.runs[0].classes) == dataset.class_names
    )


def _is_run_detections(run: RunProtocol, dataset: Dataset | None, max_mtime: float, path: Path) -> bool:
    if read_bytes(path).count(b'{"image_id":') != run.get("detections"):
        return False
    if dataset is None:
        return path.stat().st_mtime <= max_mtime
    return read_results(path, dataset).compute_hash() == run.get("detections_hash")


def _is_run_vocabulary(run: RunProtocol, path: Path) -> bool:
    vocabulary = Vocabulary.load(path)
    is_equal = (vocabulary.name, vocabulary.hash) == (run["name"], run.get("vocabulary_hash"))
    return is_equal and not has_yaml_comment(read_text(path))
