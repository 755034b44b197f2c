"""An example box: a query that is given as part of an image, not as words."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from owlbench._internal.file_signature import get_file_signature
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.images import ImageInput, get_image_name, open_image, read_image_file
from owlbench.limits import MAX_EXAMPLES
from owlbench.vocabulary.names import match_names, validate_texts

Box = tuple[float, float, float, float]

_MAX_OVERHANG = 0.05  # of the image's side; labelling tools let a box pass the edge slightly


@dataclass(frozen=True)
class ImageFile:
    """An image file's content, as read when its example was created."""

    content: bytes = field(repr=False, compare=False)
    digest: str  # the SHA-256 of `content`, in hexadecimal
    width: int  # upright
    height: int


# By path and status, or by content, so that the examples in one image read, hash and store it once.
_image_files: WeakValueDictionary[object, ImageFile] = WeakValueDictionary()


@dataclass(frozen=True, init=False)
class Example:
    """A box around one object of a class, or with `negative`, around something that is not one.

    `image` is a path, bytes, a PIL image or an array, as for `detect`, and is read now. `box` is left, top,
    right and bottom, in pixels of the upright image.
    """

    image: Path | bytes = field(repr=False, compare=False)  # an absolute path, or a file's content
    box: Box
    negative: bool
    file: ImageFile = field(init=False)

    def __init__(
        self, image: ImageInput, box: Iterable[float], negative: bool = False, *, bgr: bool = False
    ) -> None:
        if negative not in (True, False):
            raise InvalidInputError(f"an example's `negative` must be a bool, not {quote_value(negative)}")
        source = _normalize_image(image, bgr)
        try:
            file = _load_image_file(source)
        except InvalidImageError as error:  # not the error of an image to detect in, which a caller may skip
            raise InvalidInputError(f"example image: {error}") from error
        box = _validate_box(box, file, get_image_name(image) or "its image")
        vars(self).update(image=source, box=box, negative=bool(negative), file=file)

    def is_current(self) -> bool:
        """Return whether `image`, if it is a path, is unchanged since it was read."""
        return _image_files.get(_make_cache_key(self.image)) is self.file


ExamplesByClass = Mapping[str, Example | Iterable[Example]]


def validate_examples(examples: ExamplesByClass, classes: Iterable[str]) -> dict[str, tuple[Example, ...]]:
    """Return `examples`, with each key spelled as the one of `classes` that it matches, if any."""
    if not isinstance(examples, Mapping):
        raise InvalidInputError(f"examples must map each class to its examples, not {quote_value(examples)}")
    class_names = match_names(classes, validate_texts(examples, "class"))
    validated: dict[str, tuple[Example, ...]] = {}
    for key, value in examples.items():
        entries = tuple(value) if isinstance(value, Iterable) else (value,)
        if not entries or not all(isinstance(entry, Example) for entry in entries):
            raise InvalidInputError(
                f"the examples of {quote_value(key)} must be one or more Example(image, box), "
                f"not {quote_value(value)}"
            )
        name = class_names.get(key, key)
        validated[name] = validated.get(name, ()) + entries
    validate_example_count(sum(map(len, validated.values())))
    return validated


def validate_example_count(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise InvalidInputError(
            f"{count:,} examples are over the limit of {MAX_EXAMPLES:,}; tune on that many boxes instead"
        )


def _normalize_image(image: ImageInput, bgr: bool) -> Path | bytes:
    """Return `image` as an absolute path or a file's content. Pixels are encoded losslessly."""
    if not bgr and isinstance(image, str | os.PathLike):
        return Path(image).absolute()
    if not bgr and isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    buffer = io.BytesIO()
    pixels = open_image(image, bgr=bgr).decode_pixels()
    pixels.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _make_cache_key(image: Path | bytes) -> object:
    return image if isinstance(image, bytes) else get_file_signature(image)


def _load_image_file(image: Path | bytes) -> ImageFile:
    key = _make_cache_key(image)
    if file := _image_files.get(key):
        return file
    content = image if isinstance(image, bytes) else read_image_file(image)
    try:
        header = open_image(content).header
    except InvalidImageError as error:
        raise InvalidImageError(f"{image}: " if isinstance(image, Path) else "", str(error)) from error
    file = ImageFile(content, hashlib.sha256(content).hexdigest(), header.width, header.height)
    return _image_files.setdefault(key, file)


def _validate_box(box: Iterable[float], file: ImageFile, image_name: str) -> Box:
    convention = "a box is left, top, right, bottom, in pixels of the upright image"
    try:
        left, top, right, bottom = values = tuple(map(float, () if isinstance(box, str | bytes) else box))
    except (TypeError, ValueError, OverflowError):
        raise InvalidInputError(
            f"the example box {quote_value(box)} in {image_name} is not four numbers; {convention}"
        ) from None
    overhang = max(-left / file.width, -top / file.height, right / file.width - 1, bottom / file.height - 1)
    if not all(map(math.isfinite, values)):
        problem = "is not finite"
    elif right <= left or bottom <= top:
        problem = "has no area"
    elif overhang > _MAX_OVERHANG or left >= file.width or top >= file.height or min(right, bottom) <= 0:
        problem = f"is not inside its {file.width} × {file.height} pixels"
    elif max(values) <= 1 < min(file.width, file.height):
        problem = "is in fractions of the image"
    else:
        return left, top, right, bottom
    coordinates = ", ".join(f"{value:g}" for value in values)
    raise InvalidInputError(f"the example box [{coordinates}] in {image_name} {problem}; {convention}")
