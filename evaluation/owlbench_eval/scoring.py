"""Scoring any detector's results files. It needs no model, and loads no torch."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain
from os import PathLike, fspath
from typing import Any

from owlbench._internal.files import StrPath
from owlbench._internal.validation import partition_options
from owlbench_eval.datasets import Dataset, load_dataset
from owlbench_eval.integrity import IntegrityChecks, PerFileOption
from owlbench_eval.progress import Progress, hide_progress
from owlbench_eval.provenance import describe_inputs
from owlbench_eval.report import (
    AnalysisOptions,
    Report,
    Run,
    build_report,
    name_results_files,
    validate_run_names,
)
from owlbench_eval.report.directory import open_report_directory


def score(
    dataset: StrPath | Dataset,
    results: StrPath | Sequence[StrPath],
    *more: StrPath,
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
    cache: StrPath | None = None,
    progress: Progress = hide_progress,
    **options: Any,
) -> Report:
    """Score results files on `dataset`; the first is the baseline. With `out`, save the report there.

    `box_format`, `class_ids` and `image_ids` say how to read the results, with one value for each file;
    `label_box_format` how to read the labels. The images are needed only for the examples in the HTML report.
    """
    analysis = AnalysisOptions(**partition_options(options, AnalysisOptions)[0])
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
    paths = [results, *more] if isinstance(results, str | PathLike) else [*results, *more]
    names = name_results_files(paths)
    validate_run_names(names)
    result_paths = {name: fspath(path) for name, path in zip(names, paths, strict=True)}
    data = load_dataset(
        dataset,
        images=images,
        split=split,
        classes=classes,
        limit=limit,
        seed=analysis.seed,
        need_images=False,
        cache=cache,
        progress=progress,
    )
    data = checks.select_scored_images(data, paths, analysis)
    inputs = chain([analysis.class_weights], data.iter_input_files())
    with (
        nullcontext()
        if out is None
        else open_report_directory(
            out, data, results=result_paths, copy_results=False, inputs=inputs, overwrite=overwrite
        ) as output
    ):
        runs = (Run(name, checks.read_results(path, data)) for name, path in result_paths.items())
        protocol = describe_inputs(data, checks, classes, limit, result_paths)
        report = build_report(data, progress(runs, len(names), "Scoring"), analysis, protocol, checks.notices)
        if output:
            output.save_report(report)
    return report
