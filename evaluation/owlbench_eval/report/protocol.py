"""The protocol of a report: the inputs, options and versions that reproduce it."""

import platform

import numba
import numpy as np
import scipy

import owlbench
from owlbench.options import serialize_options
from owlbench_eval.detection_limits import fit_limits
from owlbench_eval.report.run_evaluation import ReportContext, get_serving_options
from owlbench_eval.report.runs import Run
from owlbench_eval.report.schema import ReportProtocol, RunProtocol


def build_run_protocol(run: Run, context: ReportContext) -> RunProtocol:
    options = get_serving_options(run, context.analysis)
    entry: RunProtocol = {
        "name": run.name,
        "detections": len(run.results.scores),
        "detections_hash": run.results.compute_hash(),
    }
    if not (vocabulary := run.vocabulary):
        return {**entry, "options": {"threshold": options.threshold}}
    return {
        **entry,
        "vocabulary_hash": vocabulary.hash,
        "options": serialize_options(options.to_dict()),
        "learned": list(dict.fromkeys(vocabulary.learned.classes)) if vocabulary.learned else [],
        "prompts": {name: [list(texts) for texts in vocabulary.prompts(name)] for name in vocabulary.classes},
        "background": [list(texts) for texts in vocabulary.get_background_prompts()],
    }


def build_report_protocol(
    context: ReportContext, runs: list[RunProtocol], overrides: ReportProtocol
) -> ReportProtocol:
    """Return the protocol. `overrides` has the keys that only the caller knows, such as the model."""
    dataset, analysis, weights = context.dataset, context.analysis, context.class_weights
    limits = fit_limits(dataset, max_detections=analysis.max_detections)
    versions = {module.__name__: module.__version__ for module in (owlbench, np, numba, scipy)}
    return {
        "model": None,
        "revision": None,
        "precision": None,
        "nms": next((run["options"]["nms"] for run in runs if "nms" in run["options"]), None),
        "dataset": dataset.source,
        "dataset_format": dataset.format,
        "split": dataset.split,
        "annotations_hash": dataset.digest,
        "image_folder": str(dataset.image_folder.absolute()) if dataset.image_folder else None,
        "images": len(dataset.image_ids),
        "image_ids_hash": dataset.hash_image_ids(),
        "boxes": len(dataset.truth.images),
        "classes": len(dataset.class_ids),
        "seed": int(analysis.seed),
        "resamples": int(analysis.resamples),
        "group_by": analysis.group_by,
        "groups": int(context.groups.max()) + 1,
        "scoring": dataset.protocol.name,
        "max_detections": limits.max_detections,
        "max_diagnosed": limits.max_diagnosed,
        "voc_iou": float(analysis.voc_iou),
        "class_weights": None
        if weights is None
        else dict(zip(dataset.class_names, weights.tolist(), strict=True)),
        **overrides,
        "versions": {**versions, "python": platform.python_version(), **overrides.get("versions", {})},
        "runs": runs,
    }
