"""Unoptimized reference implementations for differential tests."""

import contextlib
import io
import json

import numpy as np
import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

COCO_METRICS = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


class TransformersReference:
    """The processor, the model and the post-processing, as transformers documents them."""

    def __init__(self, model):
        self.processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
        self.model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(model).eval()

    def __call__(self, image, texts):
        """Return (R, T) logits, and (R, 4) xyxy boxes in pixels, clipped to the image."""
        with torch.no_grad():
            outputs = self.model(**self.processor(text=[texts], images=image, return_tensors="pt"))
        [result] = self.processor.post_process_grounded_object_detection(
            outputs, threshold=-1, target_sizes=[image.size[::-1]]
        )
        return outputs.logits[0].numpy(), result["boxes"].numpy().clip(0, image.size * 2)


def compute_sigmoid(logits):
    return 1 / (1 + np.exp(-np.asarray(logits, float)))


def compute_pycocotools_metrics(annotations, results):
    """Return pycocotools' 12 metrics for a results file or list, with None for an undefined one."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(str(annotations))
        rows = results if isinstance(results, list) else json.loads(results.read_text())
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(rows), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {
        name: None if value == -1 else value
        for name, value in zip(COCO_METRICS, evaluator.stats, strict=True)
    }


def count_matched_detections(expected, actual):
    """Count the `expected` detections with one in `actual` of the same class, IoU > 0.8, score within 0.1."""
    a, b = expected.boxes[:, None], actual.boxes
    intersection = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(-1)
    iou = intersection / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1) - intersection)
    is_similar = (expected.class_ids[:, None] == actual.class_ids) & (
        abs(expected.scores[:, None] - actual.scores) < 0.1
    )
    return int(((iou > 0.8) & is_similar).any(1).sum())
