"""`evaluate` and `detect` on 500 COCO images, with an empty and with a full embedding cache."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import baselines, inputs
from benchmarks.harness import BenchmarkResult, make_process_runner, measure_medians, measure_seconds
from owlbench import Vocabulary
from owlbench.options import WHOLE_FRAME
from owlbench_eval import evaluate
from owlbench_eval.datasets import load_dataset
from owlbench_eval.inference import DatasetRunner, convert_to_results
from owlbench_eval.metrics import match, summarize
from owlbench_eval.session import EncoderConfig, Session
from owlbench_server import Detector

TEMPLATES = ("a photo of a {}", "{}", "a {}", "art of the {}", "itap of a {}")


def run_benchmark() -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        yield from _measure_first_run(directory)
        yield from _measure_cached_runs(directory)
        yield from _measure_commands(directory)


def _measure_first_run(directory: Path) -> Iterator[BenchmarkResult]:
    with Detector() as detector:
        detector.warm_up()  # converts the model, once for this machine
    run_tower = baselines.make_tower_baseline(detector.info.precision, throughput_mode=True)
    command = (
        inputs.EXECUTABLE,
        "evaluate",
        inputs.COCO_LABELS,
        "--cache",
        directory,
        "--out",
        directory / "out",
    )
    make_process_runner(
        *command[:3], "--limit", 2, "--cache", directory / "other"
    )()  # numba compiles, also once
    run_tower(4)
    seconds_before, seconds, seconds_after = (
        measure_seconds(lambda: run_tower(40)),
        measure_seconds(make_process_runner(*command)),
        measure_seconds(lambda: run_tower(40)),
    )
    tower_seconds = (seconds_before + seconds_after) / 80 * 500
    yield BenchmarkResult(
        "First `owlbench evaluate`, 500 images, whole process",
        seconds,
        "bare tower, streams",
        tower_seconds,
        min_speedup=0.9,
    )


def _measure_cached_runs(directory: Path) -> Iterator[BenchmarkResult]:
    dataset = load_dataset(inputs.COCO_LABELS)
    session, run_transformers = (
        Session(EncoderConfig(cache=directory)),
        baselines.make_transformers_baseline(dataset.class_names),
    )
    vocabularies = [Vocabulary(templates=template).resolve(dataset.class_names) for template in TEMPLATES]
    paths = dataset.get_image_paths()

    def score_vocabularies(count: int) -> None:
        runner = DatasetRunner.from_dataset(session, dataset, WHOLE_FRAME)
        for batches in runner.predict(vocabularies[:count]):
            summarize(match(dataset, convert_to_results(batches)))

    one_run_seconds, five_run_seconds, baseline_seconds = measure_medians(
        lambda: score_vocabularies(1),
        lambda: score_vocabularies(5),
        lambda: run_transformers(paths[0].read_bytes()),
        rounds=7,
    )
    description = "80 classes on stored regions: read, decoded and scored, per image"
    yield BenchmarkResult(
        description, one_run_seconds / 500, "transformers loop", baseline_seconds, min_speedup=1500
    )
    yield BenchmarkResult(
        "Each further vocabulary, per image",
        (five_run_seconds - one_run_seconds) / 4 / 500,
        "transformers loop",
        baseline_seconds,
        min_speedup=3000,
    )
    report = evaluate(inputs.COCO_LABELS, ["photo", "bare", "ensemble"], cache=directory)
    evaluate_seconds, save_seconds = measure_medians(
        lambda: evaluate(inputs.COCO_LABELS, ["photo", "bare", "ensemble"], cache=directory),
        lambda: report.save(directory / "out"),
        rounds=3,
    )
    yield BenchmarkResult(
        "`evaluate()`, 3 vocabularies, 500 stored images",
        evaluate_seconds,
        "transformers loop, 1 image",
        baseline_seconds,
    )
    yield BenchmarkResult(
        "Writing that report: page, pictures, JSON and tables", save_seconds, "making it", evaluate_seconds
    )


def _measure_commands(directory: Path) -> Iterator[BenchmarkResult]:
    flags = []
    for index, template in enumerate(TEMPLATES[:3]):
        Vocabulary(name=f"v{index}", templates=template).save(directory / f"{index}.yaml")
        flags += ["-v", directory / f"{index}.yaml"]
    run_evaluate = make_process_runner(
        inputs.EXECUTABLE,
        "evaluate",
        inputs.COCO_LABELS,
        *flags,
        "--cache",
        directory,
        "--out",
        directory / "out",
    )
    vocabulary_path, output_directory = directory / "out" / "vocabularies" / "v0.yaml", directory / "labels"
    run_detect = make_process_runner(
        inputs.EXECUTABLE,
        "detect",
        inputs.list_images()[0].parent,
        "-v",
        vocabulary_path,
        "--cache",
        directory,
        "--out",
        output_directory,
    )
    new_prompt_seconds, cached_seconds, detect_seconds, import_seconds = measure_medians(
        lambda: (shutil.rmtree(directory / "prompts"), run_evaluate()),
        run_evaluate,
        lambda: (run_detect(), shutil.rmtree(output_directory)),
        make_process_runner(sys.executable, "-c", "import torch"),
        rounds=3,
    )
    yield BenchmarkResult(
        "`owlbench evaluate`, 3 vocabularies, 500 stored images",
        cached_seconds,
        "`import torch`",
        import_seconds,
        max_slowdown=5,
    )
    yield BenchmarkResult(
        "The same with 240 new prompts", new_prompt_seconds, "`import torch`", import_seconds, max_slowdown=8
    )
    yield BenchmarkResult(
        "`owlbench detect FOLDER --cache`, 500 stored images",
        detect_seconds,
        "`import torch`",
        import_seconds,
    )
