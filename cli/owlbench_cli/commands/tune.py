"""`owlbench tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from owlbench_cli.console import print_text, show_progress
from owlbench_cli.options import (
    BOOTSTRAP_FLAGS,
    DATASET_FLAGS,
    DECODE_FLAGS,
    MODEL_FLAGS,
    OVERWRITE_FLAG,
    REMOTE_FLAGS,
    DatasetArgument,
    ReportJson,
    add_flags,
    declare_flag,
)
from owlbench_cli.report_view import show_report

_TUNING_FLAGS = (
    declare_flag("holdout", str, "DATASET|FRACTION", "The images that only the report sees. Default: 0.3.")
    | declare_flag("holdout_images", Path, "DIR", "--images for the holdout.")
    | declare_flag("holdout_split", str, "NAME", "Hold out this split of --holdout, or else of DATASET.")
    | declare_flag(
        "effort",
        str,
        "quick|normal|thorough",
        "quick takes seconds; normal (default) adds a second stage, in minutes; thorough trains longer.",
    )
    | declare_flag("min_precision", float, "P", "Set each class's threshold for this precision, such as 0.9.")
    | declare_flag("min_recall", float, "R", "Set each class's threshold for this recall, such as 0.9.")
    | declare_flag("candidates", Path, "FILE", "YAML, from class to further phrases to try.")
    | declare_flag("templates", list[str], "TEXT", "A further template to try. Repeatable.")
    | declare_flag("words_only", bool, None, "Choose words, and write a plain vocabulary.")
    | declare_flag("refit", bool, None, "After the report, fit on all the images.")
)


@add_flags(
    _TUNING_FLAGS, OVERWRITE_FLAG, DATASET_FLAGS, BOOTSTRAP_FLAGS, DECODE_FLAGS, MODEL_FLAGS, REMOTE_FLAGS
)
def run_command(
    dataset: DatasetArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the tuned vocabulary.")],
    vocabulary: Annotated[
        str,
        typer.Option(
            "--vocabulary",
            "-v",
            metavar="VOCABULARY",
            help="The start: a YAML file, a name that --server holds, photo, bare or ensemble.",
        ),
    ] = "photo",
    report: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write the report.")] = None,
    as_json: ReportJson = False,
    **options: Any,
) -> None:
    """Fit a vocabulary to labelled images. A decode option that you set is fixed, not tuned."""
    from owlbench_cli import tuning_view
    from owlbench_eval import tune

    holdout_report = tune(dataset, vocabulary, out=out, report=report, progress=show_progress, **options)
    tuning = None if as_json else holdout_report.tuning
    if tuning:
        tuning_view.print_prompt_table(tuning)
        tuning_view.print_stage_table(tuning)
        print_text("Held out", "bold")
    show_report(holdout_report, report, as_json=as_json)
    if tuning:
        if tuning["operating_point"]:
            tuning_view.print_operating_point(tuning["operating_point"])
        tuning_view.print_advice(tuning["advice"])
    print_text(f"\nThe tuned vocabulary: {out}", stderr=as_json)
