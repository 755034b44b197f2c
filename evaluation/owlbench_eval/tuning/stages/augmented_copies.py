"""The stage that learns the first stage's parameters again, with augmented copies of the training images."""

from dataclasses import replace

from owlbench._internal.text import format_count
from owlbench.options import Options
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.learning.augmentation import add_augmented_copies
from owlbench_eval.tuning.stages.learned_parameters import learn_parameters
from owlbench_eval.tuning.stages.nms import tune_nms
from owlbench_eval.tuning.stages.state import TuningState


def learn_with_copies(
    state: TuningState, prompt_state: TuningState, validator: CrossValidator, fixed_options: Options
) -> TuningState:
    """Repeat the stages from `prompt_state` to `state` with copies, and keep the result if its AP is higher.

    The gain need not be significant: the repeated stages have each passed their own test.
    """
    training_set = add_augmented_copies(validator.runner)
    augmented, _ = learn_parameters(prompt_state, validator, training_set)
    augmented = tune_nms(augmented, validator, fixed_options)
    kept = augmented.trial.ap > state.trial.ap
    setting = format_count(len(training_set.runner) - len(validator.runner), "copy", "copies")
    result = replace(augmented, stages=state.stages) if kept else state
    return result.add_stage("augmented copies", augmented.trial.ap, setting, kept=kept)
