"""Benchmarks of the GPU path. Without a CUDA device there are no rows.

No download or data set is needed: the model has B/32's configuration with random weights, and the images are
the demo's. Random weights change the cost of NMS, but not of the tower.
"""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import baselines
from benchmarks.harness import BenchmarkResult, measure_medians
from owlbench import Vocabulary
from owlbench.images import open_image
from owlbench.options import WHOLE_FRAME
from owlbench_server import Detector
from owlbench_server.postprocessing.decode import decode_regions
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.preprocessing.views import make_views
from tests.samples import PHOTOS
from tests.tiny import save_tiny_model

PROMPTS = [f"cat {number}" for number in range(80)]


def run_benchmark(device: str = "cuda", count: int = 1024) -> Iterator[BenchmarkResult]:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return
    jpegs = [PHOTOS[index % len(PHOTOS)].read_bytes() for index in range(count)]
    with tempfile.TemporaryDirectory() as model_directory:
        save_tiny_model(model_directory, full_size=True)
        run_baseline = baselines.make_tuned_baseline(PROMPTS, device=device, model_name=model_directory)
        with Detector(model_directory, device=device, backend="torch") as detector:
            detector.warm_up()
            backend, vocabulary = detector.runner._backend(), Vocabulary(PROMPTS)
            queries, batch_size = detector.runner.submit_queries(vocabulary).result(), backend.batch_size
            precision = detector.info.precision
            views = [
                make_views(open_image(jpeg), WHOLE_FRAME, detector.runner._checkpoint, precision)
                for jpeg in jpegs[:batch_size]
            ]

            @torch.inference_mode()
            def detect_from_pixels(_: int) -> None:
                output = backend.run_images([image.pixels[0] for image in views], throughput_mode=True)
                decode_regions(
                    RegionBatch.from_tower(output, views, WHOLE_FRAME),
                    queries,
                    vocabulary.get_decode_options(),
                )

            with ThreadPoolExecutor(backend.worker_count) as executor:
                pixel_seconds, jpeg_seconds, baseline_seconds = measure_medians(
                    lambda: list(executor.map(detect_from_pixels, range(count // batch_size))),
                    lambda: list(detector.detect_many(jpegs, PROMPTS)),
                    lambda: [run_baseline(jpegs[start : start + 32]) for start in range(0, count, 32)],
                    rounds=2,
                )
    yield BenchmarkResult(
        f"{device}, random weights: pixels to detections",
        pixel_seconds / count,
        "2,500 a second",
        1 / 2500,
        min_speedup=1,
    )
    yield BenchmarkResult(
        f"{device}, random weights: JPEG to detections",
        jpeg_seconds / count,
        "tuned transformers",
        baseline_seconds / count,
        min_speedup=3,
    )
