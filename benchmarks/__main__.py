"""`python -m benchmarks [NAME...]` prints one Markdown table. Each benchmark runs in a subprocess."""

import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import BenchmarkResult

SUPPORT_MODULES = {"__main__", "harness", "baselines", "inputs", "studies"}


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _format_row(row: BenchmarkResult) -> str:
    ratio = row.baseline_seconds / row.seconds
    if row.max_slowdown or (ratio < 1 and not row.min_speedup):
        result = f"{1 / ratio:.2f}× the time"
    else:
        result = f"{ratio:,.0f}× as fast" if ratio >= 100 else f"{ratio:.2f}× as fast"
    target = (
        f"≥ {row.min_speedup:,g}×"
        if row.min_speedup
        else f"≤ {row.max_slowdown:g}×"
        if row.max_slowdown
        else ""
    )
    if ratio < (row.min_speedup or 1 / (row.max_slowdown or float("inf"))):
        target += ", missed"
    cells = (
        row.description,
        _format_seconds(row.seconds),
        row.baseline,
        _format_seconds(row.baseline_seconds),
        result,
        target,
    )
    return f"| {' | '.join(cells)} |"


def main(arguments: list[str]) -> None:
    os.environ.update(
        OPENVINO_TELEMETRY_OPTOUT="1", RAY_USAGE_STATS_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1"
    )
    if arguments[:1] == ["--rows"]:
        for row in import_module(f"benchmarks.{arguments[1]}").run_benchmark():
            print(_format_row(row), flush=True)
        return
    module_names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    print("| Work | Time | Baseline | Its time | Ratio | Target |\n" + "| --- " * 6 + "|", flush=True)
    for name in arguments or [name for name in module_names if name not in SUPPORT_MODULES]:
        subprocess.run([sys.executable, "-m", "benchmarks", "--rows", name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
