"""The held-out images: separating them from the training images, and the report on them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from owlbench.vocabulary import Vocabulary
from owlbench_eval.datasets import Dataset
from owlbench_eval.datasets.results.selection import validate_labels_fit
from owlbench_eval.inference import DatasetRunner, convert_to_results
from owlbench_eval.integrity import IntegrityChecks
from owlbench_eval.progress import logger
from owlbench_eval.report import AnalysisOptions, Report, Run, build_report
from owlbench_eval.report.schema import ReportProtocol
from owlbench_eval.tuning.inputs import TuningData
from owlbench_eval.tuning.splits import HoldoutSplit

_MAX_CHECKED_IMAGES = 300


def encode_images(
    runner: DatasetRunner, data: TuningData, split: HoldoutSplit, initial: Vocabulary, checks: IntegrityChecks
) -> tuple[DatasetRunner, DatasetRunner]:
    """Cache the regions of all images, and return runners for the training and the held-out images.

    Raises InvalidInputError, before any fitting, for unreadable images and for labels that are model output.
    """
    if runner.lookup.missing_indices:
        runner.predict([initial], runner.session.progress)
        runner.lookup.missing_indices.clear()  # all are cached now, also for a refit on `runner`
    training, holdout = runner.select_images(~split.held_out), runner.select_images(split.held_out)
    holdout = replace(holdout, dataset=data.holdout or holdout.dataset)  # with its original ids and names
    for dataset, part in zip(data.datasets, [training, holdout] if data.holdout else [runner], strict=True):
        if dataset.origin == "unverified":
            checks.validate_labels(dataset, convert_to_results(part.predict([initial])[0]))
    checks.notices.extend(_check_labels_fit(runner, initial))
    return training, holdout


def _check_labels_fit(runner: DatasetRunner, initial: Vocabulary) -> list[str]:
    """Return notices for labels that seem misread, and log them now, because fitting can take minutes."""
    # Consecutive images, so that label files that are off by one have their neighbours.
    sample = runner.select_images(np.arange(len(runner)) < _MAX_CHECKED_IMAGES)
    results = convert_to_results(sample.predict([initial])[0])
    notices = validate_labels_fit(sample.dataset, results, initial.name, None)
    for notice in notices:
        logger.warning("%s", notice)
    return notices


def predict_runs(runner: DatasetRunner, vocabularies: Sequence[Vocabulary]) -> list[Run]:
    return [
        Run(vocabulary.name, convert_to_results(batches), vocabulary)
        for vocabulary, batches in zip(vocabularies, runner.predict(vocabularies), strict=True)
    ]


def build_holdout_report(
    dataset: Dataset,
    runs: Sequence[Run],
    split: HoldoutSplit,
    analysis: AnalysisOptions,
    protocol: ReportProtocol,
    notices: Sequence[str],
) -> Report:
    """Return the report on the held-out images, without confidence intervals if they form one group."""
    held_out_groups = split.groups[split.held_out]
    if (analysis.group_by or len(held_out_groups) > 1) and len(np.unique(held_out_groups)) == 1:
        analysis = replace(analysis, group_by=None, resamples=0)
        notices = [*notices, "The held-out images are all one group, so there can be no interval."]
    return build_report(dataset, runs, analysis, protocol, notices)
