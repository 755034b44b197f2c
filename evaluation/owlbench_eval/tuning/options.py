"""The options of `tune` that set its effort and its operating point."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from owlbench._internal.validation import validate_fields
from owlbench.errors import InvalidInputError, Parameter
from owlbench.options import Options
from owlbench_eval.report.tuning_schema import Effort

_Rate = Annotated[float, Meta(gt=0, le=1)]
_RATE_DESCRIPTION = "a fraction above 0 and at most 1, such as 0.9 for 90%"


@dataclass(frozen=True)
class Target:
    """The minimum `value` of `metric` at IoU 0.5 that each class's threshold should give."""

    metric: Literal["precision", "recall"]
    value: float


@dataclass(frozen=True)
class TuningOptions:
    """Validated on construction. See docs/tuning.md."""

    effort: Annotated[Effort, "quick, normal or thorough"]
    min_precision: Annotated[_Rate | None, _RATE_DESCRIPTION]
    min_recall: Annotated[_Rate | None, _RATE_DESCRIPTION]

    def __post_init__(self) -> None:
        fields = validate_fields(TuningOptions, vars(self), lambda _, value: np.asarray(value).tolist())
        vars(self).update(fields)

    def get_target(self, fixed_options: Options) -> Target | None:
        """Return the target, if any. Raises InvalidInputError if another option also sets all thresholds."""
        rates = {"precision": self.min_precision, "recall": self.min_recall}
        names = [f"min_{metric}" for metric, value in rates.items() if value]
        names += fixed_options.keys() & {"threshold"}
        if len(names) > 1:
            raise InvalidInputError(
                "give ",
                Parameter(names[0]),
                " or ",
                Parameter(names[1]),
                ", not both: each sets the thresholds",
            )
        if self.min_precision:
            return Target("precision", self.min_precision)
        return Target("recall", self.min_recall) if self.min_recall else None
