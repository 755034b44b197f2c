"""The state that each stage of tuning receives and returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from owlbench.vocabulary import Vocabulary
from owlbench_eval.report.tuning_schema import StageResult
from owlbench_eval.tuning.cross_validation import Trial


@dataclass(frozen=True, eq=False)
class TuningState:
    vocabulary: Vocabulary  # fitted on all training images
    fold_vocabularies: Sequence[Vocabulary]  # each fitted without its fold
    trial: Trial  # of `fold_vocabularies`
    stages: Sequence[StageResult] = ()

    def add_stage(self, name: str, ap: float | None, setting: str, *, kept: bool) -> Self:
        """Return a copy with one more stage result. `ap` is out of fold, or None if nothing was tried."""
        return replace(self, stages=[*self.stages, StageResult(name=name, AP=ap, kept=kept, setting=setting)])
