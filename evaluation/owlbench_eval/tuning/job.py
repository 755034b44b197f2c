"""`tune`: from labelled images to a vocabulary file, and a report on the held-out images."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from owlbench._internal.files import StrPath
from owlbench.encoder import make_no_regions_error
from owlbench.vocabulary import Texts, VocabularySource, validate_texts
from owlbench_eval.datasets import Dataset, load_dataset
from owlbench_eval.evaluation import parse_options
from owlbench_eval.inference import DatasetRunner
from owlbench_eval.integrity import IntegrityChecks
from owlbench_eval.leakage import make_leak_notices
from owlbench_eval.outputs.guards import list_example_images
from owlbench_eval.progress import Progress, hide_progress
from owlbench_eval.provenance import describe_inputs, describe_model
from owlbench_eval.report import Report
from owlbench_eval.report.tuning_schema import Effort, TuningSummary
from owlbench_eval.resolving import load_vocabularies, resolve_vocabulary
from owlbench_eval.session import Session
from owlbench_eval.tuning.fitting import FitConfig, fit_vocabulary
from owlbench_eval.tuning.holdout import build_holdout_report, encode_images, predict_runs
from owlbench_eval.tuning.inputs import (
    Candidates,
    drop_second_stage,
    load_tuning_data,
    read_candidates,
    validate_prompt_search,
)
from owlbench_eval.tuning.notices import has_kept_stage, make_outcome_notices, make_training_notices
from owlbench_eval.tuning.operating_point import measure_operating_point
from owlbench_eval.tuning.options import TuningOptions
from owlbench_eval.tuning.output import open_tuning_output
from owlbench_eval.tuning.splits import split_images
from owlbench_eval.tuning.stages.prompt_search_space import make_search_space
from owlbench_server.postprocessing.queries import make_queries


def tune(
    dataset: StrPath | Dataset,
    vocabulary: VocabularySource = "photo",
    *,
    out: StrPath,
    holdout: StrPath | Dataset | float | None = None,
    effort: Effort = "normal",
    min_precision: float | None = None,
    min_recall: float | None = None,
    candidates: Candidates | None = None,
    templates: Texts = (),
    words_only: bool = False,
    refit: bool = False,
    report: StrPath | None = None,
    overwrite: bool = False,
    images: StrPath | None = None,
    split: str | None = None,
    holdout_images: StrPath | None = None,
    holdout_split: str | None = None,
    classes: Sequence[str] | None = None,
    limit: int | None = None,
    allow_model_labels: bool = False,
    progress: Progress = hide_progress,
    **options: Any,
) -> Report:
    """Fit `vocabulary` to `dataset`, write it to `out`, and compare the two on the held-out images.

    `holdout` is a data set or a fraction: by default 0.3 or, with `holdout_split`, that split of `dataset`.
    The thresholds maximise F1, or else meet `min_precision` or `min_recall`, which are fractions.
    `model` may be an open `Detector` or `Client`. With `report`, the report is saved in that directory.
    """
    config, decode_options, analysis = parse_options(options)
    tuning_options = TuningOptions(effort, min_precision, min_recall)
    target = tuning_options.get_target(decode_options)
    checks = IntegrityChecks(analysis.seed, allow_model_labels)
    with ExitStack() as stack:
        session = stack.enter_context(Session(config, progress))

        # Load and validate the inputs.
        load = partial(load_dataset, seed=analysis.seed, cache=config.cache, progress=progress)
        data = load_tuning_data(
            load, dataset, images, split, classes, limit, holdout, holdout_images, holdout_split
        )
        for each in data.datasets:
            checks.validate_labels(each)
        analysis.read_class_weights(data.holdout or data.training)
        [unresolved], source_notices = load_vocabularies([vocabulary], session)
        initial, notices = resolve_vocabulary(
            unresolved,
            data.combined,
            decode_options,
            tuning=True,
            max_detections=analysis.max_detections,
            session=session,
        )
        templates = validate_texts(templates, "template")
        phrases = {} if candidates is None else read_candidates(candidates, data.training)
        validate_prompt_search(initial, is_requested=bool(phrases or templates or words_only))

        # Validate and lock the outputs.
        inputs: list[object] = [
            vocabulary,
            *list_example_images(unresolved),
            candidates,
            analysis.class_weights,
        ]
        inputs += chain.from_iterable((each.source, *each.iter_input_files()) for each in data.datasets)
        output = stack.enter_context(
            open_tuning_output(
                out, report, data.holdout or data.training, initial, inputs=inputs, overwrite=overwrite
            )
        )

        # Validate the model, the split and the prompts, then encode the images.
        if not session.info.regions:
            raise make_no_regions_error(session.info)
        start = drop_second_stage(initial, decode_options)
        make_queries(start, session.cache)  # raises if `start` was tuned for another model
        runner = DatasetRunner.from_dataset(session, data.combined, start.get_decode_options().tiles)
        image_split = split_images(data, runner.lookup.keys, analysis.group_by, analysis.seed)
        space = None if start.learned else make_search_space(start, phrases, templates, session.cache)
        training_runner, holdout_runner = encode_images(runner, data, image_split, start, checks)

        # Fit on the training images, and compare on the held-out images.
        fit_config = FitConfig(
            initial=start,
            name=output.name,
            search_space=space,
            words_only=words_only,
            effort="quick" if words_only else tuning_options.effort,
            target=target,
            fixed_options=decode_options,
            seed=analysis.seed,
            max_detections=analysis.max_detections,
        )
        training_clusters = image_split.clusters[~image_split.held_out]
        fit = fit_vocabulary(fit_config, training_runner, training_clusters, output.save_interim)
        runs = predict_runs(holdout_runner, [initial, fit.vocabulary])
        notices += checks.notices + image_split.notices + make_leak_notices(initial, holdout_runner)
        notices += make_training_notices(initial, training_runner) + source_notices
        protocol = describe_model(session.info) | describe_inputs(data.training, checks, classes, limit)
        result = build_holdout_report(holdout_runner.dataset, runs, image_split, analysis, protocol, notices)

        # Refit on all images if requested, and save.
        if refit and fit_config.effort != "quick":
            output.save_interim(fit.vocabulary, "the fit without the held-out images")
        final = fit_vocabulary(fit_config, runner, image_split.clusters) if refit else fit
        call = result.comparisons[0].call
        summary = TuningSummary(
            **fit.summary,
            effort=fit_config.effort,
            operating_point=measure_operating_point(fit, fit_config, holdout_runner.dataset, runs[1].results),
            helped=has_kept_stage(fit.summary) and call == "better",
            dataset=data.training.source,
            split=data.training.split,
            annotations_hash=data.training.digest,
            group_by=analysis.group_by,
            holdout=data.holdout_source,
            held_out=list(holdout_runner.dataset.file_names),
            refit=final.summary if refit else None,
            vocabulary=str(out),
            vocabulary_hash=final.vocabulary.hash,
        )
        notices = [*result.notices, *make_outcome_notices(summary, call, initial)]
        result = replace(result, tuning=summary, notices=notices)
        output.save_result(final.vocabulary, holdout_runner.dataset, runs, result)
    return result
