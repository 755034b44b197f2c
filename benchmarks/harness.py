"""The result type, timers and data directory that all benchmarks share."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

DATA_DIRECTORY = Path(os.environ.get("OWLBENCH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@dataclass(frozen=True)
class BenchmarkResult:
    """One timing and its baseline, in seconds, with an optional target for their ratio."""

    description: str
    seconds: float
    baseline: str
    baseline_seconds: float
    min_speedup: float | None = None  # baseline ÷ ours, at least
    max_slowdown: float | None = None  # ours ÷ baseline, at most


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_medians(*functions: Callable[[], object], rounds: int = 5) -> list[float]:
    """Return the median seconds of each function over `rounds` rounds, after a warm-up round.

    The calls are interleaved, so that drift in machine speed affects all functions equally.
    """
    durations = [[measure_seconds(function) for function in functions] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*durations[1:], strict=True)]


def make_process_runner(*command: object) -> Callable[[], object]:
    """Return a function that runs `command` in a subprocess, and raises if it fails."""
    return lambda: subprocess.run([str(part) for part in command], check=True, capture_output=True)
