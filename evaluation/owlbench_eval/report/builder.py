"""Construction of a report from runs."""

from collections.abc import Iterable, Sequence

from owlbench._internal.text import format_count
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.model import Dataset
from owlbench_eval.report.analysis import AnalysisOptions
from owlbench_eval.report.comparison import compare_runs, finalize_comparisons
from owlbench_eval.report.document import Report
from owlbench_eval.report.examples import select_disagreement_examples, select_error_examples
from owlbench_eval.report.limit_notices import get_max_detections_notices, get_top_k_notices
from owlbench_eval.report.protocol import build_report_protocol, build_run_protocol
from owlbench_eval.report.run_evaluation import ReportContext, RunEvaluation, evaluate_run
from owlbench_eval.report.runs import Run, validate_run_names
from owlbench_eval.report.schema import ReportProtocol

_MIN_RELIABLE_CLUSTER_COUNT = 30


def build_report(
    dataset: Dataset,
    runs: Iterable[Run],
    analysis: AnalysisOptions,
    protocol: ReportProtocol | None = None,
    notices: Sequence[str] = (),
) -> Report:
    """Evaluate each run, and compare it with the first. Only one run's detections are in memory at a time.

    `protocol` has the keys that only the caller knows, such as the model. Raises `InvalidInputError` if
    `runs` is empty or two run names collide.
    """
    context = ReportContext.from_dataset(dataset, analysis)
    baseline: RunEvaluation | None = None
    reports, protocols, comparisons, examples = [], [], [], []
    limit_notices = get_max_detections_notices(dataset, analysis.max_detections)
    for run in runs:
        limit_notices += get_top_k_notices(dataset, run, analysis.max_detections)
        protocols.append(build_run_protocol(run, context))
        validate_run_names(entry["name"] for entry in protocols)
        evaluation = evaluate_run(run, context)
        reports.append(evaluation.report)
        if baseline:
            comparisons.append(compare_runs(baseline, evaluation))
            examples += select_disagreement_examples(dataset, baseline, evaluation)
        baseline = baseline or evaluation
        del run, evaluation  # frees the detections before the next run is generated
    if not baseline:
        raise InvalidInputError("the report has no runs; give at least one vocabulary or results file")
    return Report(
        protocol=build_report_protocol(context, protocols, protocol or {}),
        runs=reports,
        comparisons=finalize_comparisons(comparisons),
        notices=[
            *dict.fromkeys([*dataset.notices, *notices]),
            *limit_notices,
            *_get_sample_size_notices(analysis, int(baseline.served.cluster_counts[-1])),
        ],
        examples=examples if comparisons else select_error_examples(dataset, baseline),
    )


def _get_sample_size_notices(analysis: AnalysisOptions, cluster_count: int) -> list[str]:
    if not analysis.resamples or not 0 < cluster_count < _MIN_RELIABLE_CLUSTER_COUNT:
        return []
    clusters = format_count(cluster_count, "labelled group" if analysis.group_by else "labelled image")
    return [
        f"With only {clusters}, "
        + ("the intervals are rough." if cluster_count > 1 else "there can be no interval.")
    ]
