"""What the thresholds for a precision or recall target cost on the held-out images, and its notices."""

import numpy as np

from owlbench._internal.text import format_list
from owlbench.vocabulary import match_names
from owlbench_eval.datasets import Dataset, Results
from owlbench_eval.metrics import OperatingPoints, compute_operating_points, match
from owlbench_eval.metrics.accumulation import convert_nan_to_none
from owlbench_eval.report.tuning_schema import ClassOperatingPoint, OperatingPoint, Rates
from owlbench_eval.tuning.fitting import Fit, FitConfig


def measure_operating_point(
    fit: Fit, config: FitConfig, holdout: Dataset, results: Results
) -> OperatingPoint | None:
    """Return the rates of `results` at the saved and the best-F1 thresholds; None without a target."""
    if not (target := config.target):
        return None
    names, held_out = list(fit.vocabulary.classes), match(holdout, results, config.max_detections)
    selected, best_f1 = (
        compute_operating_points(
            held_out, np.array(list(map(each.get_decode_options().get_threshold, names)))
        )
        for each in (fit.vocabulary, fit.best_f1_vocabulary)
    )
    fixed_names = set(match_names(config.fixed_options.get("class_thresholds", ()), names))
    rows = zip(names, selected.objects.tolist(), _list_rates(selected), _list_rates(best_f1), strict=True)
    return OperatingPoint(
        metric=target.metric,
        target=target.value,
        held_out=_list_rates(selected.pool_classes())[0],
        best_f1=_list_rates(best_f1.pool_classes())[0],
        classes=[
            ClassOperatingPoint(
                name=name,
                out_of_fold=None if name in fixed_names else fit.evidence.get(name),
                held_out_boxes=box_count,
                held_out=rates,
                best_f1=best_f1_rates,
            )
            for name, box_count, rates, best_f1_rates in rows
        ],
    )


def make_target_notices(point: OperatingPoint) -> list[str]:
    """Return notices for the classes whose target is unreachable, rests on few boxes, or is missed."""
    metric, target = point["metric"], f"{point['metric']} of {point['target'] * 100:g}%"
    entries: dict[str, list[str]] = {"unreachable": [], "uncertain": [], "pooled": [], "missed": []}
    for entry in point["classes"]:
        if not (evidence := entry["out_of_fold"]):
            continue
        name, status, true = entry["name"], evidence["status"], evidence["true"]
        total = true + evidence["false"] if metric == "precision" else evidence["boxes"]
        if status != "reached":
            entries[status].append(name if status == "pooled" else f"{name} ({true:,} of {total:,})")
        if (
            status != "unreachable"
            and (rate := entry["held_out"][metric]) is not None
            and rate < point["target"]
        ):
            entries["missed"].append(f"{name} ({rate:.1%})")
    templates = {
        "unreachable": f"A {target} cannot be reached in cross-validation for {{}}. The saved threshold is "
        "the closest that the evidence supports; label more, or lower the target.",
        "uncertain": f"A {target} is reached without a margin, or on too few boxes to rely on, for {{}}.",
        "pooled": f"Too few boxes to check a {target} for {{}}, so the threshold is from all classes pooled.",
        "missed": f"On the held-out images, the {target} is missed for {{}}.",
    }
    return [templates[kind].format(format_list(names, 10)) for kind, names in entries.items() if names]


def _list_rates(points: OperatingPoints) -> list[Rates]:
    columns = map(convert_nan_to_none, (points.threshold, points.precision, points.recall))
    return [
        Rates(threshold=threshold, precision=precision, recall=recall)
        for threshold, precision, recall in zip(*columns, strict=True)
    ]
