"""`owlbench score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from owlbench_cli.console import show_progress
from owlbench_cli.options import (
    CACHE_FLAG,
    DATASET_FLAGS,
    OVERWRITE_FLAG,
    SCORING_FLAGS,
    THRESHOLD_FLAG,
    DatasetArgument,
    ReportJson,
    ReportOut,
    add_flags,
)
from owlbench_cli.report_view import show_report


@add_flags(OVERWRITE_FLAG, DATASET_FLAGS, THRESHOLD_FLAG, SCORING_FLAGS, CACHE_FLAG)
def run_command(
    dataset: DatasetArgument,
    results: Annotated[
        list[Path],
        typer.Argument(
            metavar="RESULTS...",
            help="COCO or Ultralytics results, or the output of `detect`. The first is the baseline.",
        ),
    ],
    out: ReportOut = None,
    as_json: ReportJson = False,
    **options: Any,
) -> None:
    """Score and compare any detectors' results files. Needs no model."""
    from owlbench_eval import score

    show_report(score(dataset, results, out=out, progress=show_progress, **options), out, as_json=as_json)
