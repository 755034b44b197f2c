"""The keys of a report's protocol that only `evaluate`, `score` and `tune` know: the model and the inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import cast

from owlbench._internal.files import StrPath
from owlbench.encoder import EncoderInfo
from owlbench_eval.datasets import Dataset
from owlbench_eval.integrity import IntegrityChecks
from owlbench_eval.report.schema import ReportProtocol


def describe_model(info: EncoderInfo) -> ReportProtocol:
    """Return the protocol keys that identify the model and the versions of its libraries."""
    versions = {}
    for package in ("torch", "transformers", "openvino", "pillow"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return ReportProtocol(
        model=info.model,
        revision=info.revision,
        weights=info.weights,
        fingerprint=info.fingerprint,
        precision=info.precision,
        device=info.device,
        backend=info.backend,
        versions=versions,
    )


def describe_inputs(
    dataset: Dataset,
    checks: IntegrityChecks,
    classes: Sequence[str] | None,
    limit: int | None,
    result_paths: Mapping[str, StrPath] | None = None,
) -> ReportProtocol:
    """Return the protocol keys for the enabled overrides, the subset of `dataset` and the results files."""
    protocol = ReportProtocol()
    for name in ("allow_model_labels", "only_result_images", "all_images"):
        if getattr(checks, name):
            protocol[name] = True
    protocol |= cast(ReportProtocol, checks.get_reading_options())
    if checks.label_box_format:
        protocol["label_box_format"] = checks.label_box_format
    protocol |= {"limit": limit, "class_subset": list(dataset.class_names) if classes else None}
    if result_paths is not None:
        protocol["results"] = {name: str(path) for name, path in result_paths.items()}
    return protocol
