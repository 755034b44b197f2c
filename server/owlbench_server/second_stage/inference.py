"""Running the crop network on one image's candidates, in two passes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from owlbench_server.models.runtime import get_fastest_precision
from owlbench_server.second_stage.candidates import Candidates, select_distinct_boxes
from owlbench_server.second_stage.crops import ImagePyramid
from owlbench_server.second_stage.geometry import (
    MIRROR,
    compute_shape_features,
    convert_edges_to_boxes,
    transform_crops,
    transform_edges,
)

if TYPE_CHECKING:
    from owlbench_server.second_stage.network import CropNetwork, NetworkOutput

_BATCH_SIZE = 128
_SECOND_PASS_DUPLICATE_IOU = 0.8


@dataclass(frozen=True, eq=False)
class CropPredictions:
    """The network's result for K candidates."""

    boxes: Tensor  # (K, 4) xyxy as fractions
    quality_logits: Tensor  # (K,)
    class_logits: Tensor  # (K, outputs)


def get_network_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the trunk's dtype on `device`, beside a tower that runs at `precision`."""
    is_reduced = precision != "float32" and get_fastest_precision(device) == "bfloat16"
    return torch.bfloat16 if is_reduced else torch.float32


@torch.inference_mode()
def predict_crops(
    network: "CropNetwork", pyramid: ImagePyramid, candidates: Candidates, dtype: torch.dtype
) -> CropPredictions:
    """Crop every candidate, then the best distinct third again, corrected and mirrored. Average both."""

    def run_pass(boxes: Tensor, transform: int) -> "NetworkOutput":
        outputs = []
        for batch in boxes.split(_BATCH_SIZE):
            crops = transform_crops(pyramid.crop_boxes(batch), transform)
            transforms = torch.full((len(batch),), transform, device=batch.device)
            outputs.append(network(crops, compute_shape_features(batch), transforms, dtype))
        output: NetworkOutput = outputs[0]._make(map(torch.cat, zip(*outputs, strict=True)))
        edges = transform_edges(output.edges, transform)  # mirroring is its own inverse
        # Finite weights can still overflow, and NMS needs finite boxes.
        return output._replace(edges=convert_edges_to_boxes(edges.nan_to_num(0, 0, 0), boxes))

    boxes, _, quality, classes = run_pass(candidates.boxes, transform=0)
    scores = candidates.logits.amax(1).sigmoid() * quality.sigmoid().nan_to_num()
    rows = select_distinct_boxes(boxes, scores, _SECOND_PASS_DUPLICATE_IOU)[: len(boxes) // 3 + 1]
    second = run_pass(boxes[rows], MIRROR)
    boxes[rows] = (boxes[rows] + second.edges) / 2
    quality[rows] = (quality[rows] + second.input_quality + second.output_quality) / 3
    classes[rows] = (classes[rows] + second.class_logits) / 2
    return CropPredictions(boxes, quality.nan_to_num(), classes.nan_to_num())
