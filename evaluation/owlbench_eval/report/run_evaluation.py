"""Computation of one run's metrics and bootstrap samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Indices
from owlbench.options import DecodeOptions
from owlbench_eval import metrics, statistics
from owlbench_eval.datasets.model import Dataset
from owlbench_eval.metrics.accumulation import ImageWeights, convert_nan_to_none
from owlbench_eval.report.analysis import AnalysisOptions
from owlbench_eval.report.runs import Run
from owlbench_eval.report.schema import ClassReport, Confusion, ErrorKind, Interval, RunReport


@dataclass(frozen=True, eq=False)
class ReportContext:
    """The data set, options and resamples that all runs of a report share."""

    dataset: Dataset
    analysis: AnalysisOptions
    groups: Indices  # (I,)
    resample_weights: ImageWeights  # (I, B)
    class_weights: Floats | None  # (C,)

    @classmethod
    def from_dataset(cls, dataset: Dataset, analysis: AnalysisOptions) -> ReportContext:
        groups = dataset.group_images(analysis.group_by)
        resample_weights = statistics.draw_weights(groups, analysis.resamples, analysis.seed)
        return cls(dataset, analysis, groups, resample_weights, analysis.read_class_weights(dataset))


@dataclass(frozen=True, eq=False)
class BootstrapSamples:
    """K metrics, on the data set and on its B resamples."""

    value: Floats  # (K,)
    resampled: Floats  # (K, B)
    cluster_counts: Counts  # (K,)
    variance_inflation: float = 1.0
    max_cluster_count: float = np.inf  # an upper bound on `cluster_counts` in a paired difference

    def estimate_intervals(self) -> statistics.Estimates:
        return statistics.estimate_intervals(
            self.value,
            self.resampled,
            self.cluster_counts,
            floor=0,
            variance_inflation=self.variance_inflation,
        )

    def estimate_difference(self, other: BootstrapSamples) -> statistics.Estimates:
        """Return the estimates of the paired differences, `self` minus `other`."""
        value, resampled = self.value - other.value, self.resampled - other.resampled
        return statistics.estimate_intervals(
            value,
            resampled,
            np.minimum(np.minimum(self.cluster_counts, other.cluster_counts), self.max_cluster_count),
            variance_inflation=self.variance_inflation,
        )


@dataclass(frozen=True, eq=False)
class ClassMeanSamples:
    """The per-class samples of K metrics that are means over classes. The first is AP."""

    samples: list[statistics.ClassSamples]

    def estimate_intervals(self) -> statistics.Estimates:
        return statistics.Estimates.concatenate(map(statistics.estimate_class_mean, self.samples))

    def estimate_difference(self, other: ClassMeanSamples) -> statistics.Estimates:
        pairs = zip(self.samples, other.samples, strict=True)
        return statistics.Estimates.concatenate(
            statistics.estimate_class_mean(a.subtract(b)) for a, b in pairs
        )


@dataclass(frozen=True, eq=False)
class RunEvaluation:
    """A run's report, and the samples and detections that a comparison needs."""

    report: RunReport
    overall: ClassMeanSamples  # one for each key of `report.intervals`
    classes: BootstrapSamples
    served: BootstrapSamples  # in the order of SERVED_METRICS
    served_detections: metrics.Diagnosis  # at or above the serving thresholds


def get_serving_options(run: Run, analysis: AnalysisOptions) -> DecodeOptions:
    if run.vocabulary:
        return run.vocabulary.get_decode_options()
    return DecodeOptions().merge_options({"threshold": analysis.threshold})


