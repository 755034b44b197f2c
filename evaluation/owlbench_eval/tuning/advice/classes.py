"""Which classes need more labels."""

from collections.abc import Sequence

import numpy as np

from owlbench._internal.text import format_count, format_list
from owlbench_eval.metrics import compute_nan_mean
from owlbench_eval.metrics.accumulation import convert_nan_to_none
from owlbench_eval.report.tuning_schema import ClassAdvice
from owlbench_eval.statistics.bootstrap import count_support
from owlbench_eval.tuning.cross_validation import CrossValidator, Trial

_MIN_BOX_COUNT, _MIN_IMAGE_COUNT = 10, 5
_WEAK_AP_RATIO = 0.5  # of the mean over classes


def assess_classes(trial: Trial, validator: CrossValidator) -> list[ClassAdvice]:
    """Return each class's label counts and out-of-fold AP, by ascending box count."""
    box_counts, image_counts = trial.matches.objects, count_support(trial.matches).classes
    fold_masks = [~mask for mask in validator.training_masks]
    ap = compute_nan_mean(validator.resample_class_ap(trial.matches, fold_masks))[:, 0]
    is_rare = (box_counts < _MIN_BOX_COUNT) | (image_counts < _MIN_IMAGE_COUNT)
    is_weak = ap < _WEAK_AP_RATIO * trial.ap
    names, ap_values = validator.runner.dataset.class_names, convert_nan_to_none(ap)
    return [
        ClassAdvice(
            name=names[index],
            boxes=int(box_counts[index]),
            images=int(image_counts[index]),
            AP=ap_values[index],
            needs_labels="rare" if is_rare[index] else "weak" if is_weak[index] else None,
        )
        for index in np.argsort(box_counts, kind="stable").tolist()
    ]


def describe_classes(classes: Sequence[ClassAdvice]) -> str:
    rare = [
        f"{entry['name']} ({format_count(entry['boxes'], 'box', 'boxes')} in "
        f"{format_count(entry['images'], 'image')})"
        for entry in classes
        if entry["needs_labels"] == "rare"
    ]
    weak = [
        f"{entry['name']} (AP {(entry['AP'] or 0) * 100:.1f})"
        for entry in classes
        if entry["needs_labels"] == "weak"
    ]
    sentences = []
    if rare:
        sentences.append(f"Classes that need more labels: {format_list(rare, 8)}.")
    if weak:
        sentences.append(
            f"Far below the mean AP, so check their labels and add more: {format_list(weak, 8)}."
        )
    return " ".join(sentences) or "No class is short of labels, or far below the mean AP."
