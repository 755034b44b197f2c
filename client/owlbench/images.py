"""Opening paths, bytes, PIL images and arrays as upright 8-bit RGB images."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from owlbench._internal import bit_depth, jpeg
from owlbench._internal.files import StrPath, read_bytes
from owlbench._internal.text import format_count
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

ImageInput = StrPath | bytes | Image.Image | NDArray[Any]

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
# An allowlist: Pillow runs an external program for some other formats, such as EPS.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
_UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_PNG_METADATA_BYTES = 32 * 2**20  # of one decompressed chunk; Pillow's 1 MiB is too little for some XMP
_TIFF_SAMPLE_TYPES = {1: "unsigned integers", 2: "signed integers", 3: "floating-point numbers"}

# Pillow warns from 89 megapixels; MAX_IMAGE_PIXELS is the limit here, and is checked on every image.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class ImageHeader:
    width: int  # upright
    height: int
    orientation: int  # EXIF, 1 to 8; from 5 on, the file's width and height are swapped


@dataclass(frozen=True)
class OpenImage:
    """An image with a validated header, whose pixels may not have been decoded yet."""

    name: str
    header: ImageHeader
    _image: Image.Image
    _content: bytes | None  # the file's; None for an array or a PIL image

    def decode_pixels(self, min_size: tuple[int, int] | None = None) -> Image.Image:
        """Return the upright RGB image, or raise InvalidImageError.

        With `min_size` (width, height), a JPEG may be downscaled while decoding, to no less than that size.
        """
        image, orientation = self._image, self.header.orientation
        with _translate_errors(self.name):
            if self._content is None:
                image = _load_pixels(image)
            else:
                stored_size = min_size[::-1] if min_size and orientation >= 5 else min_size
                image = _decode_file(self._content, stored_size)
            rgb_image = _convert_to_rgb(image)
        if orientation == 1 or self._image.format == "TIFF":  # Pillow transposes a TIFF as it loads
            return rgb_image
        return rgb_image.transpose(_UPRIGHT_TRANSPOSES[orientation])


def open_image(source: ImageInput, *, bgr: bool = False) -> OpenImage:
    """Open an image and validate its size and format, or raise InvalidImageError.

    A string is a path, never a URL. `bgr` is the channel order of an array.
    """
    if bgr and not isinstance(source, np.ndarray):
        raise InvalidInputError("bgr=True is for arrays only")
    name = get_image_name(source) or "the image"
    if isinstance(source, str | os.PathLike):
        source = read_image_file(source)
    content = None
    with _translate_errors(name):
        if isinstance(source, bytes | bytearray | memoryview):
            validate_image_byte_count(len(source))
            content = bytes(source)
            image: Image.Image = _open_file(io.BytesIO(content))
        elif isinstance(source, np.ndarray):
            image = _convert_array(source, bgr)
        elif isinstance(source, Image.Image):
            image = source
        else:
            raise ValueError(f"expected a path, bytes, a PIL image or an array, not {type(source).__name__}")
        return OpenImage(name, _parse_header(image), image, content)


def read_header(path: StrPath) -> ImageHeader:
    """Return an image file's upright size and EXIF orientation, without decoding its pixels."""
    with _translate_errors(str(path)), Path(path).open("rb") as file:
        return _parse_header(_open_file(file))


def read_image_file(path: StrPath) -> bytes:
    try:
        return read_bytes(path, MAX_IMAGE_BYTES)
    except InvalidInputError as error:
        raise InvalidImageError(str(error)) from error


def validate_image_byte_count(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InvalidImageError(f"the image is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB")


def validate_image_iterable(images: object) -> None:
    """Raise InvalidInputError for a single image, which would iterate as characters, bytes or rows."""
    is_single_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_single_array or isinstance(images, str | bytes | os.PathLike | Image.Image):
        raise InvalidInputError("expected several images, not one; put it in a list, or call `detect`")


def get_image_name(source: object) -> str | None:
    """Return `source` as a string if it is a path, or else None."""
    return str(source) if isinstance(source, str | os.PathLike) else None


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Re-raise a decoder's error as an InvalidImageError that names the image `name`."""
    try:
        yield
    except (InvalidImageError, MemoryError):
        raise
    except Exception as error:  # decoders raise many types on corrupt files
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InvalidImageError(f"cannot read {name}: {reason}") from error


@cache
def _load_formats() -> tuple[str, ...]:
    """Return the Pillow formats to try. The first call configures PNG, and registers HEIF if installed."""
    from PIL import PngImagePlugin

    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_METADATA_BYTES)
    try:
        import pillow_heif
    except ImportError:
        return _FORMATS
    pillow_heif.register_heif_opener()
    return (*_FORMATS, "HEIF")


