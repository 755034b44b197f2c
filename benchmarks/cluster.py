"""One Ray actor against an in-process detector. Ray runs in a loopback-only network namespace."""

import json
import subprocess
import sys
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.harness import BenchmarkResult, measure_seconds
from owlbench_eval.session import EncoderConfig
from tests.isolation import ISOLATION_PREFIX

SHORT_RUN_IMAGES, LONG_RUN_IMAGES = 48, 192


def _measure_seconds_per_image(config: EncoderConfig) -> float:
    """Return the marginal seconds per image. Subtracting a short run from a long one cancels start-up."""
    with config.open_model() as encoder:
        _, short_seconds, long_seconds = (
            measure_seconds(lambda count=count: list(encoder.embed_images(inputs.list_images(count))))
            for count in (2, SHORT_RUN_IMAGES, LONG_RUN_IMAGES)
        )
    return (long_seconds - short_seconds) / (LONG_RUN_IMAGES - SHORT_RUN_IMAGES)


def run_benchmark() -> Iterator[BenchmarkResult]:
    command = [*ISOLATION_PREFIX, sys.executable, "-m", "benchmarks.cluster"]
    ray_seconds = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    yield BenchmarkResult(
        "`--ray local`, one actor, per image",
        ray_seconds,
        "in process",
        _measure_seconds_per_image(EncoderConfig()),
        min_speedup=0.85,
    )


if __name__ == "__main__":
    print(_measure_seconds_per_image(EncoderConfig(ray="local")))
