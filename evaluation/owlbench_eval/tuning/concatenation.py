"""Joining data sets that have the same classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from owlbench_eval.datasets import Dataset, GroundTruth
from owlbench_eval.datasets.model import concatenate_federated_labels


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return the images of `datasets` in order, with new image ids, and with their paths as file names."""
    offsets = np.cumsum([0, *(len(each.image_ids) for each in datasets)], dtype=np.int32)
    truths = [
        vars(replace(each.truth, images=each.truth.images + offset)).values()
        for each, offset in zip(datasets, offsets[:-1], strict=True)
    ]
    return replace(
        datasets[0],
        image_ids=tuple(range(offsets[-1])),
        file_names=tuple(str(path) for each in datasets for path in each.get_image_paths()),
        image_folder=None,
        federated=concatenate_federated_labels(datasets),
        sizes=np.concatenate([each.sizes for each in datasets]),
        truth=GroundTruth(*map(np.concatenate, zip(*truths, strict=True))),
    )