def _open_file(file: io.BufferedIOBase) -> ImageFile.ImageFile:
    """Return the image in `file` with its pixels not yet decoded, or raise ValueError."""
    if not file.read(1):
        raise ValueError("it is empty")
    formats = _load_formats()
    try:
        return Image.open(file, formats=formats)  # type: ignore[arg-type]
    except Image.DecompressionBombError:
        raise _make_pixel_limit_error("it") from None
    except UnidentifiedImageError:
        if sample_type := _describe_tiff_samples(file):
            raise ValueError(
                f"a TIFF with {sample_type} is not supported; save it as grey or RGB, 8 or 16 bits unsigned"
            ) from None
        hint = "" if "HEIF" in formats else "; HEIC requires owlbench's extra `heic` (pillow-heif)"
        raise ValueError(f"it is corrupt, or not one of {', '.join(formats)}{hint}") from None


def _describe_tiff_samples(file: io.BufferedIOBase) -> str | None:
    """Return the count, size and type of a TIFF's samples if they are unusual, or else None."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with suppress(Exception):  # the parser raises many types on other files
        file.seek(0)
        header = file.read(16)
        tags = ImageFileDirectory_v2(header if b"+" in header[2:4] else header[:8])  # `+` marks BigTIFF
        file.seek(tags.next)
        tags.load(file)  # type: ignore[arg-type]
        sample_format = tags.get(ExifTags.Base.SampleFormat, (1,))[0]
        bit_count, channel_count = (
            tags[ExifTags.Base.BitsPerSample][0],
            tags.get(ExifTags.Base.SamplesPerPixel, 1),
        )
        if sample_format != 1 or bit_count not in (8, 16) or channel_count not in (1, 3):
            sample_type = _TIFF_SAMPLE_TYPES.get(sample_format, "complex numbers")
            return f"{format_count(channel_count, 'channel')} of {bit_count}-bit {sample_type}"
    return None


def _decode_file(content: bytes, min_size: tuple[int, int] | None) -> Image.Image:
    """Return the loaded image in `content`, before any EXIF rotation. `min_size` is in the stored frame."""
    image: Image.Image = _open_file(io.BytesIO(content))
    image.draft(None, min_size)
    is_16_bit_colour = bit_depth.has_16_bit_colour(image)
    image = _load_pixels(image, min_size)
    if is_16_bit_colour and bit_depth.estimate_bit_depth(image) < 16:
        samples = np.array(image, np.uint16)
        samples <<= 8
        samples |= bit_depth.decode_low_bytes(_open_file(io.BytesIO(content)))
        return Image.fromarray(bit_depth.scale_to_8_bits(samples))
    return image


def _load_pixels(image: Image.Image, min_size: tuple[int, int] | None = None) -> Image.Image:
    """Return `image` loaded or, if it is a JPEG that lacks only its end marker, a repaired copy."""
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or (file := getattr(image, "fp", None)) is None:
            raise
        file.seek(0)
        content = file.read()
        if content.endswith(jpeg.END_MARKER) or not jpeg.has_complete_scans(content):
            raise
        return _decode_file(content + jpeg.END_MARKER, min_size)
    return image


def _make_pixel_limit_error(subject: str) -> ValueError:
    return ValueError(f"{subject} is over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels; scale it down")


def _parse_header(image: Image.Image) -> ImageHeader:
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise _make_pixel_limit_error(f"{width} × {height}")
    if max(width, height) > MAX_IMAGE_SIDE:
        raise ValueError(
            f"{width} × {height} has a side over the limit of {MAX_IMAGE_SIDE:,} pixels; scale it down"
        )
    if width * height == 0:
        raise ValueError("it has no pixels")
    try:
        # PNG's override of getexif would decode the pixels first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):  # corrupt metadata does not invalidate the pixels
        orientation = 1
    if orientation not in _UPRIGHT_TRANSPOSES:
        orientation = 1
    if orientation >= 5 and image.format != "TIFF":  # Pillow reports a TIFF's size upright
        width, height = height, width
    return ImageHeader(width, height, int(orientation))


def _convert_array(array: NDArray[Any], bgr: bool) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (3, 4)):
        raise ValueError(f"an array must be (H, W), (H, W, 3) or (H, W, 4), not {array.shape}; transpose it")
    if array.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"an array must be uint8 or uint16, not {array.dtype}; scale it to 0-255 as uint8")
    if array.dtype == np.uint16:
        array = bit_depth.scale_to_8_bits(array)
    if bgr and array.ndim == 3:
        array = array[:, :, [2, 1, 0, 3][: array.shape[2]]]
    return Image.fromarray(np.ascontiguousarray(array))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, with deeper values rescaled and transparency composited on white."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        values, max_value = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= max_value:
            sample_type = "floating-point" if image.mode == "F" else "integer"
            raise ValueError(
                f"its {sample_type} values are outside 0 to {max_value}; save it in 8 or 16 bits unsigned"
            )
        grey = values * 255 + 0.5 if image.mode == "F" else bit_depth.scale_to_8_bits(values)
        return Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        overlay = image.convert("RGBA")
        rgb_image = Image.new("RGB", image.size, "white")
        rgb_image.paste(overlay, mask=overlay)
        return rgb_image
    return image if image.mode == "RGB" else image.convert("RGB")
