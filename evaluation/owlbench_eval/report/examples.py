"""Selection of example images, by each run's detections at its serving thresholds."""

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Mask
from owlbench.boxes import convert_xywh_to_xyxy
from owlbench_eval.datasets.model import Dataset
from owlbench_eval.metrics import Diagnosis
from owlbench_eval.metrics.curves import TRUE
from owlbench_eval.report.run_evaluation import RunEvaluation
from owlbench_eval.report.schema import Box, Example, Panel

_MAX_EXAMPLES = 6
_MAX_BOXES_PER_OUTCOME = 40  # in one panel


def select_disagreement_examples(
    dataset: Dataset, baseline: RunEvaluation, candidate: RunEvaluation
) -> list[Example]:
    """Return the images with the most objects matched by only one run, plus excess false positives."""
    recall_differs = _get_missed_mask(dataset, baseline.served_detections) != _get_missed_mask(
        dataset, candidate.served_detections
    )
    false_count_differences = np.abs(
        _count_false_per_image(dataset, baseline.served_detections)
        - _count_false_per_image(dataset, candidate.served_detections)
    )
    return _select_examples(
        dataset,
        _count_boxes_per_image(dataset, recall_differs) + false_count_differences,
        baseline,
        candidate,
    )


def select_error_examples(dataset: Dataset, run: RunEvaluation) -> list[Example]:
    """Return the images on which `run` has the most false negatives and false positives."""
    return _select_examples(
        dataset,
        _count_boxes_per_image(dataset, _get_missed_mask(dataset, run.served_detections))
        + _count_false_per_image(dataset, run.served_detections),
        run,
    )


def _get_missed_mask(dataset: Dataset, served_detections: Diagnosis) -> Mask:
    missed = ~dataset.truth.crowd
    missed[served_detections.targets[served_detections.outcomes == TRUE]] = False
    return missed


def _count_boxes_per_image(dataset: Dataset, boxes: Mask) -> Counts:
    return np.bincount(dataset.truth.images[boxes], minlength=len(dataset.image_ids))


def _count_false_per_image(dataset: Dataset, served_detections: Diagnosis) -> Counts:
    return np.bincount(
        served_detections.results.images[served_detections.outcomes != TRUE], minlength=len(dataset.image_ids)
    )


def _select_examples(dataset: Dataset, priorities: Counts, *runs: RunEvaluation) -> list[Example]:
    image_indices = np.argsort(-priorities, kind="stable")[: min(_MAX_EXAMPLES, np.count_nonzero(priorities))]
    return [
        Example(
            dataset.file_names[i],
            tuple(dataset.sizes[i].tolist()),
            [_make_panel(dataset, run, i) for run in runs],
        )
        for i in image_indices.tolist()
    ]


def _make_panel(dataset: Dataset, run: RunEvaluation, image: int) -> Panel:
    truth, results, names = dataset.truth, run.served_detections.results, dataset.class_names
    indices = np.flatnonzero(results.images == image)
    is_true = run.served_detections.outcomes[indices] == TRUE
    missed = np.flatnonzero(_get_missed_mask(dataset, run.served_detections) & (truth.images == image))
    boxes = [
        Box(
            outcome,
            names[results.classes[d]],
            _convert_to_rounded_xyxy(results.boxes_xywh[d]),
            float(results.scores[d]),
        )
        for outcome, detections in (("true", indices[is_true]), ("false", indices[~is_true]))
        for d in detections[:_MAX_BOXES_PER_OUTCOME]
    ]
    boxes += [
        Box("missed", names[truth.classes[g]], _convert_to_rounded_xyxy(truth.boxes_xywh[g]))
        for g in missed[:_MAX_BOXES_PER_OUTCOME]
    ]
    return Panel(run.report.name, int(is_true.sum()), int((~is_true).sum()), len(missed), boxes)


def _convert_to_rounded_xyxy(box_xywh: Floats) -> tuple[float, float, float, float]:
    left, top, right, bottom = (round(value, 1) for value in convert_xywh_to_xyxy(box_xywh).tolist())
    return left, top, right, bottom
