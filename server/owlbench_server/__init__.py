"""The in-process model (`Detector`), and the gRPC service that wraps it (`rpc`)."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from owlbench_server.detector import Detector as Detector

# Read when torch loads. Spinning OpenMP threads would take the cores from the image tower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Read on import. OpenVINO would otherwise send usage reports, and huggingface_hub the version of torch.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

DEFAULT_MODEL = "google/owlvit-base-patch32"
SAMPLES = Path(__file__).with_name("samples")  # ten photos, for the demo and for int8 calibration

if not TYPE_CHECKING:
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"detector": ["Detector"]})
