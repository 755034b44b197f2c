"""Notices for a limit on detections that is below an image's object count."""

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import format_count, quote_value
from owlbench_eval.datasets.model import Dataset
from owlbench_eval.detection_limits import (
    count_objects_per_image,
    count_objects_per_image_and_class,
    fit_limits,
)
from owlbench_eval.report.runs import Run


def get_top_k_notices(dataset: Dataset, run: Run, max_detections: int | None) -> list[str]:
    if not run.vocabulary:
        return []
    top_k = run.vocabulary.get_decode_options().top_k
    limits = fit_limits(dataset, max_detections=max_detections)
    if not dataset.protocol.has_image_limit:
        excess = _describe_excess(count_objects_per_image(dataset), top_k)
    elif top_k < limits.max_detections:
        excess = f"but the {dataset.protocol.name} protocol scores {limits.max_detections:,} per image"
    else:
        return []
    if not excess:
        return []
    return [
        f"The vocabulary {quote_value(run.name)} has top_k {top_k:,}, {excess}. Raise top_k in its file, "
        f"or give --top-k {limits.top_k}."
    ]


def get_max_detections_notices(dataset: Dataset, max_detections: int | None) -> list[str]:
    if dataset.protocol.has_image_limit:
        limit = fit_limits(dataset, max_detections=max_detections).max_detections
        excess = _describe_excess(count_objects_per_image(dataset), limit)
        notice = (
            f"The {dataset.protocol.name} protocol scores {limit:,} detections per image, {excess}. "
            f"--max-detections sets that limit; published figures use {dataset.protocol.max_detections}."
        )
        return [notice] if excess else []
    if max_detections is None or not (
        excess := _describe_excess(count_objects_per_image_and_class(dataset), max_detections)
    ):
        return []
    return [f"--max-detections is {max_detections:,}, {excess}. Without it, the limit follows the labels."]


def _describe_excess(object_counts: NDArray[np.intp], limit: int) -> str:
    if not (excess_count := int((object_counts - limit).clip(min=0).sum())):
        return ""
    return (
        f"but an image has {format_count(int(object_counts.max()), 'labelled object')}, so at least "
        f"{excess_count:,} of {object_counts.sum():,} count as missed"
    )
