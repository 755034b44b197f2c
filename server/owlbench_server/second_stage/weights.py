"""Conversion between a crop network and the safetensors bytes that a vocabulary holds."""

import copy
import threading
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from cachetools import LRUCache, cached

from owlbench.errors import InvalidInputError
from owlbench.vocabulary.second_stage import NetworkWeights, SecondStage

if TYPE_CHECKING:
    from owlbench_server.second_stage.network import CropNetwork

_MAX_CACHED_NETWORKS = 16
MAX_CLASS_COUNT = 1_500  # their weights fit in MAX_NETWORK_BYTES


def serialize_network(network: "CropNetwork") -> NetworkWeights:
    """Return the weights of `network` in float16, with its batch norms folded."""
    from owlbench_server.second_stage.network import fold_batch_norms

    fold_batch_norms(folded := copy.deepcopy(network).cpu())
    tensors = {name: tensor.half().contiguous() for name, tensor in folded.state_dict().items()}
    return NetworkWeights(safetensors.torch.save(tensors))


@cached(
    LRUCache(_MAX_CACHED_NETWORKS),
    key=lambda stage, device: (stage.weights.digest, len(stage.classes), device),
    condition=threading.Condition(),
)
def load_network(stage: SecondStage, device: torch.device) -> "CropNetwork":
    """Return the network of `stage` on `device`, or raise InvalidInputError if its tensors do not fit."""
    from owlbench_server.second_stage.network import CropNetwork, fold_batch_norms  # imports transformers

    if not 1 <= len(stage.classes) <= MAX_CLASS_COUNT:
        raise InvalidInputError(f"the second stage must have from 1 to {MAX_CLASS_COUNT:,} classes")
    fold_batch_norms(network := CropNetwork(len(stage.classes)))
    try:
        network.load_state_dict(safetensors.torch.load(stage.weights.data))
    except (safetensors.SafetensorError, RuntimeError, KeyError) as error:
        raise InvalidInputError(
            "the second stage's weights are corrupt, or are not those of this release's network with "
            f"{len(stage.classes)} classes; tune again. {' '.join(str(error).split())[:200]}"
        ) from error
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise InvalidInputError("the second stage's weights contain values that are not finite")
    return network.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
