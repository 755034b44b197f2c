"""Detections as one JSON record per image, as `owlbench detect` and Darknet write them."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from owlbench.boxes import convert_xyxy_to_xywh
from owlbench_eval.datasets.formats.boxes import Box, stack_boxes
from owlbench_eval.datasets.formats.json_file import decode_json
from owlbench_eval.datasets.ids import validate_unique
from owlbench_eval.datasets.results.table import KeyEncoder, ResultsTable


class _Detection(msgspec.Struct, gc=False):
    label: str
    score: float
    box: Box  # xyxy in pixels of the upright image


class _Record(msgspec.Struct, gc=False):
    image: str
    width: int
    height: int
    detections: list[_Detection]


class _DarknetBox(msgspec.Struct, gc=False):
    center_x: float
    center_y: float
    width: float
    height: float


class _DarknetObject(msgspec.Struct, gc=False, rename={"label": "name", "score": "confidence"}):
    class_id: int
    label: str
    relative_coordinates: _DarknetBox
    score: float

    @property
    def box(self) -> Box:
        return msgspec.structs.astuple(self.relative_coordinates)


class _DarknetFrame(msgspec.Struct, gc=False):
    filename: str
    objects: list[_DarknetObject]


def parse_detect_records(data: bytes, source: str) -> ResultsTable:
    """Return the table of a JSON list of `detect`'s image records."""
    records = decode_json(data, list[_Record], source, "the output of `owlbench detect`")
    table = _build_table(
        source, [each.image for each in records], [each.detections for each in records], "xywh"
    )
    notice = (
        f"{source} has only the detections above the threshold of `detect`. If that was not 0, its AP is "
        "lower than `evaluate` would report."
    )
    sizes = np.array([(each.width, each.height) for each in records], np.float64).reshape(-1, 2)
    return replace(table, boxes=convert_xyxy_to_xywh(table.boxes), sizes=sizes, notices=(notice,))


def parse_darknet_frames(data: bytes, source: str) -> ResultsTable:
    """Return the table of the file that `darknet detector test -out` writes."""
    frames = decode_json(data, list[_DarknetFrame], source, "Darknet's results for image files")
    rows = [frame.objects for frame in frames]
    table = _build_table(source, [frame.filename for frame in frames], rows, "cxcywhn")
    class_ids = {row.label: row.class_id for frame_rows in rows for row in frame_rows}
    return replace(table, class_keys=list(class_ids.values()))


def _build_table(
    source: str,
    names: list[str],
    rows_by_image: Sequence[Sequence[_Detection | _DarknetObject]],
    box_format: str,
) -> ResultsTable:
    validate_unique(names, "images", source)
    rows, encoder = [row for image_rows in rows_by_image for row in image_rows], KeyEncoder()
    images = np.arange(len(names), dtype=np.int32).repeat(list(map(len, rows_by_image)))
    classes, labels = encoder.encode_keys([row.label for row in rows]), list(encoder)
    boxes, scores = stack_boxes(row.box for row in rows), np.array([row.score for row in rows], np.float64)
    return ResultsTable(
        source, names, labels, images, classes, boxes, scores, box_format, names, labels, lists_images=True
    )
