"""`owlbench evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from owlbench_cli.console import show_progress
from owlbench_cli.options import (
    DATASET_FLAGS,
    DECODE_FLAGS,
    MODEL_FLAGS,
    OVERWRITE_FLAG,
    REMOTE_FLAGS,
    SCORING_FLAGS,
    DatasetArgument,
    ReportJson,
    ReportOut,
    add_flags,
)
from owlbench_cli.report_view import show_report


@add_flags(OVERWRITE_FLAG, DATASET_FLAGS, DECODE_FLAGS, SCORING_FLAGS, MODEL_FLAGS, REMOTE_FLAGS)
def run_command(
    dataset: DatasetArgument,
    vocabularies: Annotated[
        list[str] | None,
        typer.Option(
            "--vocabulary",
            "-v",
            metavar="VOCABULARY",
            help="A YAML file, a name that --server holds, or photo (default), bare or ensemble. "
            "Repeatable; the first is the baseline.",
        ),
    ] = None,
    results: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Another detector's results. Repeatable.")
    ] = None,
    out: ReportOut = None,
    as_json: ReportJson = False,
    **options: Any,
) -> None:
    """Compare prompt vocabularies on labelled images."""
    from owlbench_eval import evaluate

    report = evaluate(dataset, vocabularies, results=results, out=out, progress=show_progress, **options)
    show_report(report, out, as_json=as_json)
