"""Decoding of regions into detections through a vocabulary's second stage, if it has one."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from owlbench.detection_batch import DetectionBatch
from owlbench.request import DetectionRequest
from owlbench_server.postprocessing.decode import decode_regions, score_regions, select_detections
from owlbench_server.postprocessing.queries import Queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.second_stage.candidates import select_candidates
from owlbench_server.second_stage.crops import ImagePyramid
from owlbench_server.second_stage.fusion import ClassMapping, fuse_stages
from owlbench_server.second_stage.inference import get_network_dtype, predict_crops
from owlbench_server.second_stage.weights import load_network


@torch.inference_mode()
def decode_request(
    regions: RegionBatch,
    queries: Queries,
    request: DetectionRequest,
    sources: Iterable[Tensor],
    precision: str,
) -> DetectionBatch:
    """Return the detections for `request`. Only a second stage reads `sources`, from `decode_crop_source`.

    `precision` is the tower's.
    """
    stage, device = request.vocabulary.second_stage, regions.shift.device
    if stage is None:
        return decode_regions(regions, queries, request.options)
    network, dtype = load_network(stage, device), get_network_dtype(precision, device)
    mapping = ClassMapping.from_names(queries.class_names, stage.classes, device)

    def iter_chunks() -> Iterator[tuple[Tensor, Tensor]]:
        for index, source in enumerate(sources):
            [boxes], [logits] = score_regions(regions[index : index + 1], queries)
            candidates = select_candidates(
                boxes, logits[:, mapping.class_indices], stage.settings.candidate_count
            )
            if len(candidates.boxes):
                predictions = predict_crops(network, ImagePyramid(source, device), candidates, dtype)
                boxes, logits = fuse_stages(boxes, logits, candidates, predictions, mapping, stage.settings)
            yield boxes[None], logits[None]

    sizes = [(header.width, header.height) for header in regions.headers]
    return select_detections(iter_chunks(), sizes, queries.class_names, request.options)
