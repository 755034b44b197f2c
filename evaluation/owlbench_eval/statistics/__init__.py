"""Bootstrap intervals and significance tests for the metrics. See docs/metrics.md."""

from owlbench_eval.statistics.bootstrap import Support, count_support, draw_weights, resample_ap
from owlbench_eval.statistics.class_means import ClassSamples, estimate_class_mean, get_variance_inflation
from owlbench_eval.statistics.serving_rates import SERVED_METRICS, resample_served_metrics
from owlbench_eval.statistics.significance import (
    Call,
    Estimates,
    adjust_benjamini_hochberg,
    adjust_holm,
    call_classes,
    classify_difference,
    estimate_intervals,
)

__all__ = [
    "SERVED_METRICS",
    "Call",
    "ClassSamples",
    "Estimates",
    "Support",
    "adjust_benjamini_hochberg",
    "adjust_holm",
    "call_classes",
    "classify_difference",
    "count_support",
    "draw_weights",
    "estimate_class_mean",
    "estimate_intervals",
    "get_variance_inflation",
    "resample_ap",
    "resample_served_metrics",
]
