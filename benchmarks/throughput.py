"""Throughput from JPEG bytes to detections, in seconds per image."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from itertools import batched
from multiprocessing import get_context
from unittest.mock import patch

from benchmarks import baselines, inputs
from benchmarks.harness import BenchmarkResult, measure_medians
from owlbench import Client, InvalidInputError
from owlbench_server import Detector

IMAGE_COUNT, BASELINE_IMAGE_COUNT = 32, 8


@cache
def _get_tuned_baseline(compiled: bool) -> Callable:
    return baselines.make_tuned_baseline(inputs.read_coco_names(), compiled=compiled)


def _run_tuned_baseline(jpegs: list[bytes], compiled: bool, batch_size: int) -> None:
    for jpeg_batch in batched(jpegs, batch_size):
        _get_tuned_baseline(compiled)(jpeg_batch)


def run_benchmark() -> Iterator[BenchmarkResult]:
    class_names, jpegs = (
        inputs.read_coco_names(),
        [path.read_bytes() for path in inputs.list_images(IMAGE_COUNT)],
    )
    with (
        Detector() as detector,
        ExitStack() as stack,
        inputs.run_server() as address,
        Client(address) as client,
        # transformers runs in a subprocess, with torch's default OpenMP spin count.
        patch.dict(os.environ, GOMP_SPINCOUNT="300000"),
        ProcessPoolExecutor(1, get_context("spawn")) as process_pool,
    ):
        int8_runs = []
        with suppress(InvalidInputError):  # int8 needs a CPU with VNNI
            int8_detector = stack.enter_context(Detector(precision="int8"))
            int8_runs.append(lambda: list(int8_detector.detect_many(jpegs, class_names)))
        run_tower = baselines.make_tower_baseline(detector.info.precision, throughput_mode=True)

        def run_client(start: int) -> None:
            with Client(address) as thread_client:
                for jpeg in jpegs[start::8]:
                    thread_client.detect(jpeg, class_names)

        def run_eight_clients() -> None:
            with ThreadPoolExecutor(8) as thread_pool:
                list(thread_pool.map(run_client, range(8)))

        def make_baseline_runner(compiled: bool, batch_size: int) -> Callable[[], object]:
            return lambda: process_pool.submit(
                _run_tuned_baseline, jpegs[:BASELINE_IMAGE_COUNT], compiled, batch_size
            ).result()

        durations = measure_medians(
            run_eight_clients,
            lambda: run_tower(IMAGE_COUNT),
            lambda: list(client.detect_many(jpegs, class_names)),
            lambda: list(detector.detect_many(jpegs, class_names)),
            make_baseline_runner(False, 1),
            make_baseline_runner(False, 4),
            make_baseline_runner(True, 1),
            *int8_runs,
        )
    concurrent_seconds, tower_seconds, remote_seconds, local_seconds = (
        seconds / IMAGE_COUNT for seconds in durations[:4]
    )
    eager_seconds, batch_seconds, compiled_seconds = (
        seconds / BASELINE_IMAGE_COUNT for seconds in durations[4:7]
    )
    yield BenchmarkResult(
        "gRPC, 8 clients", concurrent_seconds, "bare tower, streams", tower_seconds, min_speedup=0.9
    )
    yield BenchmarkResult("`Client.detect_many`", remote_seconds, "bare tower, streams", tower_seconds)
    yield BenchmarkResult(
        "`Detector.detect_many`", local_seconds, "tuned transformers", eager_seconds, min_speedup=1.75
    )
    yield BenchmarkResult(
        "`Detector.detect_many`", local_seconds, "tuned transformers, batches of 4", batch_seconds
    )
    yield BenchmarkResult(
        "`Detector.detect_many`", local_seconds, "tuned transformers, compiled", compiled_seconds
    )
    if int8_runs:
        yield BenchmarkResult(
            "`Detector.detect_many`, int8",
            durations[7] / IMAGE_COUNT,
            "default precision",
            local_seconds,
            min_speedup=1.25,
        )
