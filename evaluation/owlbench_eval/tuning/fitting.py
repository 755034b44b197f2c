"""One fit of a vocabulary: the stages in order, under one cross-validation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from owlbench._internal.arrays import Indices
from owlbench.options import Options
from owlbench.vocabulary import Vocabulary
from owlbench_eval.inference import DatasetRunner
from owlbench_eval.leakage import add_fitted_images
from owlbench_eval.report.tuning_schema import Effort, FitSummary, PromptResult, TargetEvidence
from owlbench_eval.tuning.advice import make_advice
from owlbench_eval.tuning.clusters import renumber_clusters
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.learning.training_set import TrainingSet
from owlbench_eval.tuning.options import Target
from owlbench_eval.tuning.splits import assign_folds, get_labelled_mask
from owlbench_eval.tuning.stages.augmented_copies import learn_with_copies
from owlbench_eval.tuning.stages.learned_parameters import learn_parameters
from owlbench_eval.tuning.stages.nms import is_nms_fixed, tune_nms
from owlbench_eval.tuning.stages.prompt_search_space import PromptSearchSpace
from owlbench_eval.tuning.stages.prompts import tune_prompts
from owlbench_eval.tuning.stages.state import TuningState
from owlbench_eval.tuning.stages.thresholds import ThresholdSelection, choose_thresholds


@dataclass(frozen=True)
class FitConfig:
    initial: Vocabulary  # resolved, and without a second stage
    name: str  # of the tuned vocabulary
    search_space: PromptSearchSpace | None  # None if learned queries have already replaced the prompts
    words_only: bool
    effort: Effort  # `quick` if `words_only`
    target: Target | None  # None: the thresholds maximise F1
    fixed_options: Options  # set by the user, and so not tuned
    seed: int
    max_detections: int | None  # per class and image; None: derived from the labels


@dataclass(frozen=True)
class Fit:
    vocabulary: Vocabulary
    best_f1_vocabulary: Vocabulary  # with the thresholds that maximise F1, in place of those for the target
    evidence: Mapping[str, TargetEvidence]  # for the target, by class
    summary: FitSummary


def fit_vocabulary(
    config: FitConfig,
    runner: DatasetRunner,
    clusters: Indices,
    save_interim: Callable[[Vocabulary], None] | None = None,
) -> Fit:
    """Return the vocabulary tuned on `runner`, and a summary. No fold divides (I,) `clusters`.

    `save_interim` receives the result of the quick stages before a longer stage starts.
    """
    clusters = renumber_clusters(clusters)
    folds = assign_folds(clusters, get_labelled_mask(runner.dataset), config.seed)
    validator = CrossValidator(runner, clusters, folds, config.seed, config.max_detections)
    prompt_state, prompt_results = _run_prompt_stage(config, validator)
    state, run_subset_trial = prompt_state, None
    if not config.words_only:
        state, run_subset_trial = learn_parameters(state, validator, TrainingSet.from_runner(runner))
    advice = make_advice(state.trial, validator, run_subset_trial, config.effort)
    if not config.words_only:
        state = tune_nms(state, validator, config.fixed_options)
    if config.effort != "quick" and save_interim:
        save_interim(_finalize_vocabularies(config, state, runner)[0])
    if config.effort == "thorough":
        state = learn_with_copies(state, prompt_state, validator, config.fixed_options)
    if config.effort != "quick":
        from owlbench_eval.tuning.stages.second_stage import add_second_stage  # imports transformers

        is_fixed = is_nms_fixed(config.initial, config.fixed_options)
        state = add_second_stage(state, validator, config.effort, is_nms_fixed=is_fixed)
    tuned, best_f1_vocabulary, selection = _finalize_vocabularies(config, state, runner)
    summary = FitSummary(
        images=len(runner),
        folds=len(validator.training_masks),
        words=prompt_results,
        stages=list(state.stages),
        thresholds=dict(tuned.get_decode_options().class_thresholds) if selection.selected else {},
        advice=advice,
    )
    return Fit(tuned, best_f1_vocabulary, selection.evidence, summary)


def _run_prompt_stage(config: FitConfig, validator: CrossValidator) -> tuple[TuningState, list[PromptResult]]:
    fold_vocabularies = [config.initial] * len(validator.training_masks)
    [trial] = validator.run_trials(fold_vocabularies)
    state = TuningState(config.initial, fold_vocabularies, trial)
    state = state.add_stage("start", trial.ap, config.initial.name, kept=True)
    return tune_prompts(state, validator, config.search_space) if config.search_space else (state, [])


def _finalize_vocabularies(
    config: FitConfig, state: TuningState, runner: DatasetRunner
) -> tuple[Vocabulary, Vocabulary, ThresholdSelection]:
    """Return the vocabulary to save, a copy with the best-F1 thresholds, and the selection of both."""
    selection = ThresholdSelection({}, {}, {})
    if config.target or not config.words_only:
        trial = state.trial
        selection = choose_thresholds(state.vocabulary, trial.matches, trial.clusters, config.target)
    vocabulary = add_fitted_images(replace(state.vocabulary, name=config.name), runner)
    names = runner.dataset.class_names
    tuned, best_f1_vocabulary = (
        vocabulary.resolve(names, class_thresholds=thresholds).resolve(names, **config.fixed_options)
        for thresholds in (selection.selected, selection.best_f1)
    )
    return tuned, best_f1_vocabulary, selection
