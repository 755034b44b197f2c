"""Training checkpoints in the cache, from which an interrupted `tune` resumes."""

from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from owlbench_eval.encoding.cache_entries import read_entry, write_entry


def save_checkpoint(
    path: Path, step: int, network: nn.Module, optimizer: torch.optim.Optimizer | None, errors: Tensor
) -> None:
    """Write the state after `step` steps. `errors` is the sampler's. A finished run has no `optimizer`."""
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items() if optimizer else ():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    tensors |= {"progress/step": torch.tensor(step), "progress/errors": errors}
    write_entry(
        path, safetensors.torch.save({name: each.cpu().contiguous() for name, each in tensors.items()})
    )


def restore_checkpoint(
    path: Path, network: nn.Module, optimizer: torch.optim.Optimizer, errors: Tensor
) -> int:
    """Load the state at `path`, and return its step: 0 if the file is missing or corrupt."""
    tensors = read_entry(path, lambda content: safetensors.torch.load(bytes(content)))
    if tensors is None:
        return 0
    groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, name = key.split("/")
        # The fused optimizer needs its moments in the memory format of their parameters.
        is_kernel = tensor.ndim == 4
        groups[group][name] = tensor.contiguous(memory_format=torch.channels_last) if is_kernel else tensor
    network.load_state_dict(groups.pop("network"))
    progress = groups.pop("progress")
    errors.copy_(progress["errors"])
    state = {int(index): values for index, values in groups.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(progress["step"])
