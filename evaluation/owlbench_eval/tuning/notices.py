"""The notices that `tune` adds to its report."""

import numpy as np

from owlbench._internal.text import format_count, format_list
from owlbench.vocabulary import Vocabulary
from owlbench_eval.inference import DatasetRunner
from owlbench_eval.leakage import count_fitted_images
from owlbench_eval.report.tuning_schema import FitSummary, TuningSummary
from owlbench_eval.tuning.operating_point import make_target_notices


def has_kept_stage(fit: FitSummary) -> bool:
    """Return whether any stage gained over the initial vocabulary in cross-validation."""
    return any(stage["kept"] for stage in fit["stages"][1:])


def make_training_notices(initial: Vocabulary, training: DatasetRunner) -> list[str]:
    """Return notices about the training labels, and about the earlier tuning of `initial`."""
    dataset = training.dataset
    notices, truth, names = list(dataset.notices), dataset.truth, dataset.class_names
    if initial.second_stage:
        notices.append(
            "The starting vocabulary's second stage is not carried over. The held-out comparison is against "
            "that vocabulary as given, with its second stage."
        )
    box_counts = np.bincount(truth.classes[~truth.crowd], minlength=len(names))
    if empty_classes := [name for name, count in zip(names, box_counts, strict=True) if not count]:
        notices.append(f"No training box, so nothing to learn, for {format_list(empty_classes, 10)}.")
    if fitted_count := sum(count_fitted_images(initial, training)):
        notices.append(
            f"The starting vocabulary was fitted on {format_count(fitted_count, 'training image')} before, "
            "which misleads cross-validation. To use those again, start from a plain vocabulary."
        )
    return notices


def make_outcome_notices(summary: TuningSummary, call: str, initial: Vocabulary) -> list[str]:
    """Return notices for a held-out `call` without a gain, an unmet target, and an unmeasured refit."""
    notices = []
    if not (has_kept_stage(summary) or initial.second_stage):
        changed = "only the thresholds" if summary["thresholds"] else "nothing"
        notices.append(f"Tuning did not help: no stage gained in cross-validation, so {changed} changed.")
    elif call == "worse":
        notices.append(
            "Tuning did not help: it lost AP on the held-out images. Keep the starting vocabulary."
        )
    elif call == "no measurable difference":
        notices.append(
            "Tuning did not help measurably in AP on the held-out images. More of them would tell."
        )
    if point := summary["operating_point"]:
        notices += make_target_notices(point)
    if refit := summary["refit"]:
        notices.append(
            f"The file was then tuned afresh on all {refit['images']:,} images. These figures are for the "
            f"fit on {summary['images']:,}."
        )
    return notices
