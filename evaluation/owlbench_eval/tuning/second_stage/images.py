"""Each training image's labels, out-of-fold first-stage output and pixels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from owlbench._internal.arrays import Mask
from owlbench.images import ImageHeader, open_image
from owlbench.options import TileGrid
from owlbench.vocabulary import Vocabulary
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.learning.region_sample import get_upright_boxes
from owlbench_server.postprocessing.decode import score_regions
from owlbench_server.postprocessing.iou import compute_iou
from owlbench_server.postprocessing.queries import make_queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.second_stage.candidates import select_candidates
from owlbench_server.second_stage.crops import decode_crop_source

_MAX_CACHED_PIXEL_BYTES = 2**30

type SourceLoader = Callable[[Path], Tensor]


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """Boxes are xyxy, as fractions of the upright image."""

    path: Path
    key: str  # the content hash
    boxes: Tensor  # (G, 4) the labels, without crowds
    outputs: Tensor  # (G,) each label's class output in the network
    proposals: Tensor  # (K, 4) the first stage's candidates, where labels are complete
    proposal_scores: Tensor  # (K,)


def make_source_loader(tiles: TileGrid) -> SourceLoader:
    """Return a function from an image's path to its crop source, with a bounded cache."""
    return cached(LRUCache(_MAX_CACHED_PIXEL_BYTES, Tensor.numel))(
        lambda path: decode_crop_source(open_image(path), tiles)
    )


def iter_first_stage_outputs(
    validator: CrossValidator, fold_vocabularies: Sequence[Vocabulary], mask: Mask
) -> Iterator[tuple[ImageHeader, Tensor, Tensor]]:
    """Yield the header, (R, 4) boxes and (R, C) logits of each image in `mask`, fitted without its fold."""
    runner = validator.runner.select_images(mask)
    get_queries = cache(lambda fold: make_queries(fold_vocabularies[fold], runner.session.cache))
    for regions, fold in zip(runner.iter_regions(), validator.folds[mask].tolist(), strict=True):
        [boxes], [logits] = score_regions(RegionBatch.from_regions([regions]), get_queries(fold))
        yield regions.header, boxes, logits


def collect_training_images(
    validator: CrossValidator, fold_vocabularies: Sequence[Vocabulary], outputs: Tensor, candidate_count: int
) -> list[TrainingImage]:
    """Return all images of `validator`. `outputs` is (C,), each class's output in the network."""
    dataset, images = validator.runner.dataset, []
    truth, is_exhaustive = dataset.truth, dataset.get_exhaustive_mask()
    first_stage = iter_first_stage_outputs(validator, fold_vocabularies, validator.full_mask)
    for index, (header, region_boxes, logits) in enumerate(first_stage):
        rows, upright_boxes = get_upright_boxes(dataset, index, header)
        boxes, is_crowd = torch.tensor(upright_boxes).float().clamp(0, 1), torch.tensor(truth.crowd[rows])
        candidates = select_candidates(region_boxes, logits, candidate_count)
        best_logits, best_classes = candidates.logits.max(1)
        ious = compute_iou(candidates.boxes[:, None].unbind(-1), boxes.unbind(-1), is_crowd) > 0.5
        is_verified = torch.tensor(is_exhaustive[index])[best_classes] & ~(ious & is_crowd).any(1)
        is_usable = is_verified | (ious & ~is_crowd).any(1)
        images.append(
            TrainingImage(
                dataset.image_path(index),
                str(validator.runner.lookup.keys[index]),
                boxes[~is_crowd],
                outputs[torch.tensor(truth.classes[rows]).long()[~is_crowd]],
                candidates.boxes[is_usable],
                best_logits[is_usable].sigmoid(),
            )
        )
    return images
