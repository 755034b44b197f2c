"""Held-out AP of `tune` by effort. Run `python -m benchmarks.studies.second_stage [--effort E] [SET...]`.

Prints a row for each data set and seed. The exit status says whether none lost over 1 AP against `quick`.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import DATA_DIRECTORY
from owlbench_eval import tune

DOMAINS = ("domains/aquarium", "domains/cards", "domains/potholes", "domains/thermal", "chess", "blood-cells")
VOC = DATA_DIRECTORY / "three-formats"
TUNE_ARGUMENTS: dict[str, dict[str, Any]] = {
    Path(name).name: {"dataset": DATA_DIRECTORY / name / "train", "holdout": DATA_DIRECTORY / name / "test"}
    for name in DOMAINS
} | {
    "coco": {"dataset": DATA_DIRECTORY / "coco-500", "limit": 250, "holdout": 0.6},
    "voc": {"dataset": VOC / "coco", "images": VOC / "images", "holdout": 0.5},
}


def measure_ap(name: str, effort: Any, seed: int, out_directory: Path) -> tuple[float, str]:
    """Return the held-out AP × 100, and the outcome of the last stage."""
    out = out_directory / f"{name}-{effort}-{seed}.yaml"
    report = tune(**TUNE_ARGUMENTS[name], out=out, effort=effort, seed=seed, report=out.with_suffix(""))
    assert report.tuning
    stage = report.tuning["stages"][-1]
    outcome = (
        f"{'kept' if stage['kept'] else 'left out'}: {stage['setting']}, to {(stage['AP'] or 0) * 100:.1f}"
    )
    return (report.runs[1].metrics["AP"] or 0) * 100, outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", choices=TUNE_ARGUMENTS, help="default: the six domains")
    parser.add_argument("--effort", choices=("normal", "thorough"), default="normal")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="keep the vocabularies and reports in this directory")
    arguments, rows = parser.parse_args(), []
    print(f"| Set | Seed | quick | {arguments.effort} | Second stage |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.out or Path(temporary_directory)
        for seed in arguments.seeds:
            for name in arguments.sets or [Path(name).name for name in DOMAINS]:
                quick_ap, _ = measure_ap(name, "quick", seed, directory)
                ap, outcome = measure_ap(name, arguments.effort, seed, directory)
                print(f"| {name} | {seed} | {quick_ap:.1f} | {ap:.1f} | {outcome} |", flush=True)
                rows.append((quick_ap, ap))
    print("| Mean | | {:.1f} | {:.1f} | |".format(*map(statistics.mean, zip(*rows, strict=True))))
    return int(any(ap < quick_ap - 1 for quick_ap, ap in rows))


if __name__ == "__main__":
    sys.exit(main())
