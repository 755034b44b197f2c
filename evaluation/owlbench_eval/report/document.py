"""The public `Report` class: report data with loading, saving and rendering."""

from pathlib import Path
from typing import Self

from owlbench._internal.files import StrPath
from owlbench._internal.text import escape_surrogates
from owlbench_eval.report.render.formatting import describe_single_run
from owlbench_eval.report.render.tables import render_classes_csv, render_runs_csv, render_runs_latex
from owlbench_eval.report.schema import REPORT_FILES, ReportData
from owlbench_eval.report.serialization import read_report, serialize_report


class Report(ReportData):
    """Runs on one data set. The first is the baseline, and each of the others is compared with it."""

    @property
    def verdicts(self) -> list[str]:
        """Return the verdict of each comparison, or the summary of the only run."""
        return [comparison.verdict for comparison in self.comparisons] or [describe_single_run(self.runs[0])]

    def __repr__(self) -> str:
        return f"<Report: {' '.join(self.verdicts)}>"

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a report.json, or the one in the directory `path`.

        Raises `InvalidInputError` if the file is not a report, or has an unsupported format.
        """
        return read_report(Path(path, "report.json") if Path(path).is_dir() else Path(path), cls)

    def to_json(self) -> str:
        return serialize_report(self)

    def save(self, directory: StrPath, *, overwrite: bool = False) -> None:
        """Write report.json, report.html, runs.csv, classes.csv and runs.tex, all of them or none.

        Without `overwrite`, a file that owlbench did not write, or that was modified since, is refused.
        """
        from owlbench_eval.report.directory import open_report_directory

        run_names = [run.name for run in self.runs]
        with open_report_directory(directory, retained_runs=run_names, overwrite=overwrite) as output:
            output.save_report(self)

    def render_files(self) -> dict[str, str]:
        """Return the content of each of REPORT_FILES, by name, as text that encodes to UTF-8."""
        from owlbench_eval.report.render.page import render_page

        contents = (
            self.to_json() + "\n",
            render_page(self),
            render_runs_csv(self),
            render_classes_csv(self),
            render_runs_latex(self),
        )
        return dict(zip(REPORT_FILES, map(escape_surrogates, contents), strict=True))
