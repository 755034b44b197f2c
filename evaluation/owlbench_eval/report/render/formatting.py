"""Formatting of metrics and verdicts, shared by the terminal, report.html and report.json."""

import math
from collections.abc import Mapping
from typing import Any

from owlbench._internal.text import format_count, format_list
from owlbench_eval.datasets.scoring_protocol import COCO, LVIS, ScoringProtocol
from owlbench_eval.report.schema import (
    ClassReport,
    Comparison,
    Difference,
    Interval,
    MetricValue,
    RunReport,
)

UNDEFINED = "–"


def format_points(value: MetricValue) -> str:
    """Format a fraction × 100 with one decimal, the convention for AP."""
    return UNDEFINED if value is None else f"{value * 100:.1f}"


def format_difference(value: MetricValue) -> str:
    """Format a difference × 100 with its sign. Values below 0.095 points get two decimals."""
    if value is None:
        return UNDEFINED
    return f"{value * 100:+.{2 if abs(value) < 0.00095 else 1}f}" if abs(value) >= 0.00005 else "0.0"


def format_interval(entry: Interval | Difference | ClassReport | None) -> str:
    """Format the interval of `entry` × 100; return an empty string if it has none."""
    if entry is None or entry.low is None:
        return ""
    format_bound = format_difference if isinstance(entry, Difference) else format_points
    return f"{format_bound(entry.low)} to {format_bound(entry.high)}"


def format_score(value: MetricValue) -> str:
    """Format a score or threshold with 3 significant digits."""
    return UNDEFINED if value is None else f"{value:.3g}"


def get_scoring_protocol(protocol: Mapping[str, Any]) -> ScoringProtocol:
    return LVIS if protocol.get("scoring") == LVIS.name else COCO


def get_metric_label(name: str, protocol: Mapping[str, Any]) -> str:
    """Return the display name of a metric. The key AR100 is labelled with the actual `max_detections`."""
    return f"AR{protocol.get('max_detections', 100)}" if name == "AR100" else name


def describe_scope(protocol: Mapping[str, Any]) -> str:
    """Return the protocol's counts of images, groups, boxes and classes as text."""
    parts = [format_count(protocol.get("images", 0), "image")]
    if protocol.get("group_by") or protocol.get("groups", math.inf) < protocol.get("images", 0):
        parts[0] += f" in {format_count(protocol['groups'], 'group')}"
    if "boxes" in protocol:
        parts += [
            format_count(protocol["boxes"], "box", "boxes"),
            format_count(protocol["classes"], "class", "classes"),
        ]
    return ", ".join(parts)


def describe_limits(protocol: Mapping[str, Any]) -> str:
    """State the scoring protocol, `max_detections`, and the vocabularies' `top_k` values."""
    limit = format_count(protocol.get("max_detections", 100), "detection")
    top_ks = sorted({run.get("options", {}).get("top_k", 0) for run in protocol.get("runs", [])} - {0})
    top_k_text = f"; top_k is {' or '.join(f'{top_k:,}' for top_k in top_ks)}" if top_ks else ""
    scoring = get_scoring_protocol(protocol)
    scope = "image" if scoring.has_image_limit else "class and image"
    return f"{scoring.name} protocol. Scored on up to {limit} per {scope}{top_k_text}."


def describe_single_run(run: RunReport) -> str:
    if run.metrics["AP"] is None:
        return f"{run.name} has no AP: the images hold no labelled box."
    interval = _format_interval_suffix(run.intervals.get("AP"))
    return f"{run.name} scores {format_points(run.metrics['AP'])} AP{interval}."


def describe_comparison(comparison: Comparison) -> str:
    candidate, baseline, ap = comparison.candidate, comparison.baseline, comparison.AP
    if ap.delta is None:
        return f"{candidate} cannot be compared with {baseline}: the images hold no labelled box."
    verdict = _describe_overall_change(comparison)
    changed = comparison.get_largest_changes(len(comparison.classes))
    if any(entry.flagged for entry in changed):
        verdict += " AP by class:"
    for call in "better", "worse":
        if names := [entry.name for entry in changed if entry.call == call]:
            verdict += f" {call.capitalize()} on {format_list(names, 4)}."
    return verdict


def _describe_overall_change(comparison: Comparison) -> str:
    """State the differences in AP and in the served metrics, starting with the one that is called."""
    candidate, baseline, ap = comparison.candidate, comparison.baseline, comparison.AP
    ap_change, served = (
        f"{format_difference(ap.delta)} AP{_format_interval_suffix(ap)}",
        _describe_served_changes(comparison),
    )
    served_call = comparison.served_call
    served_differs = served_call in ("better", "worse", "mixed")
    if comparison.call in ("better", "worse"):
        qualifier = " in AP" if comparison.overall_call == "mixed" else ""
        served_finding = f"it is {served_call}" if served_differs else "the change is unclear"
        return (
            f"{candidate} is {comparison.call} than {baseline}{qualifier}: {ap_change}. "
            f"As served, {served_finding}: {served}."
        )
    if served_differs:
        relation = "differs from" if served_call == "mixed" else f"is {served_call} than"
        ap_finding = (
            "AP is the same" if ap.low == ap.high == 0 else f"The change in AP is unclear: {ap_change}"
        )
        return f"{candidate} {relation} {baseline} as served: {served}. {ap_finding}."
    if comparison.call == "not tested":
        return (
            f"{candidate} is {ap_change} from {baseline}, and as served {served}; "
            "without an interval, that may be chance."
        )
    if any(map(_is_zero_excluded, (ap, *comparison.served.values()))):
        return (
            f"{candidate} may differ from {baseline}: {ap_change}. As served: {served}. "
            "Among this many comparisons, that may be chance."
        )
    return f"{candidate} shows no measurable difference from {baseline}: {ap_change}. As served: {served}."


def get_headline_metric(comparison: Comparison) -> str:
    """Return the first metric that is called better or worse, or else AP."""
    calls = {"AP": comparison.call} | {
        name: entry.call for name, entry in reversed(comparison.served.items())
    }
    return next((name for name, call in calls.items() if call in ("better", "worse")), "AP")


def _describe_served_changes(comparison: Comparison) -> str:
    """List the difference in F1, and those in precision and recall whose intervals exclude 0."""
    return ", ".join(
        f"{format_difference(entry.delta)} {name}"
        + (f" ({format_interval(entry)})" if format_interval(entry) else "")
        for name, entry in comparison.served.items()
        if name == "F1" or _is_zero_excluded(entry)
    )


def _is_zero_excluded(difference: Difference) -> bool:
    return (difference.low or 0) > 0 or (difference.high or 0) < 0


def _format_interval_suffix(entry: Interval | Difference | None) -> str:
    return f" (95% interval {format_interval(entry)})" if format_interval(entry) else ""


def format_protocol_value(value: object) -> str:
    """Format a protocol value, which may be a nested mapping or sequence."""
    if isinstance(value, Mapping):
        return format_list(
            (f"{key}: {format_protocol_value(item)}" for key, item in value.items() if item != {}), 100
        )
    if isinstance(value, list | tuple):
        return format_list(map(format_protocol_value, value), 100)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
