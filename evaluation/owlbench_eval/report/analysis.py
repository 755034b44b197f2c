"""The options of a report, validated before any evaluation starts."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from owlbench._internal.files import StrPath
from owlbench._internal.text import quote_value
from owlbench._internal.validation import validate_fields
from owlbench._internal.yaml_file import read_yaml
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_TOP_K
from owlbench.options import DetectionCount, Fraction, validate_options
from owlbench_eval.datasets.model import Dataset

MIN_RESAMPLES, MAX_RESAMPLES = 100, 10_000


@dataclass(frozen=True)
class AnalysisOptions:
    """The options of a report, validated on construction. See docs/reports.md."""

    seed: Annotated[int, Meta(ge=0, le=2**63 - 1), f"a whole number from 0 to {2**63 - 1:,}"] = 0
    resamples: Annotated[
        int,
        Meta(ge=0, le=MAX_RESAMPLES),
        f"0 for none, or a whole number from {MIN_RESAMPLES} to {MAX_RESAMPLES:,}",
    ] = 1000
    group_by: Annotated[str | None, "`folder` or a pattern as text"] = None
    # Per class and image. None: fitted to the labels.
    max_detections: Annotated[DetectionCount | None, f"a whole number from 1 to {MAX_TOP_K:,}"] = None
    class_weights: Annotated[str | None, "the path of a YAML file"] = None
    voc_iou: Annotated[float, Meta(gt=0, le=1), "above 0 and at most 1"] = 0.5
    # The serving threshold of a run without a vocabulary. None: the default of `detect`.
    threshold: Annotated[Fraction | None, "a number from 0 to 1"] = None

    def __post_init__(self) -> None:
        vars(self).update(validate_fields(AnalysisOptions, vars(self), _parse_option))

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise `InvalidInputError` if `group_by` or `class_weights` is invalid for `dataset`."""
        dataset.group_images(self.group_by)
        self.read_class_weights(dataset)

    def read_class_weights(self, dataset: Dataset) -> NDArray[np.float64] | None:
        """Return the (C,) class weights, with 1 for a class that the file omits; None if there is no file."""
        if self.class_weights is None:
            return None
        path, names = self.class_weights, dataset.class_names
        weights_by_key = {
            name: _parse_weight(path, name, value) for name, value in read_yaml(path, dict[str, Any]).items()
        }
        if not weights_by_key:
            raise InvalidInputError(f"{path} is empty; give lines such as {quote_value(f'{names[0]}: 2')}")
        keys = dataset.match_classes(weights_by_key, str(path))
        weights = np.array([weights_by_key[keys[name]] if name in keys else 1.0 for name in names])
        if not weights[dataset.truth.classes[~dataset.truth.crowd]].any():
            raise InvalidInputError(f"{path} gives every class that has boxes a weight of 0; raise one")
        return weights


def _parse_option(name: str, value: Any) -> object:
    if name == "threshold":
        return validate_options({name: value}).get(name)
    if name == "resamples" and 0 < value < MIN_RESAMPLES:
        raise ValueError
    return os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).tolist()


def _parse_weight(path: StrPath, name: str, value: Any) -> float:
    try:
        weight = float(value)
    except TypeError, ValueError:
        weight = math.nan
    if not 0 <= weight <= 1e12:
        raise InvalidInputError(
            f"{path}: the weight of {quote_value(name)} must be a number from 0 to 1e12, "
            f"not {quote_value(value)}"
        )
    return weight
