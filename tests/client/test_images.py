import io
import re
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from owlbench import Detections, InvalidImageError, InvalidInputError, draw, images
from owlbench.images import open_image, read_header
from tests.samples import encode_image, encode_with_orientation, make_png_with_header_size, make_random_image

IMAGE = make_random_image()


def decode_pixels(source, **options):
    return np.asarray(open_image(source, **options).decode_pixels()).astype(int)


@pytest.mark.parametrize(
    ("mode", "format", "options", "tolerance"),
    [
        ("RGB", "PNG", {}, 0),
        ("RGB", "BMP", {}, 0),
        ("RGB", "TIFF", {}, 0),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "AVIF", {"quality": 95}, 3),
        ("RGB", "JPEG", {"progressive": True, "quality": 95}, 3),
        ("CMYK", "JPEG", {"quality": 95}, 3),
        ("L", "PNG", {}, 0),
        ("1", "PNG", {}, 0),
        ("P", "PNG", {}, 0),
        ("P", "GIF", {}, 0),
    ],
)
def test_each_format_decodes_to_the_same_rgb_pixels(mode, format, options, tolerance):
    image = IMAGE.convert(mode)
    difference = decode_pixels(encode_image(image, format, **options)) - np.asarray(image.convert("RGB"))
    assert np.abs(difference).mean() <= tolerance


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation, tmp_path):
    data = encode_with_orientation(IMAGE, orientation, format)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    (tmp_path / "photo").write_bytes(data)
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.array_equal(decode_pixels(source), upright)
    header = read_header(tmp_path / "photo")
    assert (header.width, header.height, header.orientation) == (*upright.size, orientation)


def encode_heic(image):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95)
    return file.getvalue()


def test_heic_is_decoded_with_pillow_heif():
    assert np.abs(decode_pixels(encode_heic(IMAGE)) - np.asarray(IMAGE)).mean() < 4
    with pytest.raises(InvalidImageError):
        decode_pixels(encode_heic(IMAGE)[:40])


def test_heic_error_names_the_extra_without_pillow_heif(monkeypatch):
    data = encode_heic(IMAGE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)  # makes its import raise ImportError
    monkeypatch.setattr(images, "_load_formats", images._load_formats.__wrapped__)  # bypasses the cache
    with pytest.raises(InvalidImageError, match="extra `heic`"):
        open_image(data)
    assert np.array_equal(decode_pixels(encode_image(IMAGE)), IMAGE)


def test_transparency_is_composited_on_white():
    rgba = np.array([[[0, 0, 0, 0], [255, 0, 0, 255], [0, 0, 0, 128]]], np.uint8)
    expected = [[[255, 255, 255], [255, 0, 0], [127, 127, 127]]]
    assert (
        decode_pixels(rgba).tolist()
        == decode_pixels(encode_image(Image.fromarray(rgba))).tolist()
        == expected
    )
    assert (decode_pixels(encode_image(Image.new("P", (2, 2), 0), "GIF", transparency=0)) == 255).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_greyscale_is_rescaled(format):
    grey = np.array([[0, 100 * 257, 65535]], np.uint16)
    for source in (grey, encode_image(Image.fromarray(grey), format)):
        assert decode_pixels(source)[0, :, 0].tolist() == [0, 100, 255]


def encode_with_opencv(samples, suffix, *parameters):
    """Return a file of RGB or grey `samples`. Pillow cannot write 16-bit or float colour."""
    channels = samples if samples.ndim == 2 else samples[:, :, [2, 1, 0, 3][: samples.shape[2]]]
    return cv2.imencode(suffix, channels, parameters)[1].tobytes()


@pytest.mark.parametrize("depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_fewer_bits_inside_16_are_scaled_to_the_same_pixels(mode, depth):
    image = IMAGE.convert(mode)
    samples = np.asarray(image).astype(np.uint16) << (depth - 8) | (2 ** (depth - 8) - 1) // 3
    if mode == "RGBA":
        samples[:, :, 3] = 65535
    sources = [samples, encode_with_opencv(samples, ".png")]
    sources += [
        encode_with_opencv(samples, ".tif", cv2.IMWRITE_TIFF_COMPRESSION, scheme) for scheme in (1, 5)
    ]
    if mode == "L":
        sources += [Image.fromarray(samples), encode_image(Image.fromarray(samples.astype(np.int32)), "TIFF")]
    for source in sources:
        assert np.array_equal(decode_pixels(source), image.convert("RGB"))


def test_each_decode_starts_from_the_file():
    image = open_image(encode_image(make_random_image(800, 400), "JPEG"))
    assert [image.decode_pixels(size).size for size in ((100, 50), None)] == [(100, 50), (800, 400)]


def test_a_hot_pixel_does_not_darken_a_12_bit_image():
    expected = np.array(IMAGE.convert("L"))
    samples = expected.astype(np.uint16) * 16
    samples[3, 4], expected[3, 4] = 65535, 255
    assert np.array_equal(decode_pixels(samples)[:, :, 0], expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"progressive": True},
        {"restart_marker_blocks": 2},
        {"progressive": True, "restart_marker_rows": 1},
    ],
    ids=["baseline", "progressive", "restarts", "both"],
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg_may_lack_its_end_marker_but_no_image_data(mode, options):
    data = encode_image(IMAGE.convert(mode).resize((48, 40)), "JPEG", **options)
    expected = decode_pixels(data)
    for length in (-1, -2):
        assert np.array_equal(decode_pixels(data[:length]), expected)
        assert np.array_equal(decode_pixels(Image.open(io.BytesIO(data[:length]))), expected)
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    for length in [*range(100, len(data) - 8, 13), *marker_offsets]:
        with pytest.raises(InvalidImageError):
            decode_pixels(data[:length])


