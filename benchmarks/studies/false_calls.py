"""False positive rate and power of the significance calls, by data set shape.

`python -m benchmarks.studies.false_calls [TRIALS] [SEED]`
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.studies.simulation import SimulatedDataset, generate_dataset, simulate_detections
from owlbench.options import DecodeOptions
from owlbench_eval import metrics, statistics
from owlbench_eval.datasets import Results
from owlbench_eval.metrics.accumulation import convert_nan_to_none
from owlbench_eval.report import AnalysisOptions
from owlbench_eval.report.comparison import compare_served_metrics, finalize_comparisons
from owlbench_eval.report.run_evaluation import ReportContext, bootstrap_ap, bootstrap_served_metrics
from owlbench_eval.report.schema import Comparison, Difference

SKILL_GAIN = 0.8  # about 10 AP
_RESAMPLE_COUNT = 200
_FALSE_DETECTIONS_PER_IMAGE = 3
_DIFFERENT_CALLS = ("better", "worse", "mixed")


@dataclass(frozen=True)
class Shape:
    cluster_count: int  # images, or groups of `frames_per_cluster` images
    clusters_per_class: tuple[int, ...]
    frames_per_cluster: int = 1
    first_class_objects: float = 2  # mean per image; 2 for every other class
    first_class_quality_offset: float = 0
    first_class_is_shared: bool = False  # all runs have the same detections of it
    note: str = ""


SHAPES = (
    Shape(20, (20,)),
    Shape(100, (100,)),
    Shape(100, (100, 1)),
    Shape(100, (100, 2)),
    Shape(100, (100, 60, 30, 3)),
    Shape(20, (15, 8, 3)),
    Shape(20, (12, 8, 5, 4, 3, 2, 2, 1, 1, 1)),
    Shape(50, (20,) * 10),
    Shape(500, (250, 120, 60, 30, 15, 8, 4, 3, 2, 1)),
    Shape(20, (20,), first_class_objects=40, note="40 objects an image"),
    Shape(20, (20, 1), first_class_objects=40, note="40 objects an image in the first class"),
    Shape(50, (50, 6), first_class_quality_offset=-4, note="the first class is hardly found"),
    Shape(50, (50, 2), first_class_is_shared=True, note="the runs differ in the rare class only"),
    Shape(10, (10,), frames_per_cluster=10, note="groups of 10 frames"),
    Shape(20, (20, 10, 2), frames_per_cluster=5, note="groups of 5 frames"),
    Shape(50, (50, 2, 1, 1, 1, 1, 1), first_class_quality_offset=-4, note="the first class is hardly found"),
)


def generate_shaped_dataset(rng: np.random.Generator, shape: Shape) -> SimulatedDataset:
    """Generate a data set of `shape`. The frames of a cluster share their objects and quality offsets."""
    class_count, frame_count = len(shape.clusters_per_class), shape.frames_per_cluster
    clusters = np.concatenate([rng.permutation(shape.cluster_count)[:n] for n in shape.clusters_per_class])
    classes = np.repeat(np.arange(class_count), shape.clusters_per_class)
    object_counts = rng.geometric(1 / np.where(classes == 0, shape.first_class_objects, 2))
    quality_offsets = rng.normal(0, 0.8, len(classes)) + shape.first_class_quality_offset * (classes == 0)
    clusters, classes, quality_offsets = (
        column.repeat(object_counts * frame_count) for column in (clusters, classes, quality_offsets)
    )
    images = clusters * frame_count + np.arange(len(clusters)) % frame_count
    groups = np.arange(shape.cluster_count).repeat(frame_count)
    return generate_dataset(
        rng, images.astype(np.int32), classes.astype(np.int32), quality_offsets, groups, class_count
    )


def simulate_correlated_detections(
    rng: np.random.Generator, simulated: SimulatedDataset, shape: Shape, skill: float
) -> Results:
    """Simulate a detector whose skill varies by cluster and class, which correlates its errors."""
    truth = simulated.dataset.truth
    offsets = rng.normal(0, 0.3, (shape.cluster_count, 1))
    offsets = offsets + rng.normal(0, 0.3, (shape.cluster_count, len(shape.clusters_per_class)))
    quality_offsets = (
        simulated.quality_offsets + offsets[truth.images // shape.frames_per_cluster, truth.classes]
    )
    detections_per_image = (
        3 * len(truth.images) // len(simulated.false_logit_offsets) + 1 + _FALSE_DETECTIONS_PER_IMAGE
    )
    return simulate_detections(
        rng, replace(simulated, quality_offsets=quality_offsets), detections_per_image, skill
    )


def simulate_comparisons(shape: Shape, skill: float, trial_count: int, seed: int) -> Iterator[Comparison]:
    """Yield, for each trial's new images, a detector of `skill` compared with one of skill 0."""
    for trial in range(trial_count):
        rng = np.random.default_rng([seed, trial])
        simulated = generate_shaped_dataset(rng, shape)
        baseline, candidate = (
            simulate_correlated_detections(rng, simulated, shape, each) for each in (0, skill)
        )
        if shape.first_class_is_shared:
            columns = zip(vars(baseline).values(), vars(candidate).values(), strict=True)
            candidate = Results(
                *(np.concatenate([a[baseline.classes == 0], b[candidate.classes > 0]]) for a, b in columns)
            )
        group_by = "folder" if shape.frames_per_cluster > 1 else None
        context = ReportContext.from_dataset(
            simulated.dataset, AnalysisOptions(seed=trial, resamples=_RESAMPLE_COUNT, group_by=group_by)
        )
        yield _compare_runs(context, baseline, candidate)


def _compare_runs(context: ReportContext, baseline: Results, candidate: Results) -> Comparison:
    """Return a report's overall calls, without the cost of its sizes, classes and error diagnosis."""
    thresholds = np.full(len(context.dataset.class_ids), DecodeOptions.threshold)
    ap_samples, served = [], []
    for results in baseline, candidate:
        matches = metrics.match(context.dataset, results)
        means, _ = bootstrap_ap(matches, metrics.summarize(matches), context, by_size=False)
        ap_samples.append(means.samples[0])
        served.append(bootstrap_served_metrics(matches, thresholds, context, means))
    estimates = statistics.estimate_class_mean(ap_samples[1].subtract(ap_samples[0]))
    ap = Difference(*(convert_nan_to_none(column)[0] for column in vars(estimates).values()))
    return finalize_comparisons([Comparison("baseline", "candidate", ap, **compare_served_metrics(*served))])[
        0
    ]


def main(trial_count: int = 500, seed: int = 2031) -> None:
    gain_trial_count = trial_count // 5
    print(f"{trial_count:,} trials with equal detectors and {gain_trial_count:,} with a gain, seed {seed}\n")
    print("| Images | Images or groups per class | AP called | AP or served called | Gain found in AP |")
    print("| --- | --- | --- | --- | --- |")
    for shape in SHAPES:
        equal = list(simulate_comparisons(shape, 0, trial_count, seed))
        outcomes = (
            [comparison.call in _DIFFERENT_CALLS for comparison in equal],
            [comparison.overall_call in _DIFFERENT_CALLS for comparison in equal],
            [
                each.call == "better"
                for each in simulate_comparisons(shape, SKILL_GAIN, gain_trial_count, seed)
            ],
        )
        classes = ", ".join(map(str, shape.clusters_per_class)) + (f"; {shape.note}" if shape.note else "")
        rates = " | ".join(f"{np.mean(outcome):.1%}" for outcome in outcomes)
        print(f"| {shape.cluster_count * shape.frames_per_cluster} | {classes} | {rates} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
