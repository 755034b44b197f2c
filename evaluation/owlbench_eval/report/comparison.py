"""Comparison of each candidate run with the baseline."""

from dataclasses import replace
from typing import Any

import numpy as np

from owlbench._internal.arrays import Floats
from owlbench_eval import statistics
from owlbench_eval.report.render.formatting import describe_comparison
from owlbench_eval.report.run_evaluation import BootstrapSamples, RunEvaluation, convert_columns_to_rows
from owlbench_eval.report.schema import ClassDifference, Comparison, Difference, ServedDifference
from owlbench_eval.statistics.significance import MIN_IMAGE_COUNT

# AP is tested at 5% and the served metrics at 0.5%, so that equal runs get a call in under 6% of reports.
_SERVED_P_FACTOR = 10


def compare_runs(baseline: RunEvaluation, candidate: RunEvaluation) -> Comparison:
    """Return the paired differences, without the correction that `finalize_comparisons` applies."""
    overall, classes = (
        candidate.overall.estimate_difference(baseline.overall),
        candidate.classes.estimate_difference(baseline.classes),
    )
    entries = baseline.report.classes
    calls, adjusted = statistics.call_classes(classes, np.array([entry.images for entry in entries]))
    differences: dict[str, Any] = {
        name: Difference(**row)
        for name, row in zip(
            baseline.report.intervals, convert_columns_to_rows(_get_columns(overall)), strict=True
        )
    }
    class_rows = zip(
        entries,
        calls,
        convert_columns_to_rows({**_get_columns(classes), "p_adjusted": adjusted}),
        strict=True,
    )
    return Comparison(
        baseline=baseline.report.name,
        candidate=candidate.report.name,
        classes=[ClassDifference(name=entry.name, call=call, **row) for entry, call, row in class_rows],
        **differences,
        **compare_served_metrics(baseline.served, candidate.served),
    )


def compare_served_metrics(baseline: BootstrapSamples, candidate: BootstrapSamples) -> dict[str, Any]:
    """Return the served differences, as keywords for `Comparison`."""
    rows = convert_columns_to_rows(_get_columns(candidate.estimate_difference(baseline)))
    differences = {
        name: ServedDifference(**row) for name, row in zip(statistics.SERVED_METRICS, rows, strict=True)
    }
    # A few detections may all be true by chance, and then the resamples show no variance in precision.
    if min(baseline.cluster_counts[0], candidate.cluster_counts[0]) < MIN_IMAGE_COUNT:
        differences["precision"] = ServedDifference(differences["precision"].delta, call="too rare to tell")
    return differences


def finalize_comparisons(comparisons: list[Comparison]) -> list[Comparison]:
    """Return `comparisons` with calls and verdicts, corrected for multiple comparisons."""
    overall = statistics.adjust_holm(np.array([comparison.AP.p for comparison in comparisons], np.float64))
    # A comparison's minimum adjusted p tests whether any of its classes differs at all (Simes).
    min_p_values = [
        min(
            (entry.p_adjusted for entry in comparison.classes if entry.p_adjusted is not None), default=np.nan
        )
        for comparison in comparisons
    ]
    called = [
        replace(
            comparison,
            call=statistics.classify_difference(comparison.AP.delta or 0, p),
            p_adjusted=None if np.isnan(p) else p,
            classes=[_apply_min_p(entry, min_p) for entry in comparison.classes],
        )
        for comparison, p, min_p in zip(
            comparisons,
            overall.tolist(),
            statistics.adjust_holm(np.array(min_p_values)).tolist(),
            strict=True,
        )
    ]
    return [
        replace(comparison, verdict=describe_comparison(comparison))
        for comparison in _add_served_calls(called)
    ]


def _add_served_calls(comparisons: list[Comparison]) -> list[Comparison]:
    """Add the served calls to `comparisons`, whose `call` is final."""
    p = np.array([[entry.p for entry in each.served.values()] for each in comparisons], np.float64)
    for row, comparison in zip(p, comparisons, strict=True):
        # AP's 5% passes to the served metrics once AP is called, or if the runs' AP is identical.
        if comparison.call not in ("better", "worse") and not comparison.AP.low == comparison.AP.high == 0:
            row *= _SERVED_P_FACTOR
    adjusted = statistics.adjust_holm(p.ravel()).reshape(p.shape)
    called = []
    for comparison, row in zip(comparisons, adjusted, strict=True):
        served: dict[str, Any] = {
            name: entry
            if entry.p is None
            else replace(
                entry,
                p_adjusted=p_adjusted,
                call=statistics.classify_difference(entry.delta or 0, p_adjusted),
            )
            for (name, entry), p_adjusted in zip(comparison.served.items(), row.tolist(), strict=True)
        }
        served_call = served["F1"].call
        if served_call not in ("better", "worse"):
            served_call = _combine_calls(served_call, served["precision"].call, served["recall"].call)
        overall_call = _combine_calls(comparison.call, served_call)
        called.append(replace(comparison, **served, served_call=served_call, overall_call=overall_call))
    return called


def _combine_calls(*calls: str) -> str:
    """Return the direction that `calls` share, `mixed` if they conflict, or else the first call."""
    if directions := {"better", "worse", "mixed"}.intersection(calls):
        return directions.pop() if len(directions) == 1 else "mixed"
    return calls[0]


def _apply_min_p(entry: ClassDifference, p: float) -> ClassDifference:
    """Return `entry` with `p_adjusted` raised to at least `p`, and its call updated."""
    if entry.p_adjusted is None or entry.p_adjusted >= p:
        return entry
    return replace(entry, p_adjusted=p, call=statistics.classify_difference(entry.delta or 0, p))


def _get_columns(estimates: statistics.Estimates) -> dict[str, Floats]:
    return {"delta": estimates.value, "low": estimates.low, "high": estimates.high, "p": estimates.p}
