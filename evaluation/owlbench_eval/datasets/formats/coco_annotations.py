"""The `annotations` of a COCO file as `GroundTruth`, with a notice for each kind of change."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import format_count
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.boxes import (
    Box,
    enclose_rotated_boxes,
    stack_boxes,
    validate_boxes,
    validate_rows,
)
from owlbench_eval.datasets.formats.json_file import decode_json
from owlbench_eval.datasets.formats.segmentation import compute_segmentation_box
from owlbench_eval.datasets.ids import IdIndex
from owlbench_eval.datasets.model import GroundTruth, Id


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: float | bool | None = None
    ignore: Any = None
    attributes: Any = None  # CVAT's
    rotation: Any = None  # FiftyOne moves CVAT's attributes into the annotation


class _Mask(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _MaskDocument(msgspec.Struct):
    annotations: list[_Mask]


@dataclass(frozen=True)
class AnnotationReader:
    rows: list[Annotation]
    data: bytes  # the file's content
    path: Path
    is_detectron2: bool  # a `bbox` of 5 numbers is centre x, centre y, width, height and degrees
    has_crowds: bool  # False for LVIS, whose protocol does not read `iscrowd`
    masks_are_crowds: bool  # the exporter sets `iscrowd` on any mask that it writes as RLE
    notices: list[str] = field(default_factory=list)

    @np.errstate(over="ignore", invalid="ignore")  # a box or an area that is not finite is refused
    def read_ground_truth(self, image_index: IdIndex, class_index: IdIndex) -> GroundTruth:
        """Return the boxes, and append to `notices`. Raises `InvalidInputError` for an invalid row."""
        rows = self.rows
        images = image_index.get_indices([row.image_id for row in rows])
        classes = class_index.get_indices([row.category_id for row in rows])
        for id_index, key, table in (
            (image_index, "image_id", "images"),
            (class_index, "category_id", "categories"),
        ):
            if id_index.unknown_ids:
                raise InvalidInputError(
                    f"{self.path} has boxes whose {key} is unknown: {id_index.format_unknown_ids()}; "
                    f"add these to `{table}`, or remove their boxes"
                )
        is_ignored, degrees = np.zeros(len(rows), bool), np.zeros(len(rows))
        for index in [i for i, row in enumerate(rows) if row.ignore or row.attributes or row.rotation]:
            row = rows[index]
            attributes = row.attributes if isinstance(row.attributes, dict) else {}
            is_ignored[index] = _parse_number(row.ignore) > 0 or row.ignore in ("true", "True")
            degrees[index] = _parse_number(attributes.get("rotation", row.rotation))
        boxes = self._read_boxes(degrees)
        is_crowd = self._read_crowds()
        self._add_notice(is_ignored, "with `ignore` set: neither found nor missed")
        return GroundTruth(
            images, classes, boxes, self._read_areas(boxes), is_crowd | is_ignored, is_ignored & ~is_crowd
        )

    def _read_boxes(self, degrees: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the (G, 4) upright boxes. `degrees` (G,) has each box's rotation about its centre."""
        try:
            boxes = stack_boxes([row.bbox for row in self.rows])  # type: ignore[misc]
        except struct.error, TypeError:  # some `bbox` is not 4 numbers
            boxes = stack_boxes(self._parse_box(index, degrees) for index in range(len(self.rows)))
        is_from_mask = np.zeros(len(boxes), bool)
        for index in np.flatnonzero((boxes[:, 2] == 0) & (boxes[:, 3] == 0)).tolist():
            if box := self._read_mask_box(index):
                boxes[index], is_from_mask[index] = box, True
            elif self.rows[index].bbox is None or not any(row.bbox for row in self.rows):
                # Among other boxes, `[]` is an empty one, which is dropped with a notice.
                raise InvalidInputError(
                    f"{self.path}: annotations[{index}].bbox is missing or empty, and there is no "
                    "`segmentation` to take it from; add the box, or remove the annotation"
                )
        self._add_notice(is_from_mask, "with no `bbox`, or one of size 0: taken from the `segmentation`")
        validate_boxes(boxes, self.path, self._describe_row)

        is_rotated = degrees % 180 != 0
        for index in np.flatnonzero(is_rotated).tolist():
            # CVAT rotates only rectangles, which have no mask; a polygon's `bbox` already encloses it.
            is_rotated[index] = len(self.rows[index].bbox or ()) == 5 or not self._read_mask_box(index)
        boxes[is_rotated] = enclose_rotated_boxes(boxes[is_rotated], np.radians(degrees[is_rotated]))
        self._add_notice(
            is_rotated, "with a rotation: scored as the upright box that encloses the rotated one"
        )
        return boxes

    def _parse_box(self, index: int, degrees: NDArray[np.float64]) -> Box:
        """Return a row's unrotated xywh box, of size 0 if it has none, and write any angle to `degrees`."""
        match self.rows[index].bbox:
            case None | ():
                return 0, 0, 0, 0
            case x, y, width, height:
                return x, y, width, height
            case x, y, width, height, angle if self.is_detectron2 and np.isfinite(angle):
                degrees[index] = angle
                return x - width / 2, y - height / 2, width, height
        raise InvalidInputError(
            f"{self.path}: the `bbox` of {self._describe_row(index)}, is not [x, y, width, height]. Tools "
            "differ in what other forms mean, so write a rotated box as a `segmentation` polygon without a "
            "`bbox`, or as 4 numbers with `rotation` in degrees about its centre"
        )

    @cached_property
    def _masks(self) -> list[_Mask]:
        """Decode the file again for its masks, on first use."""
        return decode_json(self.data, _MaskDocument, self.path, "COCO annotations").annotations

    def _read_mask_box(self, index: int) -> Box | None:
        try:
            return compute_segmentation_box(self._masks[index].segmentation)
        except ValueError as error:
            raise InvalidInputError(
                f"{self.path}: annotations[{index}].segmentation is not COCO's polygons or RLE: {error}"
            ) from error

    def _read_areas(self, boxes: NDArray[np.float64]) -> NDArray[np.float64]:
        areas = np.array([row.area for row in self.rows], np.float64)  # NaN where missing
        box_areas = boxes[:, 2] * boxes[:, 3]
        validate_rows(
            np.isinf(areas) | (areas < 0) | ~np.isfinite(box_areas),
            "whose area is negative or not finite",
            self.path,
            self._describe_row,
        )
        self._add_notice(
            (areas == 0) & (box_areas > 0), "with an `area` of 0: width × height is used instead"
        )
        return np.where(areas > 0, areas, box_areas)

    def _read_crowds(self) -> NDArray[np.bool_]:
        is_crowd = np.array([row.iscrowd for row in self.rows], bool)
        if not self.has_crowds:
            self._add_notice(
                is_crowd, "with `iscrowd` set: scored as ordinary boxes, because LVIS has no crowds"
            )
            return np.zeros_like(is_crowd)
        if self.masks_are_crowds:
            self._add_notice(
                is_crowd,
                "with `iscrowd` set: neither found nor missed. CVAT and supervision also set it on a single "
                "object's mask; to score those, change it to 0",
            )
        return is_crowd

    def _add_notice(self, mask: NDArray[np.bool_], text: str) -> None:
        if count := int(np.count_nonzero(mask)):
            self.notices.append(f"{self.path} has {format_count(count, 'box', 'boxes')} {text}.")

    def _describe_row(self, index: int) -> str:
        row = self.rows[index]
        return f"annotations[{index}] on image {row.image_id!r}, {list(row.bbox or ())}"


def _parse_number(value: Any) -> float:
    """Return a finite number, or one written as text, as a float; 0 for any other value."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return 0
