"""A report's metrics as tables of text, for the terminal and report.html."""

from typing import NamedTuple

from owlbench._internal.text import format_count
from owlbench_eval.report.render.formatting import (
    format_difference,
    format_interval,
    format_points,
    format_score,
    get_metric_label,
    get_scoring_protocol,
)
from owlbench_eval.report.schema import Comparison, ReportData, RunReport

_MAX_CHANGED_CLASSES = 8
_MAX_CLASSES = 100  # in a single run's table; the files have all
_MAX_MISCLASSIFICATIONS = 5


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]


def make_terminal_tables(report: ReportData) -> list[Table]:
    single_run = None if report.comparisons else report.runs[0]
    details = (
        [_tabulate_classes(single_run), _tabulate_misclassifications(single_run)]
        if single_run
        else [_tabulate_class_changes(report, comparison) for comparison in report.comparisons]
    )
    tables = [
        *details,
        _tabulate_error_costs(report),
        tabulate_served_and_voc_metrics(report),
        tabulate_other_metrics(report),
        _tabulate_frequency_ap(report),
    ]
    tables += [_tabulate_served_changes(report), _tabulate_ap(report)]
    return [_drop_blank_columns(table) for table in tables if table.rows]


def tabulate_other_metrics(report: ReportData) -> Table:
    """Tabulate the protocol's metrics, except AP and those by class frequency, which have intervals."""
    scoring = get_scoring_protocol(report.protocol)
    shown = {*scoring.ap_metrics, *scoring.recall_metrics} - {"AP", *scoring.frequency_metrics}
    names = [name for name in report.runs[0].metrics if name in shown]
    rows = [[run.name, *(format_points(run.metrics[name]) for name in names)] for run in report.runs]
    return Table(
        f"{scoring.name}'s other figures",
        ["Run", *(get_metric_label(name, report.protocol) for name in names)],
        rows,
    )


def tabulate_served_and_voc_metrics(report: ReportData) -> Table:
    rows = []
    for run in report.runs:
        thresholds = {entry.threshold for entry in run.classes}
        values = (run.precision, run.recall, run.F1, run.VOC_AP, run.VOC_AP11)
        weighted = "" if run.weighted_AP is None else format_points(run.weighted_AP)
        threshold_text = format_score(*thresholds) if len(thresholds) == 1 else "by class"
        rows.append([run.name, threshold_text, *map(format_points, values), weighted])
    title = f"As served, at IoU 0.5; Pascal VOC's AP at IoU {report.protocol.get('voc_iou', 0.5):g}"
    headers = ["Run", "Threshold", "Precision", "Recall", "F1", "VOC", "VOC 11-pt", "Weighted AP"]
    return _drop_blank_columns(Table(title, headers, rows))


def _tabulate_ap(report: ReportData) -> Table:
    rows = [
        [run.name, format_points(run.metrics["AP"]), format_interval(run.intervals.get("AP")), "", "", ""]
        for run in report.runs
    ]
    for row, comparison in zip(rows[1:], report.comparisons, strict=False):
        row[3:] = (
            format_difference(comparison.AP.delta),
            format_interval(comparison.AP),
            _abbreviate_call(comparison.call),
        )
    return Table("AP", ["Run", "AP", "95% interval", "Change", "95% interval", "Call"], rows)


def _tabulate_frequency_ap(report: ReportData) -> Table:
    rows = []
    for name in get_scoring_protocol(report.protocol).frequency_metrics:
        differences = [None, *(getattr(comparison, name) for comparison in report.comparisons)]
        rows += [
            [
                run.name,
                name,
                format_points(run.metrics[name]),
                format_interval(run.intervals.get(name)),
                format_difference(difference.delta) if difference else "",
                format_interval(difference),
            ]
            for run, difference in zip(report.runs, differences, strict=False)
        ]
    headers = ["Run", "Metric", "AP", "95% interval", "Change", "95% interval"]
    return Table("AP of rare, common and frequent classes", headers, rows)


def _tabulate_served_changes(report: ReportData) -> Table:
    baseline = report.runs[0]
    rows = [
        [
            run.name,
            name,
            *(format_points(getattr(side, name)) for side in (baseline, run)),
            format_difference(entry.delta),
            format_interval(entry),
            _abbreviate_call(entry.call),
        ]
        for run, comparison in zip(report.runs[1:], report.comparisons, strict=False)
        if comparison.F1.delta is not None
        for name, entry in comparison.served.items()
    ]
    headers = ["Run", "Metric", "From", "To", "Change", "95% interval", "Call"]
    return Table(f"As served, change from {baseline.name}", headers, rows)


def _tabulate_class_changes(report: ReportData, comparison: Comparison) -> Table:
    before, after = (
        {entry.name: entry for entry in run.classes}
        for name in (comparison.baseline, comparison.candidate)
        for run in report.runs
        if run.name == name
    )
    rows = [
        [
            entry.name,
            f"{before[entry.name].images:,}",
            *(format_points(side[entry.name].AP) for side in (before, after)),
            format_difference(entry.delta),
            format_interval(entry),
            _abbreviate_call(entry.call),
        ]
        for entry in comparison.get_largest_changes(_MAX_CHANGED_CLASSES)
    ]
    title = f"Classes that moved most, from {comparison.baseline} to {comparison.candidate}"
    return Table(title, ["Class", "Images", "From", "To", "Change", "95% interval", "Call"], rows)


def _tabulate_classes(run: RunReport) -> Table:
    most_frequent = sorted(run.classes, key=lambda entry: -entry.objects)[:_MAX_CLASSES]
    rows = [
        [
            entry.name,
            f"{entry.objects:,}",
            format_points(entry.AP),
            format_interval(entry),
            *map(format_points, (entry.AP50, entry.F1, entry.best_F1)),
            format_score(entry.best_threshold),
        ]
        for entry in sorted(most_frequent, key=lambda entry: 1 if entry.AP is None else -entry.AP)
    ]
    title = (
        "Classes"
        if len(rows) == len(run.classes)
        else f"The commonest {format_count(len(rows), 'class', 'classes')}"
    )
    return Table(title, ["Class", "Boxes", "AP", "95% interval", "AP50", "F1", "Best F1", "at score"], rows)


def _tabulate_misclassifications(run: RunReport) -> Table:
    rows = [
        [f"{cell.labelled} taken for {cell.detected}", f"{cell.count:,}"]
        for cell in run.misclassifications[:_MAX_MISCLASSIFICATIONS]
    ]
    return Table("Commonest mix-ups, as served", ["Objects", "Count"], rows)


def _tabulate_error_costs(report: ReportData) -> Table:
    rows = [
        [run.name, *(format_points(error.cost) for error in run.errors)] for run in report.runs if run.errors
    ]
    headers = ["Run", *(error.kind.capitalize() for error in report.runs[0].errors)]
    return Table("AP50 lost to each kind of error", headers, rows)


def _abbreviate_call(call: str) -> str:
    return {"no measurable difference": "unclear", "too rare to tell": "too rare", "not tested": ""}.get(
        call, call
    )


def _drop_blank_columns(table: Table) -> Table:
    column_indices = [index for index in range(len(table.headers)) if any(row[index] for row in table.rows)]
    return Table(
        table.title,
        [table.headers[i] for i in column_indices],
        [[row[i] for i in column_indices] for row in table.rows],
    )
