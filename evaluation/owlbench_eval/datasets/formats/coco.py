"""COCO JSON annotations, as the COCO Consortium, LVIS and the labelling tools write them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from owlbench._internal.files import open_atomic, read_bytes
from owlbench._internal.text import format_count
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.coco_annotations import Annotation, AnnotationReader
from owlbench_eval.datasets.formats.json_file import MalformedJsonError, decode_json, restore_surrogates
from owlbench_eval.datasets.formats.lvis import LvisImage, is_federated, read_federated_labels
from owlbench_eval.datasets.ids import IdIndex, get_sort_key, validate_unique
from owlbench_eval.datasets.model import Dataset, GroundTruth, Id
from owlbench_eval.datasets.paths import list_other_splits, normalize_separators
from owlbench_eval.datasets.scoring_protocol import LVIS

_EXPECTED = "COCO annotations: an object with `images`, `annotations` and `categories`"
_EXPORT_DESCRIPTION = "Model-labelled by owlbench"
_SUPERVISION_PARENT = "common-objects"  # the `supercategory` that supervision gives every class
_Dimension = Annotated[float, msgspec.Meta(ge=-1, le=2**31)]
_ScoredBox = tuple[int, Sequence[float], float]  # class index, xyxy box in pixels, score


class _Image(LvisImage, gc=False):
    id: Id
    file_name: str | None = None
    width: _Dimension | None = None
    height: _Dimension | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int = ""
    supercategory: Any = None
    frequency: Any = None


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[Annotation]
    categories: list[_Category]
    info: Any = None


class _CategoryReference(msgspec.Struct, gc=False):
    category_id: Id
    score: Any = None


class _OtherSplit(msgspec.Struct):
    annotations: list[_CategoryReference]
    categories: list[_Category]


class _RequiredKeys(msgspec.Struct):
    images: msgspec.Raw
    annotations: msgspec.Raw
    categories: msgspec.Raw


def is_coco_file(path: Path) -> bool:
    """Return whether a non-empty file is an object with COCO's three keys, or raise `MalformedJsonError`."""
    try:
        _decode_mapped_file(path, _RequiredKeys)
    except MalformedJsonError:
        raise
    except InvalidInputError:
        return False
    return True


def read_coco(path: Path) -> tuple[Dataset, list[Path]]:
    """Return the data set, and the candidates for the image directory that `info.image_folder` declares."""
    data = read_bytes(path)
    with ThreadPoolExecutor(1) as executor:  # hashing releases the GIL, and takes a third as long as decoding
        digest = executor.submit(hashlib.sha256, data)
        document = decode_json(data, _Document, path, _EXPECTED)
    info = document.info if isinstance(document.info, dict) else {}
    images = sorted(document.images, key=lambda image: get_sort_key(image.id))
    categories = sorted(document.categories, key=lambda category: get_sort_key(category.id))
    image_ids, all_class_ids = (
        tuple(image.id for image in images),
        tuple(category.id for category in categories),
    )
    validate_unique(image_ids, "image ids", path)
    validate_unique(all_class_ids, "category ids", path)
    is_lvis = is_federated(images)
    reader = AnnotationReader(
        document.annotations,
        data,
        path,
        is_detectron2="Detectron2" in str(info.get("description")),
        has_crowds=not is_lvis,
        masks_are_crowds=any(category.supercategory == _SUPERVISION_PARENT for category in categories)
        or any(isinstance(row.attributes, dict) for row in document.annotations[:1]),
    )
    truth = reader.read_ground_truth(IdIndex(image_ids), IdIndex(all_class_ids))
    is_class = np.ones(len(categories), bool)
    is_class[_find_dummy_parents(categories, truth, path)] = False
    classes = [categories[index] for index in np.flatnonzero(is_class)]
    class_ids, frequencies = tuple(each.id for each in classes), [each.frequency for each in classes]
    truth.classes[:] = (np.cumsum(is_class) - 1)[truth.classes]
    federated, notices = None, list[str]()
    if is_lvis:
        federated, notices = read_federated_labels(images, class_ids, frequencies, truth, path)
    elif frequencies and all(frequency in LVIS.frequencies for frequency in frequencies):
        notices.append(
            f"{path} has LVIS's class frequencies, but no image has `neg_category_ids`, so it is scored by "
            "the COCO protocol: a detection of an unlabelled object is false."
        )
    file_names = tuple(
        restore_surrogates(image.file_name or image.get_url_file_name() or str(image.id)) for image in images
    )
    if repeat_count := len(file_names) - len(set(file_names)):
        notices.append(
            f"{path} has {format_count(repeat_count, 'image')} with the `file_name` of another, as Label "
            "Studio writes for each further annotator. Each is scored as an image of its own."
        )
    sizes = np.array([(image.width or 0, image.height or 0) for image in images]).reshape(-1, 2)
    dataset = Dataset(
        source=str(path),
        format="coco",
        digest=digest.result().hexdigest(),
        image_ids=image_ids,
        file_names=file_names,
        image_folder=None,
        sizes=sizes.clip(0).round().astype(np.int64),
        class_ids=class_ids,
        class_names=tuple(str(category.name) for category in classes),
        truth=truth,
        excluded_class_ids=tuple(all_class_ids[index] for index in np.flatnonzero(~is_class)),
        description_file=path,
        origin="unverified" if info.get("description") == _EXPORT_DESCRIPTION else "other",
        notices=(*reader.notices, *notices),
        is_official=info.get("contributor") == "COCO Consortium",
        federated=federated,
    )
    directory = info.get("image_folder")
    spellings = [directory, normalize_separators(directory)] if isinstance(directory, str) else []
    return dataset, [path.parent / spelling for spelling in dict.fromkeys(spellings)]


