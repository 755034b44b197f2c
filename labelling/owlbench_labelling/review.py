"""`--top`: contact sheets of each class's highest-scoring boxes, and of those nearest its threshold."""

import heapq
import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from owlbench._internal.files import write_atomic
from owlbench._internal.text import claim_unique_name, escape_unprintable, sanitize_file_stem
from owlbench.drawing import draw
from owlbench.images import open_image
from owlbench.request import DetectionRequest
from owlbench_eval.outputs import OutputDirectory
from owlbench_labelling.annotated_images import encode_marked_jpeg, has_jpeg_mark
from owlbench_labelling.records import DetectionRecord, ImageRecord, make_detections
from owlbench_labelling.sources import ImageListing, make_marked_directory

SHEET_GROUP = "top"
_INDEX_NAME = "top/top.json"
_KINDS = ("best", "borderline")
_CELL_SIDE, _CAPTION_HEIGHT = 300, 22  # pixels
_MAX_COLUMNS = 5


class _Candidate(NamedTuple):
    priority: float
    image: str  # unique within a heap, so `detection` is never compared
    detection: DetectionRecord


class ReviewSheets:
    """Heaps of the top `image_count` boxes per class and kind, with at most one per image, for variety."""

    def __init__(self, image_count: int, request: DetectionRequest, output: OutputDirectory) -> None:
        """Raise InvalidInputError if a sheet of any class would replace a file that `output` protects."""
        self._image_count, self._options, self._output = image_count, request.options, output
        used_stems: set[str] = set()
        self._stems = {
            label: claim_unique_name(sanitize_file_stem(label), used_stems)
            for label in sorted(request.vocabulary.classes)
        }
        self._heaps: defaultdict[str, dict[str, list[_Candidate]]] = defaultdict(
            lambda: {kind: [] for kind in _KINDS}
        )
        sheet_names = (f"top/{stem}.{kind}.jpg" for stem in self._stems.values() for kind in _KINDS)
        output.validate_targets([_INDEX_NAME, *sheet_names])

    def add_record(self, record: ImageRecord) -> None:
        detections = record["detections"]
        self._push_candidates(
            "best", record["image"], [(detection["score"], detection) for detection in detections]
        )
        with_near_misses = detections + record.get("near_misses", [])
        by_proximity = [
            (-abs(detection["score"] - self._options.get_threshold(detection["label"])), detection)
            for detection in with_near_misses
        ]
        self._push_candidates("borderline", record["image"], by_proximity)

    def save_sheets(self, listing: ImageListing) -> Path:
        """Write a sheet per class and kind, and `top.json`, which lists their boxes. Return the directory."""
        output, sheets = self._output, []
        for label, heaps in sorted(self._heaps.items()):
            for kind, heap in heaps.items():
                if candidates := sorted(heap, reverse=True):
                    name = f"{self._stems[label]}.{kind}.jpg"
                    write_atomic(
                        output.staging_directory / "top" / name,
                        encode_marked_jpeg(_draw_sheet(candidates, listing)),
                    )
                    boxes = [{"image": candidate.image, **candidate.detection} for candidate in candidates]
                    sheets.append({"class": label, "kind": kind, "sheet": name, "boxes": boxes})
        write_atomic(output.staging_directory / _INDEX_NAME, json.dumps(sheets, indent=1))
        make_marked_directory(output.path / "top")
        output.commit_group(SHEET_GROUP, archive=False, last=_INDEX_NAME)
        return output.path / "top"

    def _push_candidates(
        self, kind: str, image: str, prioritized: list[tuple[float, DetectionRecord]]
    ) -> None:
        best_by_class = {
            detection["label"]: _Candidate(priority, image, detection)
            for priority, detection in sorted(prioritized, key=lambda pair: pair[0])
        }
        for label, candidate in best_by_class.items():
            heap = self._heaps[label][kind]
            (heapq.heappush if len(heap) < self._image_count else heapq.heappushpop)(heap, candidate)


def adopt_legacy_sheets(output: OutputDirectory) -> None:
    """Add version 0.1's sheets to the manifest: the marked JPEGs that `top.json` lists."""
    if output.manifest.has_group(SHEET_GROUP) or not (output.path / _INDEX_NAME).is_file():
        return
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        text = (output.path / _INDEX_NAME).read_text()
        sheets = json.loads(text)
        names = [f"top/{Path(sheet['sheet']).name}" for sheet in sheets]
        if isinstance(sheets, list) and text == json.dumps(sheets, indent=1):
            marked_names = [name for name in names if has_jpeg_mark(output.path / name)]
            output.adopt_files(SHEET_GROUP, [_INDEX_NAME, *marked_names])


def _draw_sheet(candidates: list[_Candidate], listing: ImageListing) -> Image.Image:
    column_count = min(len(candidates), _MAX_COLUMNS)
    sheet = Image.new(
        "RGB",
        (
            column_count * _CELL_SIDE,
            math.ceil(len(candidates) / column_count) * (_CELL_SIDE + _CAPTION_HEIGHT),
        ),
        "white",
    )
    context, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, candidate in enumerate(candidates):
        left, top = index % column_count * _CELL_SIDE, index // column_count * (_CELL_SIDE + _CAPTION_HEIGHT)
        sheet.paste(_draw_crop(listing.get_path(candidate.image), candidate.detection), (left + 2, top + 2))
        context.text(
            (left + 3, top + _CELL_SIDE), escape_unprintable(candidate.image)[-38:], fill="black", font=font
        )
    return sheet


def _draw_crop(path: Path, detection: DetectionRecord) -> Image.Image:
    """Return a crop of 1.5 times the box's longer side, resized to fit a cell, with the box drawn."""
    image = open_image(path).decode_pixels()
    left, top, right, bottom = detection["box"]
    side = max(64, 1.5 * max(right - left, bottom - top))
    width, height = min(side, image.width), min(side, image.height)
    x = min(max((left + right - width) / 2, 0), image.width - width)
    y = min(max((top + bottom - height) / 2, 0), image.height - height)
    scale = (_CELL_SIDE - 4) / max(width, height)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    detections = make_detections([detection], *size)
    return draw(
        image.resize(size, box=(x, y, x + width, y + height)),
        replace(detections, boxes=((detections.boxes - [x, y, x, y]) * scale).astype("f")),
    )
