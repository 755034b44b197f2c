"""Rendering a report in the terminal, within 80 columns."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from owlbench_cli.console import get_console, make_table, make_text, print_text

if TYPE_CHECKING:
    from owlbench_eval.report import Report

_STYLE_BY_CALL = {"better": "green", "worse": "red", "mixed": "yellow"}


def show_report(report: Report, out: Path | None, *, as_json: bool) -> None:
    """Print `report` as JSON or as tables, and its path if it was saved in `out`."""
    if as_json:
        for notice in report.notices:
            print_text(notice, "bold yellow", stderr=True)
        sys.stdout.buffer.write(report.to_json().encode() + b"\n")
    else:
        print_report(report)
    if out is not None:
        print_text(f"\nThe full report: {out / 'report.html'}", stderr=as_json)


def print_report(report: Report) -> None:
    from owlbench_eval.report.render.formatting import describe_limits, describe_scope
    from owlbench_eval.report.render.layout import make_terminal_tables

    print_text(f"{describe_scope(report.protocol)}. Figures are × 100.", "dim")
    print_text(describe_limits(report.protocol), "dim")
    for section in make_terminal_tables(report):
        print_text(f"\n{section.title}", "bold")
        table = make_table(*section.headers)
        table.collapse_padding = True
        for row in section.rows:
            table.add_row(*map(make_text, row), style=_STYLE_BY_CALL.get(row[-1]))
        get_console().print(table)
    # Notices and verdicts are printed last, so that they stay on screen when the command exits.
    print_text()
    for notice in report.notices:
        get_console().print(make_text(notice, "bold yellow"))
    calls = [comparison.verdict_call for comparison in report.comparisons] or [""]
    for call, verdict in zip(calls, report.verdicts, strict=True):
        get_console().print(make_text(verdict, f"bold {_STYLE_BY_CALL.get(call, '')}"))
