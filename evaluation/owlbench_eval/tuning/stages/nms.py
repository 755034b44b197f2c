"""The stage that chooses the NMS options."""

from owlbench.options import DecodeOptions, Options
from owlbench.vocabulary import Vocabulary
from owlbench_eval.statistics.significance import ALPHA
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.stages.state import TuningState

_NMS_CANDIDATES: dict[str, Options] = {"IoU 0.5": {"nms": 0.5}, "soft": {"nms_mode": "soft"}}
_NMS_OPTION_NAMES = ("nms", "nms_mode", "soft_sigma")


def is_nms_fixed(vocabulary: Vocabulary, fixed_options: Options) -> bool:
    """Return whether an NMS option is in `fixed_options`, or differs from its default in `vocabulary`."""
    current, default = vocabulary.get_decode_options(), DecodeOptions()
    return any(
        name in fixed_options or getattr(current, name) != getattr(default, name)
        for name in _NMS_OPTION_NAMES
    )


def tune_nms(state: TuningState, validator: CrossValidator, fixed_options: Options) -> TuningState:
    """Try a lower IoU threshold and Soft-NMS, unless `is_nms_fixed`."""
    if is_nms_fixed(state.vocabulary, fixed_options):
        return state
    class_names = validator.runner.dataset.class_names
    candidates = [
        [vocabulary.resolve(class_names, **options) for vocabulary in state.fold_vocabularies]
        for options in _NMS_CANDIDATES.values()
    ]
    trials = validator.run_trials(*candidates)
    best = 1 if trials[1].is_better_than(trials[0]) else 0  # Soft-NMS is slower, so a tie goes to hard NMS
    label, options = list(_NMS_CANDIDATES.items())[best]
    # The possible gain is small, so it must be significant at ALPHA.
    if kept := trials[best].is_better_than(state.trial, ALPHA):
        vocabulary = state.vocabulary.resolve(class_names, **options)
        state = TuningState(vocabulary, candidates[best], trials[best], state.stages)
    return state.add_stage("NMS", trials[best].ap, label, kept=kept)
