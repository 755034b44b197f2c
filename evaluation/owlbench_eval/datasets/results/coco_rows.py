"""Detections with COCO's keys: a results list, or the annotations of a whole COCO file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.boxes import Box, enclose_points, enclose_rotated_boxes, stack_boxes
from owlbench_eval.datasets.formats.json_file import decode_json
from owlbench_eval.datasets.ids import IdIndex, validate_unique
from owlbench_eval.datasets.model import Id
from owlbench_eval.datasets.results.table import KeyEncoder, ResultsTable
from owlbench_eval.datasets.results.writer import BATCH_SIZE

EXPECTED = "COCO results: a list of objects with `image_id`, `category_id`, `bbox` [x, y, w, h] and `score`"
_Polygon = Annotated[list[float], msgspec.Meta(min_length=6)]


class _Row(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: Box | None = None
    score: float | msgspec.UnsetType = msgspec.UNSET
    # Other tools may use these keys for anything, so each is checked only where it is needed.
    file_name: Any = None
    poly: Any = None
    rbox: Any = None
    confidence: Any = None
    attributes: Any = None


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: Id
    name: Id


class _Document[Row](msgspec.Struct):
    annotations: list[Row]
    images: list[_Image] = []
    categories: list[_Category] = []


def parse_coco_list(data: bytes, raw_rows: Sequence[msgspec.Raw], source: str) -> ResultsTable:
    """Return the table of a results list. `raw_rows` are the items of `data`."""
    return _build_table(_decode_batches(raw_rows, data, list[_Row], source), source)


def parse_coco_document(data: bytes, source: str) -> ResultsTable:
    """Return the table of a whole COCO file, with the file names and class names that it declares."""
    document = decode_json(data, _Document[msgspec.Raw], source, EXPECTED)
    table = _build_table(_decode_batches(document.annotations, data, _Document[_Row], source), source)
    if categories := document.categories:
        indices = _find_declared([each.id for each in categories], table.class_keys, "categories", source)
        table = replace(table, class_names=[categories[index].name for index in indices])
    if not (images := document.images):
        return table
    image_ids = [image.id for image in images]
    indices = _find_declared(image_ids, table.image_keys, "images", source)
    file_names = [image.file_name for image in images if image.file_name]
    return replace(
        table,
        image_keys=image_ids,
        images=np.array(indices, np.int32)[table.images],
        file_names=file_names if len(file_names) == len(images) else None,
        sizes=np.array([(image.width or 0, image.height or 0) for image in images], np.float64),
        lists_images=True,
    )


def _find_declared(declared_ids: Sequence[Id], used_ids: Sequence[Id], key: str, source: str) -> list[int]:
    validate_unique(declared_ids, f"ids in `{key}`", source)
    index = IdIndex(declared_ids)
    indices = [index[each] for each in used_ids]
    if index.unknown_ids:
        raise InvalidInputError(
            f"{source} has detections with ids that its own `{key}` lacks: {index.format_unknown_ids()}"
        )
    return indices


def _decode_batches(
    raw_rows: Sequence[msgspec.Raw], data: bytes, schema: type, source: str
) -> Iterator[list[_Row]]:
    """Yield the rows in batches; no rows give one empty batch. `schema` is that of all of `data`."""
    decoder = msgspec.json.Decoder(list[_Row], strict=False)
    try:
        for start in range(0, len(raw_rows) or 1, BATCH_SIZE):
            yield decoder.decode(b"[%b]" % b",".join(raw_rows[start : start + BATCH_SIZE]))
    except ValueError, RecursionError:
        decode_json(data, schema, source, EXPECTED)  # raises with the row's index in the file
        raise


def _build_table(batches: Iterator[list[_Row]], source: str) -> ResultsTable:
    image_encoder, class_encoder, columns = KeyEncoder(), KeyEncoder(), []
    file_names: dict[Id, Any] = {}
    has_bbox = False
    for batch_index, rows in enumerate(batches):
        first = batch_index * BATCH_SIZE
        boxes = [row.bbox or _get_rotated_box(row, index, source) for index, row in enumerate(rows, first)]
        scores = [
            _get_other_score(row, index, source) if row.score is msgspec.UNSET else row.score
            for index, row in enumerate(rows, first)
        ]
        image_keys = [row.image_id for row in rows]
        if rows and isinstance(rows[0].file_name, str):
            # Ultralytics gives `7.jpg`, `007.jpg` and `7.png` the same id, so only the names tell them apart.
            for index, row in enumerate(rows):
                if file_names.setdefault(row.image_id, row.file_name) != row.file_name:
                    image_keys[index] = str(row.file_name)
                    file_names[image_keys[index]] = row.file_name
        has_bbox = has_bbox or any(row.bbox for row in rows)
        images = image_encoder.encode_keys(image_keys)
        classes = class_encoder.encode_keys([row.category_id for row in rows])
        columns.append((images, classes, stack_boxes(boxes), np.array(scores, np.float64)))
    images, classes, all_boxes, all_scores = map(np.concatenate, zip(*columns, strict=True))
    names = [name for key in image_encoder if isinstance(name := file_names.get(key), str)]
    return ResultsTable(
        source,
        list(image_encoder),
        list(class_encoder),
        images,
        classes,
        all_boxes,
        all_scores,
        box_format=None if has_bbox else "xywh",
        file_names=names if len(names) == len(image_encoder) else None,
    )


def _get_rotated_box(row: _Row, index: int, source: str) -> Box:
    """Return the upright xywh box around Ultralytics' `poly` corners, or its `rbox` (angle in radians)."""
    try:
        if row.poly is not None:
            return enclose_points(msgspec.convert(row.poly, _Polygon, strict=False))
        x, y, width, height, angle = msgspec.convert(row.rbox, list[float], strict=False)
    except ValueError:
        raise InvalidInputError(
            f"{source}: detection {index} has no `bbox`, and no valid `poly` or `rbox`. Masks and keypoints "
            "are not scored; give the file of boxes"
        ) from None
    with np.errstate(all="ignore"):  # a box that is not finite is reported later
        boxes = enclose_rotated_boxes(
            np.array([(x - width / 2, y - height / 2, width, height)]), np.array([angle])
        )
    return tuple(boxes[0].tolist())


def _get_other_score(row: _Row, index: int, source: str) -> float:
    """Return the row's `confidence`, or the `score` among its `attributes`, where CVAT keeps it."""
    attributes = row.attributes if isinstance(row.attributes, dict) else {}
    try:
        return msgspec.convert(attributes.get("score", row.confidence), float, strict=False)
    except ValueError:
        raise InvalidInputError(
            f"{source}: detection {index} has no `score`, which AP ranks detections by. Export the "
            "confidences too; if this file holds the labels, give it before the results"
        ) from None
