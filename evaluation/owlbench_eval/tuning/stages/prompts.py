"""The stage that chooses prompts: every phrase is tried in every template, and a change must be significant.

Axes: P phrases, T templates, C classes, and 1 + B for an AP followed by its bootstrap resamples.
"""

from itertools import batched, product

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.arrays import Counts, Floats, Mask
from owlbench._internal.text import format_count
from owlbench_eval.metrics import compute_nan_mean
from owlbench_eval.metrics.accumulation import convert_nan_to_none
from owlbench_eval.report.tuning_schema import PromptResult
from owlbench_eval.statistics import adjust_benjamini_hochberg, adjust_holm, estimate_intervals
from owlbench_eval.statistics.significance import ALPHA
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.stages.prompt_search_space import PromptSearchSpace, PromptSelection
from owlbench_eval.tuning.stages.state import TuningState

_MIN_AP_GAIN = 0.01  # a smaller gain does not justify another prompt, even if it is significant
_MIN_CLUSTER_COUNT = 5  # with boxes of a class, for its bootstrap to be valid
_RUNS_PER_PASS = 6  # bounds the memory for detections


def tune_prompts(
    state: TuningState, validator: CrossValidator, space: PromptSearchSpace
) -> tuple[TuningState, list[PromptResult]]:
    """Select prompts without each fold and on all images; return the new state and every prompt's AP."""
    masks = [*validator.training_masks, validator.full_mask]
    ap_samples = _score_prompts(space, validator, masks)
    cluster_counts = [validator.count_labelled_clusters(mask) for mask in masks]
    *fold_selections, selection = map(select_prompts, ap_samples, cluster_counts, strict=True)
    ap, setting, kept = None, "no clear gain", False
    if selection.any():
        fold_vocabularies = [space.make_vocabulary(each) for each in fold_selections]
        [trial] = validator.run_trials(fold_vocabularies)
        if kept := trial.ap > state.trial.ap:  # each change has already passed a significance test
            state = TuningState(space.make_vocabulary(selection), fold_vocabularies, trial, state.stages)
        ap, setting = (
            trial.ap,
            f"{format_count(int(selection.any(axis=1).sum()), 'class', 'classes')} reworded",
        )
    results = _list_prompt_results(space, ap_samples[-1], cluster_counts[-1], selection * kept)
    return state.add_stage("words", ap, setting, kept=kept), results


def select_prompts(ap_samples: Floats, cluster_counts: Counts) -> PromptSelection:
    """Select one template for all classes, then each class's phrase, then each class's template.

    `ap_samples` is (P, T, C, 1 + B), and `cluster_counts` is (1 + C,). A template's gain is often
    significant over all classes but in no single one. Phrases are tested separately, so that the
    multiple-testing correction for every class's templates does not mask the few that a user proposes.
    """
    best, p_value = _find_best_alternative(
        compute_nan_mean(ap_samples[0].swapaxes(0, 1)), 0, cluster_counts[0]
    )
    shared_template = best if p_value < ALPHA else 0
    phrases = _select_per_class(ap_samples[:, shared_template].swapaxes(0, 1), 0, cluster_counts[1:])
    class_samples = ap_samples[phrases, :, np.arange(len(phrases))]
    return np.stack([phrases, _select_per_class(class_samples, shared_template, cluster_counts[1:])], axis=1)


def _score_prompts(space: PromptSearchSpace, validator: CrossValidator, masks: list[Mask]) -> Floats:
    """Return (M, P, T, C, 1 + B) AP samples on each of M image `masks`; NaN where a class lacks a phrase."""
    runner = validator.runner
    ap_samples = np.empty((len(masks), *space.shape, len(space.phrases), validator.weights.shape[1]))
    chunks = list(batched(product(*map(range, space.shape)), _RUNS_PER_PASS, strict=False))
    for cells in runner.session.progress(chunks, len(chunks), "Trying words"):
        vocabularies = [space.make_uniform_vocabulary(*cell) for cell in cells]
        for cell, batches in zip(cells, runner.predict(vocabularies), strict=True):
            ap_samples[:, cell[0], cell[1]] = validator.resample_class_ap(
                validator.match_detections(batches), masks
            )
    for class_index, phrases in enumerate(space.phrases):
        ap_samples[:, len(phrases) :, :, class_index] = np.nan
    return ap_samples


def _list_prompt_results(
    space: PromptSearchSpace,
    ap_samples: Floats,
    cluster_counts: Counts,
    selection: PromptSelection,
) -> list[PromptResult]:
    """Return the AP and interval of each class, phrase and template in (P, T, C, 1 + B) `ap_samples`."""
    results = []
    for index, (name, class_phrases) in enumerate(zip(space.initial.classes, space.phrases, strict=True)):
        samples = ap_samples[: len(class_phrases), :, index].reshape(-1, ap_samples.shape[-1])
        counts = np.full(len(samples), cluster_counts[1 + index])
        estimates = estimate_intervals(samples[:, 0], samples[:, 1:], counts, floor=0)
        cells = product(enumerate(class_phrases), enumerate(space.templates))
        columns = map(convert_nan_to_none, (estimates.value, estimates.low, estimates.high))
        results += [
            PromptResult(
                name=name,
                phrases=list(phrases),
                template=label,
                AP=ap,
                low=low,
                high=high,
                chosen=[phrase_index, template_index] == selection[index].tolist(),
            )
            for ((phrase_index, phrases), (template_index, label)), ap, low, high in zip(
                cells, *columns, strict=True
            )
        ]
    return results


def _select_per_class(ap_samples: Floats, current: int, cluster_counts: Counts) -> NDArray[np.intp]:
    """Return (C,) each class's index into K of (C, K, 1 + B) `ap_samples`, with false-discovery control."""
    indices, p_values = zip(
        *(
            _find_best_alternative(samples, current, count)
            for samples, count in zip(ap_samples, cluster_counts, strict=True)
        ),
        strict=True,
    )
    return np.where(adjust_benjamini_hochberg(np.array(p_values)) < ALPHA, indices, current)


def _find_best_alternative(ap_samples: Floats, current: int, cluster_count: int) -> tuple[int, float]:
    """Return the row of (K, 1 + B) `ap_samples` to replace row `current`, and a p-value; NaN if untested."""
    gains = ap_samples - ap_samples[current]
    gains[current] = np.nan
    if cluster_count < _MIN_CLUSTER_COUNT or np.isnan(gains[:, 0]).all():
        return current, np.nan
    estimates = estimate_intervals(gains[:, 0], gains[:, 1:], np.full(len(gains), cluster_count))
    p_values = np.where(estimates.value >= _MIN_AP_GAIN, adjust_holm(estimates.p), 1.0)
    if not (p_values < ALPHA).any():
        return current, 1.0
    return int(np.where(p_values < ALPHA, estimates.value, 0).argmax()), float(np.nanmin(p_values))
