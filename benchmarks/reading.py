"""Benchmarks of reading data sets, and of reading and writing results files."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import hotcoco
import numpy as np
import ultrafast_pycocotools

from benchmarks.harness import DATA_DIRECTORY, BenchmarkResult, measure_medians
from benchmarks.scoring import write_labels
from benchmarks.studies.simulation import generate_coco_like_dataset, simulate_detections
from owlbench.images import read_header
from owlbench_eval import metrics
from owlbench_eval.datasets import Dataset, Results, load_dataset, read_results, write_results

COPY_COUNT = 10  # of coco-500, which makes a file the size of val2017's
DETECTIONS_PER_IMAGE = 100


def run_benchmark() -> Iterator[BenchmarkResult]:
    yield from _measure_datasets()
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "instances.json"), Path(directory, "results.json")
        yield from _measure_large_files(*paths)
        yield _measure_file_to_metrics(*paths)


def _measure_datasets() -> Iterator[BenchmarkResult]:
    coco, exports = DATA_DIRECTORY / "coco-500/instances.json", DATA_DIRECTORY / "three-formats"
    seconds, baseline_seconds = measure_medians(lambda: load_dataset(coco), lambda: hotcoco.COCO(str(coco)))
    yield BenchmarkResult(
        "Load 500 COCO images' labels, and find the files", seconds, "hotcoco, labels only", baseline_seconds
    )
    seconds, baseline_seconds = measure_medians(
        lambda: load_dataset(exports / "voc"), lambda: list(map(ElementTree.parse, exports.glob("voc/*")))
    )
    yield BenchmarkResult("Load 100 Pascal VOC files", seconds, "parsing the XML", baseline_seconds)
    seconds, baseline_seconds = measure_medians(
        lambda: load_dataset(exports / "yolo"), lambda: list(map(read_header, exports.glob("images/*")))
    )
    yield BenchmarkResult("Load 100 YOLO files", seconds, "reading the images' sizes", baseline_seconds)


def _measure_large_files(labels_path: Path, results_path: Path) -> Iterator[BenchmarkResult]:
    labels_path.write_text(
        json.dumps(_replicate_document(json.loads((DATA_DIRECTORY / "coco-500/instances.json").read_bytes())))
    )
    dataset = load_dataset(labels_path, need_images=False)
    results = _make_random_results(dataset)
    workload = f"{len(results.scores):,} detections"
    baseline_seconds, seconds = measure_medians(
        lambda: _write_with_stdlib(results_path, dataset, results),
        lambda: write_results(results_path, dataset, results),
        rounds=3,
    )
    yield BenchmarkResult(f"Write {workload}", seconds, "dicts and `json`", baseline_seconds)
    seconds, *peer_timings = measure_medians(
        lambda: read_results(results_path, load_dataset(labels_path, need_images=False)),
        lambda: hotcoco.COCO(str(labels_path)).loadRes(str(results_path)),
        lambda: ultrafast_pycocotools.COCO(str(labels_path), verbose=False).loadRes(str(results_path)),
    )
    for name, peer_seconds in zip(("hotcoco", "ultrafast-pycocotools"), peer_timings, strict=True):
        yield BenchmarkResult(
            f"Read {workload} and {len(dataset.image_ids):,} images' labels", seconds, name, peer_seconds
        )


def _measure_file_to_metrics(labels_path: Path, results_path: Path) -> BenchmarkResult:
    """Time both files to the 12 metrics. `read_results` includes the plausibility check."""
    rng = np.random.default_rng(0)
    simulated = generate_coco_like_dataset(rng, 5_000)
    write_labels(labels_path, simulated.dataset)
    write_results(results_path, simulated.dataset, simulate_detections(rng, simulated, DETECTIONS_PER_IMAGE))

    def score_files() -> None:
        dataset = load_dataset(labels_path, need_images=False)
        metrics.summarize(metrics.match(dataset, read_results(results_path, dataset)))

    def score_with_peer() -> None:
        truth = ultrafast_pycocotools.COCO(str(labels_path), verbose=False)
        evaluation = ultrafast_pycocotools.COCOeval(truth, truth.loadRes(str(results_path)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()

    with contextlib.redirect_stdout(io.StringIO()):
        seconds, peer_seconds = measure_medians(score_files, score_with_peer)
    return BenchmarkResult(
        "Files to the 12 figures, with the plausibility check",
        seconds,
        "ultrafast-pycocotools",
        peer_seconds,
        min_speedup=1.3,
    )


def _replicate_document(document: dict) -> dict:
    id_offsets = [copy * 10**12 for copy in range(COPY_COUNT)]
    return document | {
        "images": [
            image | {"id": image["id"] + offset} for offset in id_offsets for image in document["images"]
        ],
        "annotations": [
            row | {"id": row["id"] + offset, "image_id": row["image_id"] + offset}
            for offset in id_offsets
            for row in document["annotations"]
        ],
    }


def _make_random_results(dataset: Dataset) -> Results:
    generator = np.random.default_rng(0)
    images = np.arange(len(dataset.image_ids), dtype=np.int32).repeat(DETECTIONS_PER_IMAGE)
    classes = generator.integers(len(dataset.class_ids), size=len(images), dtype=np.int32)
    boxes = generator.uniform(0, 300, (len(images), 4))
    return Results(images, classes, boxes.round(2), generator.random(len(images)).round(5))


def _write_with_stdlib(path: Path, dataset: Dataset, results: Results) -> None:
    rows = [
        {"image_id": dataset.image_ids[i], "category_id": dataset.class_ids[c], "bbox": box, "score": score}
        for i, c, box, score in zip(*(column.tolist() for column in vars(results).values()), strict=True)
    ]
    path.write_text(json.dumps(rows))
