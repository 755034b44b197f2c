"""Labelled images in COCO, YOLO or Pascal VOC format, and detectors' results on them."""

from owlbench_eval.datasets.discovery.images import ImagesNotFoundError
from owlbench_eval.datasets.frames import fits_frame, to_label_frame, to_upright
from owlbench_eval.datasets.loading import load_dataset
from owlbench_eval.datasets.model import Dataset, GroundTruth, Results
from owlbench_eval.datasets.results.loading import read_results
from owlbench_eval.datasets.results.writer import write_results

__all__ = [
    "Dataset",
    "GroundTruth",
    "ImagesNotFoundError",
    "Results",
    "fits_frame",
    "load_dataset",
    "read_results",
    "to_label_frame",
    "to_upright",
    "write_results",
]
