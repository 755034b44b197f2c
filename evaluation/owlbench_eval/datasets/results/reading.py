"""A `Reading` says what a results file's numbers mean. A `Binding` applies it to a data set."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import format_count, format_list, quote_value
from owlbench.boxes import convert_xywh_to_xyxy, convert_xyxy_to_xywh
from owlbench.errors import InvalidImageError, InvalidInputError, Parameter
from owlbench.images import ImageHeader, read_header
from owlbench_eval.datasets.formats.boxes import validate_boxes
from owlbench_eval.datasets.frames import fits_frame, to_label_frame
from owlbench_eval.datasets.ids import UNKNOWN
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.datasets.model_labels import rank_scores
from owlbench_eval.datasets.results.box_formats import BOX_FORMATS, Boxes, convert_to_xywh, get_label_format
from owlbench_eval.datasets.results.keys import (
    CLASS_SCHEMES,
    IMAGE_SCHEMES,
    KeyMap,
    map_class_keys,
    map_image_keys,
)
from owlbench_eval.datasets.results.table import ResultsTable

AUTO = "auto"
CHOICES = {  # for each field of `Reading`, its values and their descriptions
    "box_format": BOX_FORMATS,
    "class_ids": CLASS_SCHEMES,
    "image_ids": IMAGE_SCHEMES,
    "label_box_format": BOX_FORMATS,
}


class Reading(NamedTuple):
    box_format: str = AUTO
    class_ids: str = AUTO
    image_ids: str = AUTO
    label_box_format: str = AUTO

    def validate_fields(self) -> Reading:
        for field, value in self._asdict().items():
            if value not in (AUTO, *CHOICES[field]):
                choices = ", ".join([AUTO, *CHOICES[field]])
                raise InvalidInputError(
                    Parameter(field), f" must be one of {choices}, not {quote_value(value)}"
                )
        return self

    def list_changes(self, other: Reading) -> list[str]:
        """Return the names of the fields in which `other` differs."""
        return [field for field, a, b in zip(self._fields, self, other, strict=True) if a != b]


@dataclass(frozen=True, eq=False)
class Binding:
    """A table and the data set that it is scored on."""

    table: ResultsTable
    dataset: Dataset

    @cached_property
    def map_images(self) -> Callable[[str], KeyMap]:
        return cache(partial(map_image_keys, self.table, self.dataset))

    @cached_property
    def map_classes(self) -> Callable[[str], KeyMap]:
        return cache(partial(map_class_keys, self.table, self.dataset))

    def get_literal_reading(self, requested: Reading) -> Reading:
        """Return `requested`, with each `auto` replaced by what the file's format implies."""
        table = self.table
        image_ids = "name"
        labels_lack_names = self.dataset.file_names[0] == repr(self.dataset.image_ids[0])  # an integer id
        if not table.file_names or labels_lack_names:
            unknown_count = (self.map_images("exact") == UNKNOWN).sum()
            if not unknown_count or unknown_count <= (self.map_images("name") == UNKNOWN).sum():
                image_ids = "exact"
        class_ids = "index0" if table.has_class_indices and self.dataset.format != "yolo" else "exact"
        has_text_keys = any(isinstance(key, str) and not key.isdecimal() for key in table.class_keys)
        if table.class_names or (has_text_keys and UNKNOWN in self.map_classes("exact")):
            class_ids = "name"
        defaults = Reading("xywh", class_ids, image_ids, get_label_format(self.dataset))
        reading = Reading(*(a if a != AUTO else b for a, b in zip(requested, defaults, strict=True)))
        return reading._replace(box_format=table.box_format or reading.box_format)

    @cached_property
    def image_sizes(self) -> NDArray[np.int64]:
        """Return the (I, 2) sizes that fractions refer to; 0 where neither labels nor image files tell.

        Formats that define fractions take them of the upright image, whatever the frame of the labels.
        """
        sizes = self.dataset.sizes.copy()
        is_upright = (self.table.box_format or "").endswith("n") and self.dataset.format != "yolo"
        for index in np.flatnonzero(is_upright | ~sizes.all(axis=1)).tolist():
            if (header := self._read_header(index)) and fits_frame(sizes[index], header):
                sizes[index] = header.width, header.height
        return sizes

    def convert_boxes(self, values: Boxes, images: NDArray[np.int32], box_format: str) -> Boxes:
        """Return `values` as xywh in pixels. `images` (N,) are indices in the data set."""
        sizes = self.image_sizes[images] if box_format.endswith("n") else np.empty((0, 2))
        return convert_to_xywh(values, box_format, sizes)

    def convert_to_results(
        self, reading: Reading, max_detections: int | None
    ) -> tuple[Results, NDArray[np.int64]]:
        """Return the detections on the data set's images and classes, and each image's (I,) row count.

        The counts include the rows of other classes. Raises `InvalidInputError` for an invalid box.
        """
        table, image_map = self.table, self.map_images(reading.image_ids)
        class_map = self.map_classes(reading.class_ids)
        images, classes = image_map.take(table.images), class_map.take(table.classes)
        boxes = self.convert_boxes(table.boxes, images.clip(0), reading.box_format)
        validate_boxes(boxes, table.source, lambda index: f"detection {index}, {table.boxes[index].tolist()}")
        results, is_included = Results(images, classes, boxes, table.scores), image_map >= 0
        key_counts = np.bincount(table.images, minlength=len(image_map))
        row_counts = np.bincount(image_map[is_included], key_counts[is_included], len(self.dataset.image_ids))
        if not is_included.all() or (class_map < 0).any():
            is_kept, protocol = (images >= 0) & (classes >= 0), self.dataset.protocol
            if protocol.has_image_limit:  # over all classes, so that a class's AP is the same in a subset
                is_kept &= rank_scores(images, table.scores) < (max_detections or protocol.max_detections)
            results = results.select_rows(np.flatnonzero(is_kept))
        if reading.box_format.endswith("n"):
            if not (has_size := self.image_sizes[results.images].all(axis=1)).all():
                raise InvalidInputError(
                    f"{table.source} has fractions of the image size, but {self.dataset.source} states "
                    f"no size for {self.dataset.file_names[results.images[~has_size][0]]}; give ",
                    Parameter("images"),
                )
            results = self._move_to_label_frame(results, self.image_sizes)
        elif table.sizes is not None:
            sizes = np.zeros(self.dataset.sizes.shape)
            sizes[image_map[is_included]] = table.sizes[is_included]
            results = self._move_to_label_frame(results, sizes)
        return results, row_counts.astype(np.int64)

    def _move_to_label_frame(self, results: Results, sizes: NDArray[np.number]) -> Results:
        """Rotate the boxes of images whose (I, 2) `sizes` differ from the labels' by EXIF rotation."""
        stated = self.dataset.sizes
        indices = np.flatnonzero(
            ((sizes > 0) & (stated > 0) & (np.abs(sizes - stated) >= 1)).any(axis=1)
        ).tolist()
        if not indices:
            return results
        boxes, mismatches = results.boxes_xywh.copy(), []
        for index in indices:
            header = self._read_header(index)
            if (
                header
                and fits_frame(stated[index], header)
                and (sizes[index] == (header.width, header.height)).all()
            ):
                rows = results.images == index
                rotated = to_label_frame(convert_xywh_to_xyxy(boxes[rows]), stated[index], header)
                boxes[rows] = convert_xyxy_to_xywh(rotated)
            else:
                size, label_size = ("{:g} × {:g}".format(*each[index]) for each in (sizes, stated))
                mismatches.append(f"{self.dataset.file_names[index]} ({size} against {label_size})")
        if mismatches:
            raise InvalidInputError(
                f"{self.table.source} and {self.dataset.source} state different sizes for "
                f"{format_count(len(mismatches), 'image')}: {format_list(mismatches)}. Run the detector "
                "on the labelled files; if they have EXIF rotation, give ",
                Parameter("images"),
            )
        return replace(results, boxes_xywh=boxes)

    def _read_header(self, index: int) -> ImageHeader | None:
        if self.dataset.image_folder:
            with suppress(InvalidImageError):
                return read_header(self.dataset.image_path(index))
        return None
