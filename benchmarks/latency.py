"""One image at a time: over gRPC and in process, with few and many prompts, small and large photos."""

from collections.abc import Iterator
from itertools import cycle

from benchmarks import baselines, inputs
from benchmarks.harness import BenchmarkResult, measure_medians
from owlbench import Client
from owlbench_server import Detector


def run_benchmark() -> Iterator[BenchmarkResult]:
    class_names, lvis_prompts = inputs.read_coco_names(), inputs.read_lvis_names()
    jpegs, large_jpeg = (
        cycle([path.read_bytes() for path in inputs.list_images(23)]),
        inputs.make_large_jpeg(inputs.list_images()[0]),
    )
    run_transformers = baselines.make_transformers_baseline(class_names)
    for precision in ("float32", "auto"):
        with inputs.run_server("--precision", precision) as address, Client(address) as client:
            resolved_precision = client.info.precision
            run_tower = baselines.make_tower_baseline(resolved_precision)

            def detect_next_image(
                prompts: list[str] = class_names, client: Client = client, **options
            ) -> object:
                return client.detect(next(jpegs), prompts, **options)

            description = f"gRPC `Detect`, 80 prompts, {resolved_precision}"
            seconds, baseline_seconds = measure_medians(
                detect_next_image, lambda: run_transformers(next(jpegs))
            )
            yield BenchmarkResult(
                description,
                seconds,
                "transformers loop",
                baseline_seconds,
                min_speedup=4 if resolved_precision == "float32" else 6.5,
            )
            seconds, tower_seconds = measure_medians(
                detect_next_image, lambda run_tower=run_tower: run_tower(1), rounds=21
            )
            yield BenchmarkResult(description, seconds, "bare tower", tower_seconds, max_slowdown=1.15)
            if precision == "float32":
                continue
            one_prompt_seconds, lvis_seconds, large_seconds, greedy_seconds, soft_seconds = measure_medians(
                lambda: detect_next_image(class_names[:1]),
                lambda: detect_next_image(lvis_prompts),
                lambda: client.detect(large_jpeg, class_names[:1]),
                lambda: detect_next_image(threshold=0),
                lambda: detect_next_image(threshold=0, nms_mode="soft"),
                rounds=23,
            )
    yield BenchmarkResult(
        "gRPC `Detect`, 1,203 cached prompts", lvis_seconds, "1 prompt", one_prompt_seconds, max_slowdown=1.05
    )
    yield BenchmarkResult(
        f"gRPC `Detect`, 12 megapixels, {len(large_jpeg) / 1e6:.1f} MB",
        large_seconds,
        "VGA",
        one_prompt_seconds,
        max_slowdown=1.3,
    )
    yield BenchmarkResult(
        "gRPC `Detect`, Soft-NMS, 300 detections", soft_seconds, "greedy NMS", greedy_seconds
    )
    with Detector() as detector:
        seconds, tiled_seconds, tower_seconds = measure_medians(
            lambda: detector.detect(next(jpegs), class_names),
            lambda: detector.detect(next(jpegs), class_names, tiles="2x2"),
            lambda: run_tower(1),
            rounds=7,
        )
    yield BenchmarkResult("`Detector.detect`, 80 prompts", seconds, "bare tower", tower_seconds)
    yield BenchmarkResult(
        "`Detector.detect`, 2x2 tiles", tiled_seconds, "bare tower, 5 images", 5 * tower_seconds
    )
