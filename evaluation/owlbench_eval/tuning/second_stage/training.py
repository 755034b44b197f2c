"""The training loop of the crop network, and its loss."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from owlbench_eval.progress import Progress
from owlbench_eval.tuning.second_stage.checkpoints import restore_checkpoint, save_checkpoint
from owlbench_eval.tuning.second_stage.images import SourceLoader, TrainingImage
from owlbench_eval.tuning.second_stage.sampling import CropSampler, TrainingCrops
from owlbench_server.second_stage.network import CropNetwork, NetworkOutput

_TRAINING_VERSION = 1  # part of a checkpoint's key; increment it on any change to sampling or training
_BATCH_SIZE = 32
_STEPS_PER_DRAW = 10  # crops are drawn for this many steps at once, with a seed of their own
_TRUNK_LEARNING_RATE, _HEAD_LEARNING_RATE = 8e-4, 3e-3
_WARM_UP_SHARE = 0.1
_BOX_LOSS_WEIGHT = 4.0
_CHECKPOINT_INTERVAL_SECONDS = 15


@dataclass(frozen=True)
class Trainer:
    load_source: SourceLoader
    device: torch.device
    dtype: torch.dtype  # of the trunk's arithmetic
    seed: int
    cache_root: Path
    progress: Progress

    def train_network(
        self, network: CropNetwork, images: Sequence[TrainingImage], step_count: int, description: str
    ) -> None:
        """Train `network` in place. A checkpoint of the same weights, images and settings is resumed."""
        key = self._compute_key(network, images, step_count)
        path = self.cache_root / "training" / key / key[:2] / key[2:]
        network.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        trunk = {*network.stages.parameters()}
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        groups = [
            {"params": [each for each in trainable if (each in trunk) == flag]} for flag in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
        sampler, saved_time = CropSampler(images, self.load_source, self.device), time.monotonic()
        starts = range(
            restore_checkpoint(path, network, optimizer, sampler.errors), step_count, _STEPS_PER_DRAW
        )
        for start in self.progress(starts, len(starts), description):
            generator = torch.Generator().manual_seed(hash((self.seed, step_count, start)) % 2**32)
            crops = sampler.draw_crops(_STEPS_PER_DRAW * _BATCH_SIZE, generator)
            batches = zip(*(column.split(_BATCH_SIZE) for column in crops), strict=True)
            for step, columns in zip(range(start, step_count), batches, strict=False):
                factor = (
                    min((step + 1) / _WARM_UP_SHARE, (step_count - step) / (1 - _WARM_UP_SHARE)) / step_count
                )
                for group, rate in zip(
                    optimizer.param_groups, (_TRUNK_LEARNING_RATE, _HEAD_LEARNING_RATE), strict=True
                ):
                    group["lr"] = rate * min(factor, 1)
                batch = TrainingCrops(*columns)
                pixels = batch.pixels.contiguous(memory_format=torch.channels_last)
                loss, errors = compute_loss(
                    network(pixels, batch.shapes, batch.transforms, self.dtype), batch
                )
                loss.backward()
                sampler.errors[batch.box_indices.cpu()] = errors.cpu()
                optimizer.step()
                optimizer.zero_grad()
            is_finished = start == starts[-1]
            if is_finished or time.monotonic() > saved_time + _CHECKPOINT_INTERVAL_SECONDS:
                save_checkpoint(
                    path, start + _STEPS_PER_DRAW, network, None if is_finished else optimizer, sampler.errors
                )
                saved_time = time.monotonic()
        network.eval()

    def _compute_key(self, network: CropNetwork, images: Sequence[TrainingImage], step_count: int) -> str:
        settings = (_TRAINING_VERSION, self.seed, self.dtype, step_count, [image.key for image in images])
        digest = hashlib.sha256(repr(settings).encode())
        arrays = ((image.boxes, image.outputs, image.proposals, image.proposal_scores) for image in images)
        for tensor in chain(network.state_dict().values(), *arrays):
            digest.update(repr(tensor.shape).encode() + tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:32]


def compute_loss(output: NetworkOutput, crops: TrainingCrops) -> tuple[Tensor, Tensor]:
    """Return the mean loss, and each crop's error in `output_quality`, whose target rises with the IoU."""
    starts, ends = output.edges.split(2, 1)
    edges = torch.cat([starts, ends.maximum(starts + 1e-3)], 1)
    overlap = (
        edges[:, 2:].minimum(crops.target_edges[:, 2:]) - starts.maximum(crops.target_edges[:, :2])
    ).relu()
    areas = sum((each[:, 2:] - each[:, :2]).prod(1) for each in (edges, crops.target_edges))
    ious = overlap.prod(1) / (areas - overlap.prod(1))  # `compute_iou` works in place, so it has no gradient
    box_losses = 1 - ious + (output.edges - crops.target_edges).abs().sum(1) / 2
    class_losses = cross_entropy(
        output.class_logits, crops.target_outputs, reduction="none", label_smoothing=0.05
    )
    output_targets = _compute_ramp(ious.detach(), 0.35, 0.9) * (crops.ious > 0.1)
    loss = (
        _BOX_LOSS_WEIGHT * (box_losses * _compute_ramp(crops.ious, 0.25, 0.5)).mean()
        + (class_losses * _compute_ramp(crops.ious, 0.3, 0.6)).mean()
        + binary_cross_entropy_with_logits(output.input_quality, _compute_ramp(crops.ious, 0.35, 0.9))
        + binary_cross_entropy_with_logits(output.output_quality, output_targets)
    )
    return loss, (output.output_quality.detach().sigmoid() - output_targets).abs()


def _compute_ramp(values: Tensor, start: float, end: float) -> Tensor:
    return ((values - start) / (end - start)).clamp(0, 1)
