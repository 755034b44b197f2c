"""The pretrained ResNet-18 that training starts from."""

import re

import safetensors.torch
import torch
from torch import Tensor

from owlbench.errors import OwlbenchError, Parameter
from owlbench_eval.progress import logger
from owlbench_server.second_stage.network import CropNetwork, fold_batch_norms

BACKBONE, BACKBONE_REVISION = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"

_WEIGHTS_FILE = "model.safetensors"
_PART_NAMES = {  # timm's names for the parts of a block, and transformers'
    "conv1": "layer.0.convolution",
    "bn1": "layer.0.normalization",
    "conv2": "layer.1.convolution",
    "bn2": "layer.1.normalization",
    "downsample.0": "shortcut.convolution",
    "downsample.1": "shortcut.normalization",
}


def load_backbone() -> dict[str, Tensor]:
    """Return the backbone's tensors under CropNetwork's names. They are downloaded once."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True
    path = try_to_load_from_cache(BACKBONE, _WEIGHTS_FILE, revision=BACKBONE_REVISION)
    try:
        if not isinstance(path, str):
            logger.info("Downloading %s (once)", BACKBONE)
            path = hf_hub_download(BACKBONE, _WEIGHTS_FILE, revision=BACKBONE_REVISION)
        tensors = safetensors.torch.load_file(path)
    except Exception as error:  # the hub's HTTP and Xet clients raise types with no common base
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OwlbenchError(
            f"the second stage needs the model {BACKBONE}, whose download failed: {reason}. Retry, or set ",
            Parameter("effort"),
            " to quick",
        ) from error
    renamed = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(?:layer([123])\.(\d)\.)?(conv\d|bn\d|downsample\.\d)\.(\w+)", name):
            stage, block, part, field = match.groups()
            part = _PART_NAMES[part]
            prefix = (
                f"stages.{int(stage) - 1}.layers.{block}.{part}"
                if stage
                else part.replace("layer.0", "stem.embedder")
            )
            renamed[f"{prefix}.{field}"] = tensor
    return renamed


def make_initial_network(backbone: dict[str, Tensor], class_count: int, seed: int) -> CropNetwork:
    """Return a network with the `backbone` tensors. Its stem and first stage are frozen, for speed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = CropNetwork(class_count)
    network.load_state_dict(network.state_dict() | backbone)
    for frozen in (network.stem, network.stages[0]):
        fold_batch_norms(frozen)
        frozen.requires_grad_(False)
    return network
