"""The stages that learn queries and box refinement."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from owlbench._internal.arrays import Mask
from owlbench.vocabulary import Vocabulary
from owlbench_eval.tuning.cross_validation import CrossValidator, Trial
from owlbench_eval.tuning.learning.box_regression import BoxRegression
from owlbench_eval.tuning.learning.learner import Learner
from owlbench_eval.tuning.learning.query_regression import QueryRegression
from owlbench_eval.tuning.learning.region_sample import sample_regions
from owlbench_eval.tuning.learning.training_set import TrainingSet
from owlbench_eval.tuning.stages.state import TuningState
from owlbench_server.postprocessing.queries import make_queries

_L2_STRENGTHS = (12.0, 3.0, 0.75, 0.2, 0.05, 0.012, 0.003)  # strongest first
_EARLY_STOPPING_AP_LOSS = 0.003  # once a weaker L2 strength loses this much AP, the search stops

# From an (I,) mask of training images for each fold to the trial of the kept hyperparameters on those images.
SubsetTrialRunner = Callable[[Sequence[Mask]], Trial]


def learn_parameters(
    state: TuningState, validator: CrossValidator, training_set: TrainingSet
) -> tuple[TuningState, SubsetTrialRunner]:
    """Try learned queries, box refinement and both: the queries' targets depend on the refined boxes."""
    session = validator.runner.session
    queries = make_queries(state.vocabulary, session.cache)
    sample = sample_regions(training_set.runner, queries, validator.seed)
    query_regression = QueryRegression.from_sample(sample)
    box_regression = BoxRegression.from_sample(sample, queries)

    def make_learner(vocabulary: Vocabulary, image_mask: Mask) -> Learner:
        mask = training_set.expand_mask(image_mask)
        return Learner(vocabulary, mask, query_regression, box_regression, session.cache)

    fold_learners = list(map(make_learner, state.fold_vocabularies, validator.training_masks, strict=True))
    full_learner = make_learner(state.vocabulary, validator.full_mask)

    @cache
    def fit_folds(l2_strength: float | None, ridge: float | None) -> TuningState:
        if l2_strength is None and ridge is None:
            return state
        vocabularies = [learner.learn_vocabulary(l2_strength, ridge) for learner in fold_learners]
        return replace(state, fold_vocabularies=vocabularies, trial=validator.run_trials(vocabularies)[0])

    def get_trial(l2_strength: float | None, ridge: float | None) -> Trial:
        return fit_folds(l2_strength, ridge).trial

    ridge = box_regression.choose_ridge(
        [each.image_mask for each in fold_learners], training_set.original_mask
    )
    l2_strength = _L2_STRENGTHS[0]
    for candidate in session.progress(_L2_STRENGTHS, len(_L2_STRENGTHS), "Learning queries"):
        if get_trial(candidate, ridge).ap < get_trial(l2_strength, ridge).ap - _EARLY_STOPPING_AP_LOSS:
            break
        l2_strength = max(l2_strength, candidate, key=lambda strength: get_trial(strength, ridge).ap)
    best: tuple[float | None, float | None] = (None, None)
    for hyperparameters in (l2_strength, None), (None, ridge), (l2_strength, ridge):
        if get_trial(*hyperparameters).is_better_than(get_trial(*best)):
            best = hyperparameters
    result = replace(fit_folds(*best), vocabulary=full_learner.learn_vocabulary(*best)).add_stage(
        "learned queries", get_trial(l2_strength, None).ap, f"pull {l2_strength:g}", kept=best[0] is not None
    )
    ap, setting = (get_trial(best[0], ridge).ap, f"ridge {ridge:g}") if ridge else (None, "no better overlap")

    def run_subset_trial(masks: Sequence[Mask]) -> Trial:
        if best == (None, None) or not np.any(masks):
            return state.trial
        learners = map(make_learner, state.fold_vocabularies, masks, strict=True)
        return validator.run_trials([learner.learn_vocabulary(*best) for learner in learners])[0]

    return result.add_stage("box refinement", ap, setting, kept=best[1] is not None), run_subset_trial