def write_coco(
    path: Path,
    class_names: Iterable[str],
    images: Iterable[tuple[str, int, int]],
    detections: Iterable[Iterable[_ScoredBox]],
    image_directory: Path,
) -> None:
    """Stream model-labelled annotations to `path` atomically, with ids from 1.

    `images` yields each image's file name, width and height. `detections` yields, in the same order, each
    image's (class index, xyxy box in pixels, score) tuples.
    """
    info = {"description": _EXPORT_DESCRIPTION, "image_folder": str(image_directory)}
    categories = (
        {"id": class_id, "name": name, "supercategory": ""} for class_id, name in enumerate(class_names, 1)
    )
    image_rows = (
        {"id": image_id, "file_name": file_name, "width": width, "height": height}
        for image_id, (file_name, width, height) in enumerate(images, 1)
    )
    with open_atomic(path) as file:
        file.write(f'{{"info": {json.dumps(info)}, "licenses": []'.encode())
        _write_array(file, "categories", categories)
        _write_array(file, "images", image_rows)
        _write_array(file, "annotations", _iter_annotations(detections))
        file.write(b"}\n")


def _decode_mapped_file[T](path: Path, schema: type[T]) -> T:
    # Memory-mapped, because a results file may have gigabytes and is rejected at its first token.
    with path.open("rb") as file:
        return decode_json(mmap(file.fileno(), 0, access=ACCESS_READ), schema, path, _EXPECTED)


def _find_dummy_parents(categories: list[_Category], truth: GroundTruth, path: Path) -> list[int]:
    """Return the indices of the root categories that Roboflow adds, unless some split has a box of one."""
    indices = [
        index
        for index, category in enumerate(categories)
        if category.supercategory == "none"
        and any(other.supercategory == category.name for other in categories if other is not category)
        and index not in truth.classes
    ]
    for other_path in list_other_splits(path) if indices else ():
        with suppress(OSError, ValueError, InvalidInputError):  # not a split
            split = _decode_mapped_file(other_path, _OtherSplit)
            used_ids = {row.category_id for row in split.annotations if row.score is None}
            labelled = {(each.id, each.name) for each in split.categories if each.id in used_ids}
            indices = [i for i in indices if (categories[i].id, categories[i].name) not in labelled]
    return indices


def _iter_annotations(detections: Iterable[Iterable[_ScoredBox]]) -> Iterator[object]:
    annotation_ids = count(1)
    for image_id, image_detections in enumerate(detections, 1):
        for class_index, (left, top, right, bottom), score in image_detections:
            width, height = round(right - left, 3), round(bottom - top, 3)
            yield {
                "id": next(annotation_ids),
                "image_id": image_id,
                "category_id": class_index + 1,
                "bbox": [left, top, width, height],
                "segmentation": [],  # CVAT's importer requires the key
                "area": round(width * height, 3),
                "iscrowd": 0,
                "score": score,
            }


def _write_array(file: BinaryIO, key: str, items: Iterable[object]) -> None:
    file.write(f',\n"{key}": ['.encode())
    file.writelines(
        f"{',' if index else ''}\n{json.dumps(item)}".encode() for index, item in enumerate(items)
    )
    file.write(b"]")
