"""Whether tiles would help, from the objects' sizes and from which of them the regions cover."""

import math

import numpy as np
import torch

from owlbench.boxes import convert_xyxy_to_xywh
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench_eval.inference import DatasetRunner
from owlbench_eval.report.tuning_schema import TileEvidence
from owlbench_eval.tuning.learning.region_sample import get_upright_boxes
from owlbench_server.postprocessing.iou import compute_iou

_COVERED_IOU = 0.5
_SMALL_SIDE_PATCHES = 1.5  # a small object is below the square of this, in patches of the image tower
_MIN_SMALL_SHARE = 0.2
_MIN_UNCOVERED_SHARE = 0.05  # of all objects: those that are both small and not covered


def measure_tile_evidence(runner: DatasetRunner) -> TileEvidence:
    """Return the shares of the labelled boxes that are small, and that no region covers."""
    sides, best_ious = [], []
    for index, regions in enumerate(runner.iter_regions()):
        objects, boxes = get_upright_boxes(runner.dataset, index, regions.header)
        boxes = boxes[~runner.dataset.truth.crowd[objects]]
        region_boxes = torch.from_numpy(regions.boxes.clip(0, 1))[:, None]
        ious = compute_iou(region_boxes.unbind(-1), torch.from_numpy(boxes).float().unbind(-1))  # (R, G)
        best_ious.append(ious.amax(0).numpy())
        sides.append(np.sqrt(convert_xyxy_to_xywh(boxes)[:, 2:].prod(axis=1)))
    side_patches = np.concatenate(sides) * math.sqrt(runner.session.info.regions)  # one region per patch
    is_small, is_uncovered = side_patches < _SMALL_SIDE_PATCHES, np.concatenate(best_ious) < _COVERED_IOU
    return TileEvidence(
        median_side=float(np.median(side_patches)),
        small=float(is_small.mean()),
        uncovered=float(is_uncovered.mean()),
        recommended=bool(
            is_small.mean() >= _MIN_SMALL_SHARE and (is_small & is_uncovered).mean() >= _MIN_UNCOVERED_SHARE
        ),
    )


def describe_tiles(evidence: TileEvidence, tiles: TileGrid) -> str:
    """Return the recommendation, for a run that used `tiles`."""
    reason = (
        f"{evidence['small']:.0%} of the objects are under {_SMALL_SIDE_PATCHES:g} of the model's patches "
        f"across, and it proposes no box for {evidence['uncovered']:.0%}"
    )
    if evidence["recommended"]:
        finer = TileGrid(tiles.columns + 1, tiles.rows + 1)
        cost = f"{finer.view_count / tiles.view_count:.2g} times the model's time"
        return f"Try --tiles {finer}, at {cost}: {reason}."
    if evidence["small"] >= _MIN_SMALL_SHARE:
        return f"{'Tiles' if tiles == WHOLE_FRAME else 'More tiles'} may help a little: {reason}."
    if tiles == WHOLE_FRAME:
        return f"Tiles are unlikely to help: {reason}."
    return f"Try without --tiles, which can lose AP on large objects: {reason}."
