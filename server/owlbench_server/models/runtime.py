"""Selection of the device, precision and back end."""

import hashlib
from importlib.util import find_spec

import torch

from owlbench._internal.text import quote_value
from owlbench.encoder import EncoderInfo
from owlbench.errors import InvalidInputError, Parameter
from owlbench_server.cores import count_usable_cores
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.models.files import ModelFiles

# Part of every fingerprint. Increment it on any change to preprocessing, tiling or the towers' outputs.
ENCODING_VERSION = 3


def resolve_runtime(files: ModelFiles, device: str, precision: str, backend: str) -> EncoderInfo:
    """Return the runtime and its fingerprint, with every `auto` resolved.

    Raises InvalidInputError if `device`, `precision` or `backend` is unknown or unavailable.
    """
    torch_device = select_device(device)
    if precision not in ("auto", "float32", "int8"):
        raise InvalidInputError(
            Parameter("precision"), f" must be auto, float32 or int8, not {quote_value(precision)}"
        )
    if precision == "auto":
        precision = get_fastest_precision(torch_device)
    available_backends = (
        ["openvino", "torch"] if torch_device.type == "cpu" and find_spec("openvino") else ["torch"]
    )
    if backend not in ("auto", *available_backends):
        raise InvalidInputError(
            Parameter("backend"),
            f" must be auto, {' or '.join(available_backends)} here, not {quote_value(backend)}",
        )
    if backend == "auto":
        backend = available_backends[0]
    # In 16 bits each back end rounds differently; in float32 they agree.
    arithmetic = precision if precision == "float32" else f"{precision} {backend} {torch_device.type}"
    if precision == "int8":
        # Without VNNI, sums of 8-bit products overflow.
        if backend != "openvino" or not any(
            map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni"))
        ):
            raise InvalidInputError(
                "int8 needs OpenVINO on an x86 CPU with VNNI; set ",
                Parameter("precision"),
                " to auto, or ",
                Parameter("device"),
                " to cpu",
            )
        arithmetic += f" {get_fastest_precision(torch_device)}"  # of the operations that are not quantised
    fingerprint = hashlib.sha256(f"{ENCODING_VERSION} {files.digest} {arithmetic}".encode())
    return EncoderInfo(
        model=files.name,
        revision=files.revision,
        weights=files.weights,
        fingerprint=fingerprint.hexdigest()[:32],
        precision=precision,
        device=str(torch_device),
        backend=backend,
        regions=files.region_count if isinstance(files, Checkpoint) else 0,
        dimension=files.dimension if isinstance(files, Checkpoint) else 0,
    )


def select_device(device: str) -> torch.device:
    """Return the torch device named `device`, or raise InvalidInputError. `auto` prefers the first GPU."""
    gpu_count = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    device_name = {"auto": "cuda:0" if gpu_count else "cpu", "cuda": "cuda:0"}.get(device, device)
    available_devices = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
    if device_name not in available_devices:
        raise InvalidInputError(
            f"there is no device {quote_value(device)} here; use auto or {', '.join(available_devices)}"
        )
    return torch.device(device_name)


def get_fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def limit_torch_threads(core_count: int | None = None) -> None:
    """Lower torch's thread count to `core_count`, by default the usable cores: torch ignores cgroups."""
    if (core_count := core_count or count_usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(core_count)
