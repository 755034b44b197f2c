"""Detection metrics, as pure functions of arrays. See docs/metrics.md."""

from owlbench_eval.metrics.accumulation import AP_METRICS, COCO_METRICS, Summary, compute_nan_mean, summarize
from owlbench_eval.metrics.curves import (
    OperatingPoints,
    compute_operating_points,
    compute_precision_curves,
    find_best_thresholds,
)
from owlbench_eval.metrics.diagnosis import (
    ERROR_KINDS,
    Diagnosis,
    compute_error_costs,
    count_confusions,
    diagnose_errors,
    select_served_detections,
)
from owlbench_eval.metrics.matching import Matches, match
from owlbench_eval.metrics.voc import compute_voc_ap

__all__ = [
    "AP_METRICS",
    "COCO_METRICS",
    "ERROR_KINDS",
    "Diagnosis",
    "Matches",
    "OperatingPoints",
    "Summary",
    "compute_error_costs",
    "compute_nan_mean",
    "compute_operating_points",
    "compute_precision_curves",
    "compute_voc_ap",
    "count_confusions",
    "diagnose_errors",
    "find_best_thresholds",
    "match",
    "select_served_detections",
    "summarize",
]
