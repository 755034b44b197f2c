"""Comparing vocabularies, and other detectors' results, on a labelled data set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

from owlbench._internal.files import StrPath
from owlbench._internal.text import quote_value
from owlbench._internal.validation import partition_options
from owlbench.errors import InvalidInputError
from owlbench.options import DecodeOptions, Options, validate_options
from owlbench.vocabulary import Vocabulary, VocabularySource
from owlbench_eval.datasets import Dataset, load_dataset
from owlbench_eval.inference import DatasetRunner, convert_to_results
from owlbench_eval.integrity import IntegrityChecks, PerFileOption
from owlbench_eval.leakage import make_leak_notices
from owlbench_eval.outputs.guards import list_example_images
from owlbench_eval.progress import Progress, hide_progress
from owlbench_eval.provenance import describe_inputs, describe_model
from owlbench_eval.report import (
    AnalysisOptions,
    Report,
    Run,
    validate_run_names,
)
from owlbench_eval.report.directory import ReportDirectory, open_report_directory
from owlbench_eval.resolving import load_vocabularies, name_runs, resolve_vocabulary
from owlbench_eval.session import EncoderConfig, Session


def evaluate(
    dataset: StrPath | Dataset,
    vocabularies: VocabularySource | Sequence[VocabularySource] | None = None,
    *more: VocabularySource,
    vocabulary: VocabularySource | Sequence[VocabularySource] | None = None,
    results: StrPath | Sequence[StrPath] | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    images: StrPath | None = None,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    limit: int | None = None,
    only_result_images: bool = False,
    all_images: bool = False,
    allow_model_labels: bool = False,
    box_format: PerFileOption = None,
    class_ids: PerFileOption = None,
    image_ids: PerFileOption = None,
    label_box_format: str | None = None,
    progress: Progress = hide_progress,
    **options: Any,
) -> Report:
    """Score each vocabulary, then each results file, on `dataset`; the first run is the baseline.

    `vocabulary`, the flag's name, is an alias of `vocabularies`; the default is `photo`.
    With `out`, the report, the detections and the resolved vocabularies are saved in that directory.
    `model` may be an open `Detector` or `Client`, and `server` an open `Client`; they stay open.
    """
    config, decode_options, analysis = parse_options(options)
    checks = IntegrityChecks(
        analysis.seed,
        allow_model_labels,
        only_result_images,
        all_images,
        box_format,
        class_ids,
        image_ids,
        label_box_format,
    )
    sources = [*_make_list(vocabularies), *more, *_make_list(vocabulary)] or ["photo"]
    paths = _make_list(results)
    with ExitStack() as stack:
        session = stack.enter_context(Session(config, progress))

        # Load and validate the inputs.
        unresolved, source_notices = load_vocabularies(sources, session)
        unresolved, result_names = name_runs(unresolved, sources, paths)
        result_paths = dict(zip(result_names, paths, strict=True))
        validate_run_names([*(each.name for each in unresolved), *result_names])
        data = load_dataset(
            dataset,
            images=images,
            split=split,
            classes=classes,
            limit=limit,
            seed=analysis.seed,
            cache=config.cache,
            progress=progress,
        )
        data = checks.select_scored_images(data, paths, analysis)
        resolve = partial(resolve_vocabulary, max_detections=analysis.max_detections, session=session)
        resolved, notices = zip(*(resolve(each, data, decode_options) for each in unresolved), strict=True)
        checks.notices.extend(chain(*notices))
        result_runs = [Run(name, checks.read_results(path, data)) for name, path in result_paths.items()]

        # Validate and lock the output directory.
        output = None
        if out is not None:
            inputs = chain(
                sources, list_example_images(*unresolved), [analysis.class_weights], data.iter_input_files()
            )
            output = stack.enter_context(
                open_report_directory(
                    out, data, vocabularies=resolved, results=result_paths, inputs=inputs, overwrite=overwrite
                )
            )

        # Run the model.
        model_runs = _predict_runs(session, data, resolved, checks.notices)
        checks.notices.extend(source_notices)

        # Score and save the runs one at a time, then save the report.
        from owlbench_eval.report import build_report  # imports numba, so only once the input is valid

        runs = _save_runs(chain(model_runs, result_runs), data, checks, output)
        scored_runs = progress(runs, len(resolved) + len(result_runs), "Scoring")
        protocol = describe_model(session.info) | describe_inputs(data, checks, classes, limit, result_paths)
        report = build_report(data, scored_runs, analysis, protocol, checks.notices)
        if output:
            output.save_report(report)
    return report


def _predict_runs(
    session: Session, dataset: Dataset, vocabularies: Sequence[Vocabulary], notices: list[str]
) -> Iterator[Run]:
    """Predict with every vocabulary now, and append any leak notices to `notices`.

    The iterator converts each run's batches to `Results`, which are twice as large, only when it is reached.
    """
    if len(vocabularies) > 1 and session.info.regions:
        _validate_prompts(session, vocabularies)
    batches_by_name = {}
    for tiles in dict.fromkeys(each.get_decode_options().tiles for each in vocabularies):
        group = [each for each in vocabularies if each.get_decode_options().tiles == tiles]
        runner = DatasetRunner.from_dataset(session, dataset, tiles)
        notices += [notice for each in group for notice in make_leak_notices(each, runner)]
        for each, batches in zip(group, runner.predict(group, session.progress), strict=True):
            batches_by_name[each.name] = batches
    return (Run(each.name, convert_to_results(batches_by_name.pop(each.name)), each) for each in vocabularies)


def _validate_prompts(session: Session, vocabularies: Sequence[Vocabulary]) -> None:
    """Embed every vocabulary's texts into the cache. Raises one error for all that the model rejects."""
    from owlbench_server.postprocessing.queries import list_query_texts  # imports torch

    message_parts: list[str] = []
    for vocabulary in vocabularies:
        texts = list_query_texts(vocabulary, session.info)
        try:
            session.cache.embed_texts(texts)
        except InvalidInputError as error:
            separator = "\n" if message_parts else ""
            message_parts += [f"{separator}in the vocabulary {quote_value(vocabulary.name)}, ", *error.args]
    if message_parts:
        raise InvalidInputError(*message_parts)


def _save_runs(
    runs: Iterable[Run], dataset: Dataset, checks: IntegrityChecks, output: ReportDirectory | None
) -> Iterator[Run]:
    """Yield each run after saving it to `output`. Raises if the labels are that run's detections."""
    for run in runs:
        checks.validate_run(dataset, run)
        if output:
            output.save_run(dataset, run)
        yield run


def _make_list(value: object) -> list[Any]:
    """Return a list or tuple as a list, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_options(options: Mapping[str, Any]) -> tuple[EncoderConfig, Options, AnalysisOptions]:
    """Return the model, decode and analysis keywords, validated. `threshold` belongs to the last two."""
    model, decode, analysis = partition_options(options, EncoderConfig, DecodeOptions, AnalysisOptions)
    return EncoderConfig(**model), validate_options(decode), AnalysisOptions(**analysis)
