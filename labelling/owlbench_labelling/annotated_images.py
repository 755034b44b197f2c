"""`--draw`: a JPEG of each image, annotated with its boxes."""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from PIL import Image

from owlbench.drawing import draw
from owlbench.images import IMAGE_SUFFIXES
from owlbench_eval.outputs import OutputDirectory
from owlbench_labelling.records import ImageRecord, make_detections
from owlbench_labelling.sources import ImageListing

_MANIFEST_GROUP = "pictures"
_JPEG_MARK = b"Drawn by owlbench"  # a JPEG comment, which identifies the images that version 0.1 drew
_MAX_JPEG_SIDE = 65_500  # pixels; the format's limit
_MAX_NAME_BYTES = 255


def get_annotated_name(image_name: str) -> str:
    """Return a JPEG name unique to `image_name`: `a.png.jpg` for `a.png`, `a.png.jpg.jpg` for that."""
    path = PurePosixPath(image_name)
    if path.suffix.lower() in (".jpg", ".jpeg") and not path.stem.lower().endswith(tuple(IMAGE_SUFFIXES)):
        return image_name
    encoded_name = os.fsencode(f"{path.name}.jpg")
    if len(encoded_name) <= _MAX_NAME_BYTES and path.suffix.lower() in IMAGE_SUFFIXES:
        return f"{image_name}.jpg"
    return str(path.with_name(f"{path.name[:50]}-{hashlib.sha256(encoded_name).hexdigest()[:16]}.jpg"))


def validate_annotated_images(output: OutputDirectory, names: Iterable[str]) -> None:
    """Raise InvalidInputError if `names` has an input, or a file other than an unchanged annotated image."""
    existing_names = [name for name in names if os.path.lexists(output.path / name)]
    unrecorded_names = (name for name in existing_names if not output.manifest.has_name(name))
    output.adopt_files(
        _MANIFEST_GROUP, (name for name in unrecorded_names if has_jpeg_mark(output.path / name))
    )
    output.validate_targets(existing_names)


def draw_record(output: OutputDirectory, listing: ImageListing, record: ImageRecord) -> None:
    """Write the record's annotated image, unless the existing file has the same content hash."""
    name = get_annotated_name(record["image"])
    content_hash = hashlib.sha256(
        json.dumps([record.get("stamp"), record["detections"]]).encode()
    ).hexdigest()[:16]
    if (
        "stamp" in record
        and content_hash.encode() in _read_file_prefix(output.path / name)
        and output.manifest.is_unchanged(name)
    ):
        return
    detections = make_detections(record["detections"], record["width"], record["height"])
    save_annotated_image(output, name, draw(listing.get_path(record["image"]), detections), content_hash)


def save_annotated_image(
    output: OutputDirectory, name: str, image: Image.Image, content_hash: str = ""
) -> None:
    output.write_file(_MANIFEST_GROUP, name, encode_marked_jpeg(image, content_hash))


def encode_marked_jpeg(image: Image.Image, content_hash: str = "") -> bytes:
    """Return `image` as a JPEG whose comment holds `_JPEG_MARK` and `content_hash`."""
    if (factor := math.ceil(max(image.size) / _MAX_JPEG_SIDE)) > 1:
        image = image.reduce(factor)  # rounds up, where `thumbnail` can round a side to 0
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, comment=_JPEG_MARK + f" {content_hash}".encode())
    return buffer.getvalue()


def has_jpeg_mark(path: Path) -> bool:
    return not path.is_symlink() and _JPEG_MARK in _read_file_prefix(path)


def _read_file_prefix(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(100)
