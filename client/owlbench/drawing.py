"""Drawing detections on an image."""

import colorsys
from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw, ImageFont

from owlbench._internal.text import escape_unprintable
from owlbench.detections import Detections
from owlbench.images import ImageInput, open_image

Rectangle = tuple[float, float, float, float]  # xyxy

_MAX_AVOIDED_CAPTIONS = 50  # bounds the cost of caption placement


def draw(image: ImageInput, detections: Detections, *, bgr: bool = False) -> Image.Image:
    """Return a copy of the upright image with each detection's box, label and score, highest on top."""
    canvas = open_image(image, bgr=bgr).decode_pixels().copy()
    context = ImageDraw.Draw(canvas)
    font_size = max(11, round(max(canvas.size) / 45))
    font, padding = ImageFont.load_default(font_size), max(2, font_size // 6)
    scale = [canvas.width / detections.width, canvas.height / detections.height] * 2
    boxes = (detections.boxes * scale).tolist()
    colours = [_get_class_colour(class_id) for class_id in detections.class_ids.tolist()]
    for index in reversed(range(len(detections))):
        context.rectangle(boxes[index], outline=colours[index], width=padding)
    captions = [
        f"{escape_unprintable(label)} {score:.2f}"
        for label, score in zip(detections.labels, detections.scores, strict=True)
    ]
    height, rectangles = font_size + 2 * padding, list[Rectangle]()
    for caption, box in zip(captions, boxes, strict=True):
        size = context.textlength(caption, font) + 2 * padding, height
        rectangles.append(position_caption(box, size, canvas.width, rectangles[:_MAX_AVOIDED_CAPTIONS], 3)[0])
    for caption, rectangle, colour in reversed(list(zip(captions, rectangles, colours, strict=True))):
        context.rectangle(rectangle, fill=colour)
        origin = rectangle[0] + padding, rectangle[1] + height / 2
        context.text(origin, caption, fill="black", font=font, anchor="lm")
    return canvas


def position_caption(
    box: Sequence[float],
    size: tuple[float, float],
    image_width: float,
    others: Iterable[Rectangle],
    row_count: int,
) -> tuple[Rectangle, bool]:
    """Return the xyxy rectangle of a caption at `box`'s top left, and whether it overlaps none of `others`.

    `size` is the caption's (width, height) in pixels. Of `row_count` rows, from just above the box downwards,
    the first without overlap is chosen, or else the first row.
    """
    width, height = size
    left, top = max(0, min(box[0], image_width - width)), max(0, box[1] - height)
    neighbours = [other for other in others if left < other[2] and other[0] < left + width]
    rows = [(left, top + row * height, left + width, top + (row + 1) * height) for row in range(row_count)]
    free_rows = [row for row in rows if all(row[1] >= other[3] or other[1] >= row[3] for other in neighbours)]
    return (free_rows or rows)[0], bool(free_rows)


def _get_class_colour(class_id: int) -> tuple[int, int, int]:
    """Return a light colour for black text. Consecutive ids are a golden angle apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + class_id * 0.382) % 1, 0.62, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)
