"""Fusion of both stages' boxes and scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from owlbench.vocabulary.second_stage import SecondStageSettings
from owlbench_server.second_stage.candidates import Candidates
from owlbench_server.second_stage.inference import CropPredictions

_HALF_WEIGHT_QUALITY = 0.3  # a box moves less when the network predicts a low quality for its correction
_UNCROPPED_LOG_QUALITY = math.log(0.02)  # assumed for a region beyond the candidates
_MIN_LOG_SCORE = -80.0


@dataclass(frozen=True, eq=False)
class ClassMapping:
    """The M classes that both the vocabulary and the network have."""

    class_indices: Tensor  # (M,) into the vocabulary's classes
    output_indices: Tensor  # (M,) into the network's class outputs

    @classmethod
    def from_names(
        cls, class_names: Sequence[str], output_names: Sequence[str], device: torch.device
    ) -> "ClassMapping":
        outputs = {name: index for index, name in enumerate(output_names)}
        pairs = [(index, outputs[name]) for index, name in enumerate(class_names) if name in outputs]
        return cls(*torch.tensor(pairs, dtype=torch.int64, device=device).reshape(-1, 2).T)


def fuse_stages(
    boxes: Tensor,
    logits: Tensor,
    candidates: Candidates,
    predictions: CropPredictions,
    mapping: ClassMapping,
    settings: SecondStageSettings,
) -> tuple[Tensor, Tensor]:
    """Return (K + R, 4) boxes and (K + R, C) logits: the candidates, then the first stage's R regions.

    A score is the probability of any object times that of the class, each a weighted geometric mean of both
    stages. The regions keep their logits for the classes outside `mapping`.
    """
    first_scores = logsigmoid(candidates.logits)
    first_objectness = first_scores.logsumexp(1, keepdim=True)
    qualities = predictions.quality_logits[:, None]
    class_scores = predictions.class_logits.log_softmax(1)[:, mapping.output_indices]
    scores = first_objectness.lerp(logsigmoid(qualities), settings.quality_share)
    first_class_scores = (first_scores - first_objectness).clamp(min=_MIN_LOG_SCORE)
    scores = scores + first_class_scores.lerp(class_scores, settings.class_share)
    scores.masked_fill_(candidates.logits.isneginf(), -torch.inf)  # suppressed by a background prompt

    region_scores = logsigmoid(logits[:, mapping.class_indices])
    is_dropped = region_scores.isneginf() | candidates.is_represented[:, None]
    region_scores += (_UNCROPPED_LOG_QUALITY - region_scores).clamp(max=0) * settings.quality_share
    scores = torch.cat([scores, region_scores.masked_fill_(is_dropped, -torch.inf)]).clamp(max=-1e-6)
    fused_logits = torch.cat([logits.new_full((len(qualities), logits.shape[1]), -torch.inf), logits])
    fused_logits[:, mapping.class_indices] = scores - torch.log(-torch.expm1(scores))

    probabilities = qualities.sigmoid()
    weights = probabilities * (1 + _HALF_WEIGHT_QUALITY) / (probabilities + _HALF_WEIGHT_QUALITY)
    corrected_boxes = candidates.boxes.lerp(predictions.boxes, weights * settings.box_share)
    return torch.cat([corrected_boxes, boxes]), fused_logits
