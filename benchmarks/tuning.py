"""The wall time of an `owlbench tune` process with a warm embedding cache, against its time limit."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import DATA_DIRECTORY, BenchmarkResult, make_process_runner, measure_seconds


def run_benchmark() -> Iterator[BenchmarkResult]:
    owlbench = (sys.executable, "-m", "owlbench_cli")
    cells, chess = DATA_DIRECTORY / "blood-cells", DATA_DIRECTORY / "chess"
    with tempfile.TemporaryDirectory() as directory:
        tune_command = (*owlbench, "tune", "--effort", "quick", "--out", Path(directory, "tuned.yaml"))
        for description, training, holdout, time_limit_seconds in (
            ("30 images of 3 classes, 30 more held out", cells / "train", cells / "test", 10),
            ("29 images of 13 classes, 29 more held out", chess / "train", chess / "test", 10),
            ("500 images of 80 classes, 150 of them held out", DATA_DIRECTORY / "coco-500", 0.3, 60),
        ):
            make_process_runner(
                *tune_command, training, "--holdout", holdout, "--words-only"
            )()  # caches regions and prompts
            seconds = measure_seconds(make_process_runner(*tune_command, training, "--holdout", holdout))
            yield BenchmarkResult(
                f"`tune --effort quick` on {description}",
                seconds,
                "the time allowed",
                time_limit_seconds,
                max_slowdown=1,
            )
