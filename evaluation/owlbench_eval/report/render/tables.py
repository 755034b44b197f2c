"""Rendering of a report as CSV and LaTeX, with user-supplied text escaped."""

import csv
import io
import unicodedata
from dataclasses import fields
from typing import Any

from owlbench._internal.text import escape_unprintable
from owlbench_eval.report.render.formatting import (
    UNDEFINED,
    describe_scope,
    format_difference,
    format_points,
    get_scoring_protocol,
)
from owlbench_eval.report.schema import ClassReport, Difference, Interval, ReportData

_RUN_METRICS = ("precision", "recall", "F1", "VOC_AP", "VOC_AP11", "weighted_AP")
_CLASS_METRICS = [
    f.name for f in fields(ClassReport) if f.name not in ("name", "prompts", "curve", "frequency")
]
_LATEX_SUBSCRIPTS = {"AP50": "{50}", "AP75": "{75}", "APs": "S", "APm": "M", "APl": "L"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\, these would be its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def render_runs_csv(report: ReportData) -> str:
    """Return runs.csv, with one row per run."""
    rows = []
    for run, comparison in zip(report.runs, [None, *report.comparisons], strict=False):
        row = {"run": run.name, **run.metrics, **vars(run.intervals.get("AP", Interval()))}
        row |= {name: getattr(run, name) for name in _RUN_METRICS}
        row |= {f"cost_{error.kind.replace(' ', '_')}": error.cost for error in run.errors}
        if comparison:
            row |= _get_difference_columns(comparison.AP, comparison.p_adjusted, comparison.call)
            for name, entry in comparison.served.items():
                columns = _get_difference_columns(entry, entry.p_adjusted, entry.call)
                row |= {f"{name}_{key}": value for key, value in columns.items()}
            row |= {"served_call": comparison.served_call, "overall_call": comparison.overall_call}
        rows.append(row)
    return _write_csv(rows, report)


def render_classes_csv(report: ReportData) -> str:
    """Return classes.csv, with one row per run and class."""
    rows = []
    for run, comparison in zip(report.runs, [None, *report.comparisons], strict=False):
        differences = {entry.name: entry for entry in comparison.classes} if comparison else {}
        for entry in run.classes:
            row = {
                "run": run.name,
                "class": entry.name,
                **{key: getattr(entry, key) for key in _CLASS_METRICS},
            }
            row["prompts"] = " | ".join(entry.prompts)
            if entry.frequency:
                row["frequency"] = entry.frequency
            if difference := differences.get(entry.name):
                row |= _get_difference_columns(difference, difference.p_adjusted, difference.call)
            rows.append(row)
    return _write_csv(rows, report)


def render_runs_latex(report: ReportData) -> str:
    """Return runs.tex, a booktabs table with one row per run."""
    scoring = get_scoring_protocol(report.protocol)
    header = [
        "Run",
        "AP",
        *(f"AP$_{_LATEX_SUBSCRIPTS.get(name, name[-1])}$" for name in scoring.ap_metrics[1:]),
    ]
    rows = [
        [
            _escape_latex(run.name),
            *(format_points(run.metrics[name]).replace(UNDEFINED, "--") for name in scoring.ap_metrics),
        ]
        for run in report.runs
    ]
    caption = rf"Box AP $\times$ 100 on {describe_scope(report.protocol)}."
    if "scoring" in report.protocol:
        caption += f" {scoring.name} protocol."
    if report.comparisons:
        header.append(r"$\Delta$AP")
        cells = [_format_latex_difference(c.AP, c.call) for c in report.comparisons]
        rows = [[*row, cell] for row, cell in zip(rows, ["", *cells], strict=False)]
        caption += r" $\Delta$AP is from the first row."
    if any(comparison.AP.low is not None for comparison in report.comparisons):
        caption += r" Brackets: 95\% paired bootstrap interval. $^*$: $p < 0.05$ after Holm's correction."
    heading, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        heading,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{caption}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _get_difference_columns(difference: Difference, p_adjusted: float | None, call: str) -> dict[str, Any]:
    bounds = {"delta": difference.delta, "delta_low": difference.low, "delta_high": difference.high}
    return {**bounds, "p_adjusted": p_adjusted, "call": call}


def _write_csv(rows: list[dict[str, Any]], report: ReportData) -> str:
    """Return `rows` as CSV, with the name of the scoring protocol as the last column."""
    text, scoring = io.StringIO(), {"scoring": get_scoring_protocol(report.protocol).name}
    writer = csv.DictWriter(text, [*dict.fromkeys(key for row in rows for key in row), *scoring])
    writer.writeheader()
    writer.writerows({key: _escape_cell(value) for key, value in row.items()} | scoring for row in rows)
    return text.getvalue()


def _escape_cell(value: object) -> object:
    """Escape a string `value`. A leading apostrophe stops spreadsheets from evaluating it as a formula."""
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_latex(text: str) -> str:
    return unicodedata.normalize("NFC", escape_unprintable(text)).translate(_LATEX_ESCAPES)


def _format_latex_difference(difference: Difference, call: str) -> str:
    if difference.delta is None:
        return "--"
    star = "^*" if call in ("better", "worse") else ""
    interval = (
        ""
        if difference.low is None
        else f" $[{format_difference(difference.low)}, {format_difference(difference.high)}]$"
    )
    return f"${format_difference(difference.delta)}{star}${interval}"
