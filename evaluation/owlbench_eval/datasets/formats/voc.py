"""Pascal VOC annotations: one XML file for each image."""

import hashlib
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from owlbench._internal.files import read_bytes
from owlbench._internal.text import format_count, quote_value
from owlbench.boxes import convert_xyxy_to_xywh
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.boxes import enclose_rotated_boxes, validate_boxes
from owlbench_eval.datasets.ids import IdIndex
from owlbench_eval.datasets.model import Dataset, GroundTruth
from owlbench_eval.datasets.paths import normalize_separators, remove_image_suffix
from owlbench_eval.progress import Progress

_BOOLEANS = dict.fromkeys(("", "0", "false", "none", "unspecified"), False) | {"1": True, "true": True}
_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
_MAX_COORDINATE = 2**31
_VERTEX_TAG = re.compile(r"[xy]\d*")


@dataclass(frozen=True)
class _Annotation:
    file_name: str
    size: list[float]  # width, height
    class_names: list[str]
    shapes: list[list[float]]  # an xyxy box, and its rotation about its centre in radians
    difficult: list[bool]


def read_voc(directory: Path, files: dict[str, str], progress: Progress) -> tuple[Dataset, tuple[str, ...]]:
    """Read `files`, which maps each image id to its XML file's name relative to `directory`.

    Returns the data set, whose images are named after their XML files, and each image's `<filename>`.
    """
    image_ids, digest, annotations = sorted(files), hashlib.sha256(), []
    for image_id in progress(image_ids, len(image_ids), "Reading labels"):
        data = read_bytes(directory / files[image_id])
        digest.update(ascii((image_id, len(data))).encode() + data)
        annotations.append(_parse_annotation(data, directory / files[image_id]))
    labels = [name for annotation in annotations for name in annotation.class_names]
    class_names = tuple(sorted(set(labels)))
    images = np.arange(len(image_ids), dtype=np.int32).repeat([len(item.class_names) for item in annotations])
    shapes = np.array([shape for item in annotations for shape in item.shapes], np.float64).reshape(-1, 5)
    boxes = convert_xyxy_to_xywh(shapes[:, :4])
    validate_boxes(
        boxes, directory, lambda row: f"{quote_value(labels[row])} in {files[image_ids[images[row]]]}"
    )
    boxes = enclose_rotated_boxes(boxes, shapes[:, 4])
    difficult = np.array([flag for item in annotations for flag in item.difficult], bool)
    classes, areas = IdIndex(class_names).get_indices(labels), boxes[:, 2] * boxes[:, 3]
    dataset = Dataset(
        source=str(directory),
        format="voc",
        digest=digest.hexdigest(),
        image_ids=tuple(image_ids),
        file_names=tuple(map(_derive_image_name, image_ids, annotations, strict=True)),
        image_folder=None,
        sizes=np.array([item.size for item in annotations]).reshape(-1, 2).clip(0).round().astype(np.int64),
        class_ids=class_names,
        class_names=class_names,
        truth=GroundTruth(images, classes, boxes, areas, np.zeros_like(difficult), difficult),
    )
    if rotated_count := np.count_nonzero(shapes[:, 4]):
        count = format_count(int(rotated_count), "rotated box", "rotated boxes")
        dataset = dataset.add_notices(f"Read {count} as the upright box around each.")
    return dataset, tuple(item.file_name or stem for stem, item in zip(image_ids, annotations, strict=True))


def _derive_image_name(stem: str, annotation: _Annotation) -> str:
    """Return the XML file's `stem` with the extension of its `<filename>`, unless it has one already."""
    if remove_image_suffix(stem) != stem and remove_image_suffix(annotation.file_name) != stem:
        return stem
    return stem + annotation.file_name.removeprefix(remove_image_suffix(annotation.file_name))


def _parse_annotation(data: bytes, path: Path) -> _Annotation:
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InvalidInputError(
            f"{path} is not valid XML in its encoding (UTF-8 if undeclared): {error}"
        ) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InvalidInputError(
            f"{path} is not Pascal VOC: its root is <{root.tag}>, not <annotation>; export it as VOC or COCO"
        )
    objects = root.findall("object")  # excludes their <part> elements, which also have boxes
    size = [
        _parse_number(root, tag, path) if _get_text(root, tag) else 0 for tag in ("size/width", "size/height")
    ]
    class_names = [" ".join(_get_text(item, "name").split()) for item in objects]  # also the class ids
    flags = [_get_text(item, "difficult").lower() for item in objects]
    if not all(class_names):
        raise InvalidInputError(f"{path} has an <object> with no <name>; name its class, or remove it")
    if invalid_flags := set(flags) - _BOOLEANS.keys():
        raise InvalidInputError(f"{path}: <difficult> must be 0 or 1, not {quote_value(min(invalid_flags))}")
    shapes = [_parse_shape(item, path) for item in objects]
    file_name = normalize_separators(_get_text(root, "filename"))
    return _Annotation(file_name, size, class_names, shapes, [_BOOLEANS[flag] for flag in flags])


def _parse_shape(item: ElementTree.Element, path: Path) -> list[float]:
    """Return an <object>'s xyxy box, and its rotation in radians."""
    if (box := item.find("bndbox")) is not None and box.find("xmin") is not None:
        degrees = [  # CVAT writes the box before its rotation
            _parse_number(attribute, "value", path)
            for attributes in item.findall("attributes")
            for attribute in attributes
            if _get_text(attribute, "name") == "rotation" and re.search(r"\d", _get_text(attribute, "value"))
        ]
        return [*(_parse_number(box, tag, path) for tag in _BOX_TAGS), math.radians(sum(degrees) % 360)]
    if (box := item.find("robndbox")) is not None and box.find("cx") is not None:  # roLabelImg
        x, y, width, height, radians = (_parse_number(box, tag, path) for tag in _ROTATED_BOX_TAGS)
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, radians]
    vertices = [
        element
        for shape in item
        if shape.tag in ("polygon", "bndbox", "robndbox")
        for element in shape.iter()
        if _VERTEX_TAG.fullmatch(element.tag)
    ]
    xs, ys = ([_parse_number(v, ".", path) for v in vertices if v.tag[0] == axis] for axis in "xy")
    if len(xs) < 2 or len(xs) != len(ys):
        raise InvalidInputError(
            f"{path}: the <object> {quote_value(_get_text(item, 'name'))} has no <bndbox> with "
            f"{', '.join(_BOX_TAGS)}, and no <polygon>; give it a box, or remove it"
        )
    return [min(xs), min(ys), max(xs), max(ys), 0]


def _get_text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _parse_number(element: ElementTree.Element, tag: str, path: Path) -> float:
    text = _get_text(element, tag)
    with suppress(ValueError):
        if abs(number := float(text)) < _MAX_COORDINATE:
            return number
    name = element.tag if tag == "." else tag
    raise InvalidInputError(f"{path}: <{name}> must be a finite number like 12.5, not {quote_value(text)}")
