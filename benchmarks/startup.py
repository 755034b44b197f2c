"""The wall-clock time of commands, from process start to the first result."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median
from unittest.mock import patch

from benchmarks import inputs
from benchmarks.harness import BenchmarkResult, make_process_runner, measure_medians, measure_seconds
from owlbench import Client
from owlbench_server import DEFAULT_MODEL

TRANSFORMERS_SCRIPT = f"""
import sys, torch, transformers, PIL.Image
processor = transformers.OwlViTProcessor.from_pretrained("{DEFAULT_MODEL}", local_files_only=True)
model = transformers.OwlViTForObjectDetection.from_pretrained("{DEFAULT_MODEL}", local_files_only=True)
with torch.inference_mode():
    model(**processor(text=[["a photo of a cat"]], images=PIL.Image.open(sys.argv[1]), return_tensors="pt"))
"""


def _measure_server_startup() -> float:
    start = time.perf_counter()
    with inputs.run_server():
        return time.perf_counter() - start


def run_benchmark() -> Iterator[BenchmarkResult]:
    [image_path] = inputs.list_images(1)
    detect_command = (inputs.EXECUTABLE, "detect", image_path, "-p", "cat")
    with inputs.run_server() as address, Client(address) as client:
        help_seconds, remote_seconds, call_seconds = measure_medians(
            make_process_runner(inputs.EXECUTABLE, "--help"),
            make_process_runner(*detect_command, "--server", address),
            lambda: client.detect(image_path, "cat"),
            rounds=7,
        )
    yield BenchmarkResult("`owlbench --help`", help_seconds, "limit", 0.3, max_slowdown=1)
    yield BenchmarkResult(
        "`owlbench detect --server`, beyond the call",
        remote_seconds - call_seconds,
        "limit",
        0.5,
        max_slowdown=1,
    )
    local_seconds, baseline_seconds = measure_medians(
        make_process_runner(*detect_command),
        make_process_runner(sys.executable, "-c", TRANSFORMERS_SCRIPT, image_path),
        rounds=3,
    )
    baseline = "transformers: import, load, 1 image"
    yield BenchmarkResult("`owlbench detect`, 1 image, in process", local_seconds, baseline, baseline_seconds)
    yield BenchmarkResult(
        "`owlbench serve`, second start",
        median(_measure_server_startup() for _ in range(3)),
        baseline,
        baseline_seconds,
        min_speedup=1,
    )
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        patch.dict(os.environ, OWLBENCH_CACHE=cache_directory),
    ):
        yield BenchmarkResult(
            "`owlbench serve`, first start (converts the model)",
            _measure_server_startup(),
            baseline,
            baseline_seconds,
        )
        run_demo = make_process_runner(inputs.EXECUTABLE, "demo", "--out", f"{cache_directory}/tour")
        yield BenchmarkResult("`owlbench demo`", measure_seconds(run_demo), baseline, baseline_seconds)
