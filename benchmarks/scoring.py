"""Scoring 500,000 detections on 5,000 images, against pycocotools and its two fastest replacements."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
import pycocotools.coco
import pycocotools.cocoeval
import ultrafast_pycocotools

from benchmarks.harness import BenchmarkResult, measure_medians, measure_seconds
from benchmarks.studies.simulation import generate_coco_like_dataset, simulate_detections
from owlbench_eval import metrics, statistics
from owlbench_eval.datasets import Dataset, load_dataset, read_results, write_results
from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.report.run_evaluation import ReportContext, bootstrap_ap

_PEER_RESAMPLES = 30  # hotcoco's time is linear in them, and 1,000 take over a minute


def write_labels(path: Path, dataset: Dataset) -> None:
    truth = dataset.truth
    columns = (truth.images + 1, truth.classes + 1, truth.boxes_xywh, truth.areas, truth.crowd.astype(int))
    keys = ("image_id", "category_id", "bbox", "area", "iscrowd")
    rows = zip(*(column.tolist() for column in columns), strict=True)
    content = {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 640} for i in dataset.image_ids
        ],
        "categories": [{"id": c, "name": f"class {c}"} for c in dataset.class_ids],
        "annotations": [{"id": n, **dict(zip(keys, row, strict=True))} for n, row in enumerate(rows, 1)],
    }
    path.write_text(json.dumps(content))


def _load_with_peer(coco: Any, labels: Path, results: Path) -> tuple[Any, Any]:
    truth = coco(str(labels))
    return truth, truth.loadRes(str(results))


def _score_with_peer(cocoeval: Any, loaded: tuple[Any, Any]) -> Any:
    evaluation = cocoeval(*loaded, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def _measure_rows(directory: Path) -> Iterator[BenchmarkResult]:
    rng = np.random.default_rng(0)
    simulated = generate_coco_like_dataset(rng, 5000)
    dataset, runs = (
        simulated.dataset,
        [simulate_detections(rng, simulated, 100, skill) for skill in (0.0, -0.3)],
    )
    labels, files = directory / "labels.json", [directory / "a.json", directory / "b.json"]
    write_labels(labels, dataset)
    for file, results in zip(files, runs, strict=True):
        write_results(file, dataset, results)

    hotcoco_inputs = [_load_with_peer(hotcoco.COCO, labels, file) for file in files]
    ultrafast_inputs = _load_with_peer(ultrafast_pycocotools.COCO, labels, files[0])
    our_seconds, *peer_seconds = measure_medians(
        lambda: metrics.summarize(metrics.match(dataset, runs[0])),
        lambda: _score_with_peer(hotcoco.COCOeval, hotcoco_inputs[0]),
        lambda: _score_with_peer(ultrafast_pycocotools.COCOeval, ultrafast_inputs),
    )
    seconds, name = min(zip(peer_seconds, ("hotcoco", "ultrafast-pycocotools"), strict=True))
    yield BenchmarkResult(
        "Match and accumulate 500,000 detections",
        our_seconds,
        f"{name}, the faster peer",
        seconds,
        min_speedup=2,
    )

    def run_bootstrap() -> list[statistics.Estimates]:
        context = ReportContext.from_dataset(dataset, AnalysisOptions())
        matches = [metrics.match(dataset, results) for results in runs]
        before, after = (bootstrap_ap(each, metrics.summarize(each), context) for each in matches)
        return [new.estimate_difference(old) for old, new in zip(before, after, strict=True)]

    def write_report() -> None:
        build_report(dataset, map(Run, "ab", runs), AnalysisOptions()).save(directory)

    evaluations = [_score_with_peer(hotcoco.COCOeval, loaded) for loaded in hotcoco_inputs]
    our_seconds, report_seconds, overhead_seconds, sample_seconds = measure_medians(
        run_bootstrap,
        write_report,
        lambda: hotcoco.compare(*evaluations, n_bootstrap=0),
        lambda: hotcoco.compare(*evaluations, n_bootstrap=_PEER_RESAMPLES),
        rounds=1,
    )
    hotcoco_seconds = overhead_seconds + (sample_seconds - overhead_seconds) * 1000 / _PEER_RESAMPLES
    baseline = f"hotcoco's `compare`, scaled from {_PEER_RESAMPLES} resamples"
    yield BenchmarkResult(
        "Paired bootstrap of two such runs, 1,000 resamples",
        our_seconds,
        baseline,
        hotcoco_seconds,
        min_speedup=20,
    )
    yield BenchmarkResult(
        "Their whole report, built and written", report_seconds, "our bootstrap alone", our_seconds
    )

    def score_files() -> metrics.Summary:
        loaded = load_dataset(labels, need_images=False)
        return metrics.summarize(metrics.match(loaded, read_results(files[0], loaded)))

    def score_with_pycocotools() -> None:
        loaded = _load_with_peer(pycocotools.coco.COCO, labels, files[0])
        _score_with_peer(pycocotools.cocoeval.COCOeval, loaded).summarize()

    yield BenchmarkResult(
        "Files to the 12 figures",
        measure_medians(score_files)[0],
        "pycocotools",
        measure_seconds(score_with_pycocotools),
        min_speedup=40,
    )


def run_benchmark() -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        rows = list(_measure_rows(Path(directory)))
    yield from rows