def evaluate_run(run: Run, context: ReportContext) -> RunEvaluation:
    """Return all metrics of `run`, with their bootstrap samples and its served detections."""
    dataset, analysis = context.dataset, context.analysis
    options = get_serving_options(run, analysis)
    thresholds = np.array([options.get_threshold(name) for name in dataset.class_names])

    diagnosis = metrics.diagnose_errors(dataset, run.results, analysis.max_detections)
    counts, costs = metrics.compute_error_costs(dataset, diagnosis)
    served_detections = metrics.select_served_detections(diagnosis, thresholds)
    del diagnosis

    matches = metrics.match(dataset, run.results, analysis.max_detections)
    summary = metrics.summarize(matches)
    overall, classes = bootstrap_ap(matches, summary, context)
    serving, best = (
        metrics.compute_operating_points(matches, thresholds),
        metrics.find_best_thresholds(matches),
    )
    served = bootstrap_served_metrics(matches, thresholds, context, overall)
    voc = metrics.compute_voc_ap(dataset, run.results, matches, float(analysis.voc_iou))
    curves = metrics.compute_precision_curves(matches)

    overall_estimates, class_estimates = overall.estimate_intervals(), classes.estimate_intervals()
    columns = {
        **{
            name: summary.classes[:, metrics.COCO_METRICS.index(name)]
            for name in (*metrics.AP_METRICS, "AR100")
        },
        **_get_rate_columns(serving),
        "low": class_estimates.low,
        "high": class_estimates.high,
        "threshold": thresholds,
        "best_threshold": best.threshold,
        "best_F1": best.f1,
        "VOC_AP": voc.all_points,
        "VOC_AP11": voc.eleven_points,
    }
    class_rows = zip(
        dataset.class_names,
        statistics.count_support(matches).classes.tolist(),
        serving.objects.tolist(),
        dataset.federated.frequencies.tolist() if dataset.federated else [""] * len(curves),
        curves,
        convert_columns_to_rows(columns),
        strict=True,
    )
    totals = {
        **_get_rate_columns(serving.pool_classes()),
        **{name: metrics.compute_nan_mean(columns[name])[None] for name in ("VOC_AP", "VOC_AP11")},
        **({} if context.class_weights is None else {"weighted_AP": overall_estimates.value[-1:]}),
    }
    bounds = map(
        Interval,
        convert_nan_to_none(overall_estimates.low),
        convert_nan_to_none(overall_estimates.high),
        strict=False,
    )
    report = RunReport(
        name=run.name,
        metrics=summary.metrics,
        classes=[
            ClassReport(
                name,
                images=image_count,
                objects=object_count,
                frequency=frequency or None,
                prompts=_list_prompts(run, name),
                curve=_serialize_curve(curve),
                **row,
            )
            for name, image_count, object_count, frequency, curve, row in class_rows
        ],
        intervals=dict(
            zip((*metrics.AP_METRICS, *summary.frequency_ap, "weighted_AP"), bounds, strict=False)
        ),
        curve=_serialize_curve(metrics.compute_nan_mean(curves)),
        errors=list(
            map(ErrorKind, metrics.ERROR_KINDS, counts.tolist(), convert_nan_to_none(costs), strict=False)
        ),
        confusions=_list_confusions(dataset, served_detections),
        **convert_columns_to_rows(totals)[0],
    )
    return RunEvaluation(report, overall, classes, served, served_detections)


def convert_columns_to_rows(columns: dict[str, Floats]) -> list[dict[str, Any]]:
    """Transpose (K,) arrays by name into K dicts of keyword arguments, with None for NaN."""
    return [
        dict(zip(columns, row, strict=True))
        for row in zip(*map(convert_nan_to_none, columns.values()), strict=True)
    ]


def bootstrap_ap(
    matches: metrics.Matches, summary: metrics.Summary, context: ReportContext, *, by_size: bool = True
) -> tuple[ClassMeanSamples, BootstrapSamples]:
    """Return the samples of the means over classes, and those of per-class AP.

    The means are AP_METRICS, then any by class frequency, then weighted AP if there are weights.
    Without `by_size`, the size ranges are not resampled.
    """
    resampled = statistics.resample_ap(matches, context.resample_weights, by_size=by_size)
    support = statistics.count_support(matches, context.groups)
    means = [(column, np.ones(len(summary.classes))) for column in range(len(metrics.AP_METRICS))]
    means += [(0, mask.astype(np.float64)) for mask in matches.frequency_masks.values()]
    samples = [
        statistics.ClassSamples(
            values=summary.classes[:, column],
            resampled=resampled[column],
            cluster_counts=support.cluster_counts[index],
            object_counts=support.object_counts[index],
            effective_cluster_count=support.effective_counts[index],
            weights=weights,
        )
        for index, (column, weights) in enumerate(means)
    ]
    if context.class_weights is not None:
        samples.append(replace(samples[0], weights=context.class_weights))
    variance_inflation = statistics.get_variance_inflation(support.effective_counts[0])
    return ClassMeanSamples(samples), BootstrapSamples(
        summary.classes[:, 0], resampled[0], support.classes, variance_inflation
    )


def bootstrap_served_metrics(
    matches: metrics.Matches, thresholds: Floats, context: ReportContext, ap_samples: ClassMeanSamples
) -> BootstrapSamples:
    """Return the samples of SERVED_METRICS at the (C,) `thresholds`.

    They pool objects, so a few dense images dominate their variance. Their tests are therefore limited to the
    effective cluster count of `ap_samples`.
    """
    return BootstrapSamples(
        *statistics.resample_served_metrics(matches, thresholds, context.resample_weights, context.groups),
        max_cluster_count=ap_samples.samples[0].effective_cluster_count,
    )


def _get_rate_columns(points: metrics.OperatingPoints) -> dict[str, Floats]:
    return {"precision": points.precision, "recall": points.recall, "F1": points.f1}


def _serialize_curve(precisions: Floats) -> list[float]:
    return [] if np.isnan(precisions[0]) else precisions.round(4).tolist()


def _list_prompts(run: Run, name: str) -> list[str]:
    if not run.vocabulary or name not in run.vocabulary.classes:
        return []
    return [text for texts in run.vocabulary.prompts(name) for text in texts]


def _list_confusions(dataset: Dataset, served_detections: metrics.Diagnosis) -> list[Confusion]:
    cells, names = (
        metrics.count_confusions(dataset, served_detections),
        np.array([*dataset.class_names, None], object),
    )
    return list(
        map(Confusion, names[cells.labelled], names[cells.detected], cells.counts.tolist(), strict=False)
    )
