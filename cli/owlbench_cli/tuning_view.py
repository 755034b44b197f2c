"""Rendering the `tuning` part of a report in the terminal."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from owlbench._internal.text import format_count
from owlbench_cli.console import get_console, make_table, make_text, print_text
from owlbench_eval.report.render.formatting import format_points
from owlbench_eval.report.tuning_schema import Advice, OperatingPoint, Rates

_MAX_CLASS_ROWS = 25


def print_prompt_table(tuning: Mapping[str, Any]) -> None:
    """Print AP with a row for each class and phrase, and a column for each template."""
    if not (prompt_cells := [cell for cell in tuning["words"] if cell["AP"] is not None]):
        return
    print_text(f"Words: AP × 100 on {format_count(tuning['images'], 'training image')}", "bold")
    print_text("With 95% intervals; * is chosen. A change needs a clear gain.", "dim")
    table = make_table(
        "Class", "Phrase", *dict.fromkeys(cell["template"] for cell in prompt_cells), text_column_count=2
    )
    table.collapse_padding = True
    for (name, phrases), row in groupby(prompt_cells, lambda cell: (cell["name"], cell["phrases"])):
        cells = (make_text(_format_ap_cell(cell), "bold" if cell["chosen"] else "") for cell in row)
        table.add_row(make_text(name), make_text(", ".join(phrases)), *cells)
    get_console().print(table)
    print_text()


def _format_ap_cell(cell: Mapping[str, Any]) -> str:
    interval = "" if cell["low"] is None else f" ({cell['low'] * 100:.0f}–{cell['high'] * 100:.0f})"
    return f"{'*' * cell['chosen']}{cell['AP'] * 100:.1f}{interval}"


def print_stage_table(tuning: Mapping[str, Any]) -> None:
    print_text(f"Stages: AP × 100 in {tuning['folds']}-fold cross-validation of the training images", "bold")
    table = make_table("Stage", "Setting", "AP", "Kept", text_column_count=2)
    for stage in tuning["stages"]:
        cells = (
            stage["name"],
            stage["setting"],
            format_points(stage["AP"]),
            "yes" if stage["kept"] else "no",
        )
        table.add_row(*map(make_text, cells))
    get_console().print(table)
    print_text()


def print_operating_point(point: OperatingPoint) -> None:
    """Print the held-out rates at the saved thresholds, beside those at the best-F1 thresholds."""
    print_text(f"\nThresholds for a {point['metric']} of at least {point['target'] * 100:g}%", "bold")
    print_text("Held-out rates × 100; in brackets, at the thresholds that maximise F1.", "dim")
    table = make_table("Class", "Target", "Threshold", "Boxes", "Precision", "Recall", text_column_count=2)
    classes = sorted(point["classes"], key=lambda entry: -entry["held_out_boxes"])
    box_count = sum(entry["held_out_boxes"] for entry in classes)
    for entry in classes[:_MAX_CLASS_ROWS]:
        status = entry["out_of_fold"]["status"] if entry["out_of_fold"] else "not tuned"
        cells = entry["name"], status, f"{entry['held_out']['threshold']:.3g}", f"{entry['held_out_boxes']:,}"
        table.add_row(*map(make_text, (*cells, *_format_rates(entry["held_out"], entry["best_f1"]))))
    rates = _format_rates(point["held_out"], point["best_f1"])
    table.add_row("All classes", "", "", f"{box_count:,}", *rates, style="bold")
    get_console().print(table)
    if (hidden_count := len(classes) - _MAX_CLASS_ROWS) > 0:
        print_text(f"report.json has {format_count(hidden_count, 'more class', 'more classes')}.", "dim")


def _format_rates(rates: Rates, reference: Rates) -> tuple[str, str]:
    return (
        f"{format_points(rates['precision'])} ({format_points(reference['precision'])})",
        f"{format_points(rates['recall'])} ({format_points(reference['recall'])})",
    )


def print_advice(advice: Advice) -> None:
    print_text("\nWhat to do next", "bold")
    if curve := advice["learning_curve"]:
        print_text("The learning curve of the quick stages, in cross-validation:", "dim")
        table = make_table("Training images", *(f"{point['images']:,}" for point in curve))
        table.add_row("AP × 100", *(format_points(point["AP"]) for point in curve))
        get_console().print(table)
    for suggestion in advice["suggestions"]:
        get_console().print(make_text(f"- {suggestion}"))
