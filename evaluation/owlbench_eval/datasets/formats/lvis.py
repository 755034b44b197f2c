"""The fields that LVIS adds to COCO's images and categories."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from owlbench._internal.text import format_count
from owlbench_eval.datasets.ids import IdIndex
from owlbench_eval.datasets.model import GroundTruth, Id
from owlbench_eval.datasets.scoring_protocol import LVIS, FederatedLabels


class LvisImage(msgspec.Struct, gc=False, kw_only=True):
    neg_category_ids: list[Id] | None = None  # verified to be absent
    not_exhaustive_category_ids: list[Id] | None = None  # present, but not every object has a box
    coco_url: Any = None

    def get_url_file_name(self) -> str:
        """Return the end of `coco_url`, such as `val2017/000000397133.jpg`; "" if there is none."""
        return "/".join(self.coco_url.split("/")[-2:]) if isinstance(self.coco_url, str) else ""


def is_federated(images: Sequence[LvisImage]) -> bool:
    return any(
        image.neg_category_ids is not None or image.not_exhaustive_category_ids is not None
        for image in images
    )


def read_federated_labels(
    images: Sequence[LvisImage],
    class_ids: Sequence[Id],
    frequencies: Sequence[Any],
    truth: GroundTruth,
    path: Path,
) -> tuple[FederatedLabels, list[str]]:
    """Return the image-level labels, and notices. `frequencies` has each class's `frequency` field."""
    class_index, notices = IdIndex(class_ids), []
    exhaustive = np.zeros((len(images), len(class_ids)), bool)
    has_area = truth.boxes_xywh[:, 2:].all(axis=1)  # an empty box does not verify its class
    exhaustive[truth.images[has_area], truth.classes[has_area]] = True
    for value, id_lists in (
        (True, [image.neg_category_ids or () for image in images]),
        (False, [image.not_exhaustive_category_ids or () for image in images]),
    ):
        rows = np.arange(len(images)).repeat(list(map(len, id_lists)))
        classes = class_index.get_indices(list(chain.from_iterable(id_lists)))
        exhaustive[rows[classes >= 0], classes[classes >= 0]] = value
    if class_index.unknown_ids:
        notices.append(
            f"{path} lists {format_count(len(class_index.unknown_ids), 'id')} as negative or not exhaustive "
            f"that `categories` lacks, with no effect: {class_index.format_unknown_ids()}."
        )
    if count := sum(image.neg_category_ids is None for image in images):
        notices.append(
            f"{path} has {format_count(count, 'image')} without `neg_category_ids`: under the LVIS protocol, "
            "only the classes that have a box there are scored there."
        )
    known = [frequency if frequency in LVIS.frequencies else "" for frequency in frequencies]
    if count := known.count(""):
        notices.append(
            f"{path} has {format_count(count, 'class', 'classes')} whose `frequency` is not r, c or f: "
            "counted in AP, but not in APr, APc or APf."
        )
    return FederatedLabels(exhaustive, np.array(known, str)), notices
