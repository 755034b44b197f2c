"""Coverage of the 95% intervals: `python -m benchmarks.studies.coverage [TRIALS] [IMAGES] [SEED]`.

Each trial draws new images, and scores a baseline, a worse detector and one as good as the baseline.
The true values are the same detectors' metrics on 100,000 images.
"""

import sys
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.studies.simulation import SimulatedDataset, generate_coco_like_dataset, simulate_detections
from owlbench_eval import metrics, statistics
from owlbench_eval.metrics.kernels import map_in_threads
from owlbench_eval.report import AnalysisOptions
from owlbench_eval.report.run_evaluation import ReportContext, bootstrap_ap
from owlbench_eval.statistics.significance import ALPHA, MIN_IMAGE_COUNT

_SKILL_LOSS = -0.3  # about 4 AP
_RESAMPLE_COUNT = 200


class Trial(NamedTuple):
    baseline: statistics.Estimates  # the baseline's six APs
    overall: statistics.Estimates  # the worse detector's differences from it
    classes: statistics.Estimates
    common: NDArray[np.bool_]  # (C,) in at least MIN_IMAGE_COUNT images
    equal_called: bool
    equal_flagged: bool


def _simulate_matches(rng: np.random.Generator, simulated: SimulatedDataset, skill: float) -> metrics.Matches:
    return metrics.match(simulated.dataset, simulate_detections(rng, simulated, 50, skill))


def _run_trial(image_count: int, study_seed: int, seed: int) -> Trial:
    rng = np.random.default_rng([study_seed, seed])
    simulated = generate_coco_like_dataset(rng, image_count)
    context = ReportContext.from_dataset(
        simulated.dataset, AnalysisOptions(seed=seed, resamples=_RESAMPLE_COUNT)
    )
    runs = [_simulate_matches(rng, simulated, skill) for skill in (0.0, _SKILL_LOSS, 0.0)]
    overall, classes = zip(*(bootstrap_ap(run, metrics.summarize(run), context) for run in runs), strict=True)
    image_counts = statistics.count_support(runs[0]).classes
    calls, _ = statistics.call_classes(classes[2].estimate_difference(classes[0]), image_counts)
    return Trial(
        baseline=overall[0].estimate_intervals(),
        overall=overall[1].estimate_difference(overall[0]),
        classes=classes[1].estimate_difference(classes[0]),
        common=image_counts >= MIN_IMAGE_COUNT,
        equal_called=overall[2].estimate_difference(overall[0]).p[0] < ALPHA,
        equal_flagged="better" in calls or "worse" in calls,
    )


def _is_covered(
    estimates: list[statistics.Estimates], truth: NDArray[np.float64] | float
) -> NDArray[np.bool_]:
    return np.array([(each.low <= truth) & (truth <= each.high) for each in estimates])


def main(trial_count: int = 300, image_count: int = 500, seed: int = 2027) -> None:
    rng = np.random.default_rng(0)
    simulated = generate_coco_like_dataset(rng, 100_000)
    baseline_summary, worse_summary = (
        metrics.summarize(_simulate_matches(rng, simulated, skill)) for skill in (0.0, _SKILL_LOSS)
    )
    trials = map_in_threads(partial(_run_trial, image_count, seed), range(trial_count))
    baseline, overall, classes, common, called, flagged = map(list, zip(*trials, strict=True))

    differences = _is_covered(
        overall, (worse_summary.overall - baseline_summary.overall)[: len(metrics.AP_METRICS)]
    )
    mean_ap = float(np.mean([each.value[0] for each in baseline]))
    events = {
        **{
            f"A difference in {name}: its interval covers the truth": covered
            for name, covered in zip(metrics.AP_METRICS, differences.T, strict=True)
        },
        f"A difference in the AP of a class that is in {MIN_IMAGE_COUNT} images or more": _is_covered(
            classes, (worse_summary.classes - baseline_summary.classes)[:, 0]
        )[np.array(common)],
        f"One run's AP: its interval covers the mean over the trials, {mean_ap:.3f}": _is_covered(
            baseline, mean_ap
        )[:, 0],
        f"One run's AP: its interval covers the truth, {baseline_summary.overall[0]:.3f}": _is_covered(
            baseline, baseline_summary.overall[0]
        )[:, 0],
        "Equal detectors: one is called better or worse": called,
        "Equal detectors: any class is flagged": flagged,
    }
    print(f"{trial_count:,} trials of {image_count:,} images\n\n| Event | Share |\n| --- | --- |")
    for event, outcomes in events.items():
        print(f"| {event} | {np.mean(outcomes):.1%} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
