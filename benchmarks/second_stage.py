"""The time to train a second stage, and what it adds to a `Detect` call."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import (
    DATA_DIRECTORY,
    BenchmarkResult,
    make_process_runner,
    measure_medians,
    measure_seconds,
)
from owlbench import Client, Vocabulary


def run_benchmark() -> Iterator[BenchmarkResult]:
    cells = DATA_DIRECTORY / "blood-cells"
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory, "tuned.yaml")
        command = ("tune", cells / "train", "--holdout", cells / "test", "--out", out, "--cache", directory)
        tune_seconds = measure_seconds(make_process_runner(sys.executable, "-m", "owlbench_cli", *command))
        tuned = Vocabulary.load(out)
        [load_seconds] = measure_medians(partial(Vocabulary.load, out))
    yield BenchmarkResult(
        "Loading a file with a second stage", load_seconds, "the time allowed", 0.3, max_slowdown=1
    )
    assert tuned.second_stage
    vocabularies = (tuned, replace(tuned, second_stage=None))
    with inputs.run_server() as address, Client(address) as client:
        yield BenchmarkResult(
            "`tune` on 30 images, 30 more held out, with an empty cache",
            tune_seconds,
            "the time allowed",
            240 if client.info.precision == "bfloat16" else 480,
            max_slowdown=1,
        )
        for description, jpegs in (
            ("VGA", cycle([path.read_bytes() for path in sorted((cells / "test").rglob("*.jpg"))[:7]])),
            ("12 megapixels", cycle([inputs.make_large_jpeg(inputs.list_images()[0])])),
        ):
            seconds, first_stage_seconds = measure_medians(
                *(
                    lambda each=each, jpegs=jpegs: client.detect(next(jpegs), vocabulary=each)
                    for each in vocabularies
                ),
                rounds=11,
            )
            yield BenchmarkResult(
                f"gRPC `Detect` with a second stage, {description}",
                seconds,
                "without",
                first_stage_seconds,
                max_slowdown=1.35,
            )
