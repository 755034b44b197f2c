"""The JSON record of one image's detections, with the near misses that `--top` shows."""

from dataclasses import replace
from typing import NotRequired, TypedDict, cast

import numpy as np

from owlbench.detections import Detections
from owlbench.limits import MAX_TOP_K
from owlbench.options import DecodeOptions
from owlbench.request import DetectionRequest


class DetectionRecord(TypedDict):
    label: str
    class_id: int
    score: float
    box: list[float]  # xyxy in pixels of the upright image


class ImageRecord(TypedDict):
    image: str  # relative to the listing's root
    width: int
    height: int
    revision: str
    vocabulary_hash: str
    detections: list[DetectionRecord]
    truncated: NotRequired[bool]  # present if top_k dropped detections that reached their threshold
    near_misses: NotRequired[list[DetectionRecord]]  # each class's best box below its threshold
    stamp: NotRequired[str]  # the file's size and mtime when it was read


def relax_options(options: DecodeOptions) -> DecodeOptions:
    """Return options that also yield near misses: boxes down to half their class's threshold."""
    class_thresholds = {name: value / 2 for name, value in options.class_thresholds.items()}
    # With unequal thresholds, one class's near misses could displace another's detections from the top k.
    # Otherwise, one more detection shows whether top_k truncates.
    top_k = MAX_TOP_K if class_thresholds else min(options.top_k + 1, MAX_TOP_K)
    return replace(options, threshold=options.threshold / 2, class_thresholds=class_thresholds, top_k=top_k)


def make_record(
    name: str, prediction: Detections, original_request: DetectionRequest | None = None
) -> ImageRecord:
    """Return the record of the image `name`.

    If `prediction` was decoded with `relax_options`, `original_request` gives the thresholds and `top_k` that
    separate its detections from its near misses.
    """
    record, truncated = cast(ImageRecord, {"image": name, **prediction.to_dict()}), prediction.truncated
    if original_request:
        options = original_request.options
        thresholds = np.array([options.get_threshold(label) for label in prediction.labels], np.float32)
        mask = prediction.scores >= thresholds
        candidates = list(zip(record["detections"], mask, strict=True))
        record["vocabulary_hash"] = original_request.hash
        record["detections"] = [detection for detection, is_kept in candidates if is_kept][: options.top_k]
        record["near_misses"] = list(
            {
                detection["label"]: detection for detection, is_kept in reversed(candidates) if not is_kept
            }.values()
        )
        truncated = bool(mask.sum() > options.top_k or (truncated and mask.all()))
    if truncated:
        record["truncated"] = True
    return record


def make_detections(detections: list[DetectionRecord], width: int, height: int) -> Detections:
    return Detections(
        boxes=np.array([detection["box"] for detection in detections], np.float32).reshape(-1, 4),
        scores=np.array([detection["score"] for detection in detections], np.float32),
        labels=[detection["label"] for detection in detections],
        class_ids=np.array([detection["class_id"] for detection in detections], np.int64),
        width=width,
        height=height,
    )
