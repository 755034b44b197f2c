"""Example images for report.html: one embedded JPEG thumbnail per image, with boxes as SVG overlays."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from owlbench.boxes import convert_xyxy_to_xywh
from owlbench.drawing import Rectangle, position_caption
from owlbench.errors import InvalidImageError
from owlbench.images import ImageHeader, open_image
from owlbench_eval.datasets import to_upright
from owlbench_eval.report.schema import Example, Panel, ReportData

_MAX_SIDE = 560  # pixels, of a picture's longer side
_MAX_EXAMPLES = 60  # in total, which limits the embedded images to a few MB
_CHARACTER_WIDTH, _CAPTION_HEIGHT, _CAPTION_PADDING = 7.8, 14, 3  # pixels, for the font in report.css


@dataclass(frozen=True)
class BoxOverlay:
    outcome: str
    xywh: tuple[float, float, float, float]
    text: str
    text_origin: tuple[int, int]  # the left end of the baseline
    is_caption_visible: bool  # False if it would overlap an earlier caption; it is then shown on hover


@dataclass(frozen=True)
class Picture:
    index: int
    header: ImageHeader
    jpeg_base64: str

    @property
    def scale(self) -> float:
        """Return the factor from upright image pixels to SVG units."""
        return _MAX_SIDE / max(self.header.width, self.header.height)

    @property
    def size(self) -> tuple[float, float]:
        return round(self.header.width * self.scale, 1), round(self.header.height * self.scale, 1)

    def make_overlays(self, example: Example, panel: Panel) -> list[BoxOverlay]:
        """Return the panel's boxes in SVG units, by descending area, so that small boxes are drawn on top."""
        boxes_xyxy = np.array([box.xyxy for box in panel.boxes], np.float64).reshape(-1, 4)
        boxes_xywh = convert_xyxy_to_xywh(to_upright(boxes_xyxy, example.size, self.header) * self.scale)
        overlays, captions = list[BoxOverlay](), list[Rectangle]()
        for box, xywh in zip(panel.boxes, boxes_xywh.round(1).tolist(), strict=True):
            text = box.label if box.score is None else f"{box.label} {box.score:.2f}"
            size = _CHARACTER_WIDTH * len(text) + 2 * _CAPTION_PADDING, _CAPTION_HEIGHT
            caption, is_visible = position_caption(xywh, size, self.size[0], captions, row_count=1)
            captions += [caption] if is_visible else []
            origin = round(caption[0] + _CAPTION_PADDING), round(caption[3] - _CAPTION_PADDING)
            overlays.append(BoxOverlay(box.outcome, tuple(xywh), text, origin, is_visible))
        return sorted(overlays, key=lambda overlay: -overlay.xywh[2] * overlay.xywh[3])


def build_gallery(report: ReportData) -> tuple[dict[str, list[Example]], dict[str, Picture]]:
    """Return the examples by run name, and their pictures by file name. Unreadable images are omitted."""
    if not (image_directory := report.protocol.get("image_folder")):
        return {}, {}
    by_run: dict[str, list[Example]] = {}
    for example in report.examples:
        examples = by_run.setdefault(example.panels[-1].run, [])
        if len(examples) * max(len(report.comparisons), 1) < _MAX_EXAMPLES:
            examples.append(example)
    names = list(dict.fromkeys(example.file_name for examples in by_run.values() for example in examples))
    with ThreadPoolExecutor(2) as executor:  # bounds the memory for large images
        thumbnails = executor.map(
            _load_picture, range(len(names)), (Path(image_directory, name) for name in names)
        )
    pictures = {name: picture for name, picture in zip(names, thumbnails, strict=True) if picture}
    readable = {
        run: [example for example in examples if example.file_name in pictures]
        for run, examples in by_run.items()
    }
    return {run: examples for run, examples in readable.items() if examples}, pictures


def _load_picture(index: int, path: Path) -> Picture | None:
    try:
        source = open_image(path)
        image = source.decode_pixels(min_size=(_MAX_SIDE, _MAX_SIDE))
    except InvalidImageError:
        return None
    scale = min(_MAX_SIDE / max(image.size), 1)
    width, height = (max(round(side * scale), 1) for side in image.size)  # `thumbnail` may round a side to 0
    image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    image.info.clear()  # the page is shared, so metadata such as JPEG comments is removed
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=70)
    return Picture(index, source.header, base64.b64encode(jpeg.getvalue()).decode())