@pytest.mark.parametrize("is_compressed", [False, True])
def test_png_with_megabytes_of_xmp_is_decoded(is_compressed):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "<rdf:li>ancestor</rdf:li>" * 200_000, zip=is_compressed)
    assert np.array_equal(decode_pixels(encode_image(IMAGE, pnginfo=metadata)), IMAGE)


def test_float_tiff_is_decoded_or_rejected_for_its_sample_type():
    grey = IMAGE.convert("L")
    fractions = np.asarray(grey, np.float32) / 255
    assert np.array_equal(decode_pixels(encode_with_opencv(fractions, ".tif")), grey.convert("RGB"))
    for samples, cause in [
        (np.dstack([fractions] * 3), "3 channels of 32-bit floating-point"),
        (fractions.astype(np.float64), "1 channel of 64-bit floating-point"),
        (fractions * 300, "floating-point values are outside 0 to 1"),
    ]:
        with pytest.raises(InvalidImageError, match=cause):
            decode_pixels(encode_with_opencv(samples, ".tif", cv2.IMWRITE_TIFF_COMPRESSION, 1))


@pytest.mark.parametrize("size", [(1, 60_000_000), (100_001, 1)])
def test_side_limit_is_enforced_from_the_header(size):
    with pytest.raises(InvalidImageError, match="limit of 100,000 pixels"):
        open_image(make_png_with_header_size(*size))


def test_arrays_are_rgb_unless_bgr_is_set():
    array = np.asarray(IMAGE)
    assert np.array_equal(decode_pixels(array), array)
    assert np.array_equal(decode_pixels(array[:, :, ::-1], bgr=True), array)
    with pytest.raises(InvalidInputError, match="arrays only"):
        open_image(IMAGE, bgr=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not one of JPEG"),
        (encode_image(IMAGE, "JPEG")[:900], "truncated"),
        (encode_image(IMAGE, "EPS"), "not one of JPEG"),
        (b"II*\0\x08" + bytes(40), "corrupt"),
        (np.zeros((8, 8, 3), np.float32), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "transpose"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        ("https://example.invalid/cat.jpg", "No such file"),
        ("a\0.jpg", "null"),
        (7, "expected a path"),
    ],
    ids=range(11),
)
def test_invalid_image_error_states_the_cause(source, cause):
    with pytest.raises(InvalidImageError, match=cause):
        decode_pixels(source)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_pixel_limit_is_enforced_from_the_header(side):
    with pytest.raises(InvalidImageError, match="120 megapixels"):
        open_image(make_png_with_header_size(side, side))


def test_byte_limit_is_enforced_before_reading(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(InvalidImageError, match=r"huge\.jpg is larger than the limit of 64 MiB"):
        open_image(tmp_path / "huge.jpg")


def test_jpeg_downscaling_respects_the_minimum_size():
    data = encode_with_orientation(make_random_image(1600, 400), 6, "JPEG")
    assert open_image(data).decode_pixels((100, 800)).size == (200, 800)
    pil_image = Image.open(io.BytesIO(data))
    assert open_image(pil_image).decode_pixels((100, 800)).size == (400, 1600)
    assert pil_image.size == (1600, 400)


def test_draw_outlines_the_box_on_a_copy():
    image = Image.new("RGB", (200, 200))
    detections = Detections(
        np.array([[50, 80, 150, 180]], "f"), np.array([0.5], "f"), ["a\nb"], np.array([0]), 200, 200
    )
    drawn_pixels = np.asarray(draw(image, detections))
    assert drawn_pixels[130, 50].any()
    assert drawn_pixels[180, 100].any()
    assert not drawn_pixels[130, 100].any()
    assert image.getbbox() is None
