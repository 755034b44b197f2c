"""Client and AsyncClient against a healthy server. The `client` fixture is parametrized over both."""

import asyncio
import inspect
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from owlbench import AsyncClient, Client, InvalidImageError, InvalidInputError, OwlbenchError, Vocabulary
from owlbench.options import TileGrid
from owlbench.vocabulary.learned import LearnedParameters
from owlbench_server import Detector
from owlbench_server.rpc import serving
from tests.samples import encode_image, encode_with_orientation, make_png_with_header_size
from tests.server.rpc.support import GatedDetector, assert_same_detections, make_test_image, make_test_jpeg

PET_VOCABULARY = Vocabulary({"cat": None, "dog": ["dog", "small dog"]}, name="pets", background="car")
PROMPTS = ["cat", "dog"]


class BlockingAdapter:
    """Adapts an AsyncClient to Client's blocking interface."""

    def __init__(self, address):
        self._runner, self._client = asyncio.Runner(), AsyncClient(address)

    def __getattr__(self, name):
        def call_method(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            return self._iterate_blocking(result) if inspect.isasyncgen(result) else self._runner.run(result)

        return call_method

    def _iterate_blocking(self, generator):
        loop = self._runner.get_loop()
        try:
            while (item := loop.run_until_complete(anext(generator, None))) is not None:
                yield item
        finally:
            loop.run_until_complete(generator.aclose())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._runner.close()


@pytest.fixture(scope="module")
def address(tiny_detector):
    with serving(tiny_detector, [PET_VOCABULARY]) as address:
        yield address


@pytest.fixture(params=[Client, BlockingAdapter], ids=["blocking", "asyncio"])
def open_client(request):
    return request.param


@pytest.fixture
def client(open_client, address):
    with open_client(address) as client:
        yield client


def encode_rotated_jpeg():
    return encode_with_orientation(make_test_image(), 6, "JPEG")


IMAGE_FACTORIES = {
    "jpeg": make_test_jpeg,
    "bytearray": lambda: bytearray(make_test_jpeg()),
    "one pixel": lambda: encode_image(make_test_image(size=(1, 1)), "PNG"),
    "wide": lambda: make_test_jpeg(size=(3000, 20)),
    "exif": encode_rotated_jpeg,
    "exif as PIL": lambda: Image.open(io.BytesIO(encode_rotated_jpeg())),
    "cmyk": lambda: encode_image(make_test_image().convert("CMYK"), "JPEG"),
    "palette as PIL": lambda: make_test_image().convert("P"),
    "transparent as PIL": lambda: Image.merge(
        "RGBA", (*make_test_image().split(), make_test_image(1).convert("L"))
    ),
    "array": lambda: np.asarray(make_test_image()),
    "strided array": lambda: np.asarray(make_test_image())[::2, ::-1],
    "16-bit grey array": lambda: np.asarray(make_test_image().convert("L")).astype(np.uint16) * 257,
    **{
        kind: lambda kind=kind: encode_image(make_test_image(), kind)
        for kind in ("PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
    },
}


@pytest.mark.parametrize("kind", IMAGE_FACTORIES)
def test_client_matches_the_detector_for_each_image_type(client, tiny_detector, kind):
    make_image = IMAGE_FACTORIES[kind]
    assert_same_detections(
        client.detect(make_image(), PROMPTS, threshold=0),
        tiny_detector.detect(make_image(), PROMPTS, threshold=0),
    )


def test_file_bytes_are_sent_unmodified(open_client, tiny_detector, tmp_path):
    received_images = []

    class RecordingDetector(GatedDetector):
        def submit_detect(self, image, request):
            received_images.append(image)
            return tiny_detector.runner.submit_detect(image, request)

    (tmp_path / "a.jpg").write_bytes(encode_rotated_jpeg())
    with serving(RecordingDetector(tiny_detector)) as address, open_client(address) as client:
        detections = client.detect(str(tmp_path / "a.jpg"), "cat")
    assert received_images == [encode_rotated_jpeg()]
    assert (detections.width, detections.height) == (90, 120)


def test_bgr_arrays_are_converted_to_rgb(client):
    rgb = np.asarray(make_test_image())
    assert_same_detections(client.detect(rgb[:, :, ::-1], PROMPTS, bgr=True), client.detect(rgb, PROMPTS))
    with pytest.raises(InvalidInputError, match="arrays only"):
        client.detect(make_test_jpeg(), PROMPTS, bgr=True)


def test_large_images_are_accepted_with_default_settings(address, tiny_detector):
    large_bmp = encode_image(make_test_image(size=(2400, 1800)), "BMP")
    large_image = make_test_image(size=(8001, 6001))
    assert len(large_bmp) > 12e6
    with Client(address) as client:
        for data in (large_bmp, encode_image(large_image, "JPEG")):
            assert_same_detections(client.detect(data, PROMPTS), tiny_detector.detect(data, PROMPTS))
        array = np.asarray(large_image)
        detections, expected = (
            detector.detect(array, "cat", top_k=1, threshold=0) for detector in (client, tiny_detector)
        )
    assert (detections.width, detections.height) == (8001, 6001)
    # The array was downscaled by 2 to fit a request, which changes pixels by about one grey level.
    np.testing.assert_allclose(detections.scores, expected.scores, atol=0.005)
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=8001 * 0.002)


@pytest.mark.parametrize(
    ("make_image", "pattern"),
    [
        (lambda: b"", "empty"),
        (lambda: make_test_jpeg()[:900], "truncated"),
        (lambda: make_png_with_header_size(20_000, 20_000), "120 megapixels"),
        (lambda: bytes(64 * 2**20 + 1), "64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_error_names_the_file(client, tmp_path, make_image, pattern):
    (tmp_path / "bad é.jpg").write_bytes(make_image())
    with pytest.raises(InvalidImageError, match=f"bad é.jpg.*{pattern}"):
        client.detect(tmp_path / "bad é.jpg", PROMPTS)
    with pytest.raises(InvalidImageError, match=pattern):
        client.detect(make_image(), PROMPTS)


@pytest.mark.parametrize(
    "image", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), None, "absent.jpg"], ids=type
)
def test_non_image_input_is_rejected(client, image):
    with pytest.raises(InvalidImageError):
        client.detect(image, PROMPTS)


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompts": "cat"},
        {"prompts": ["cat", "Cat", "dog", "cat"]},
        {"prompts": ["cat!", "{x}, é", "<|endoftext|>"]},
        {"prompts": PROMPTS, "templates": ["{}", "art of the {}"]},
        {"prompts": PROMPTS, "nms": None, "top_k": 50},
        {"prompts": PROMPTS, "nms": 0.1, "nms_mode": "across"},
        {"prompts": PROMPTS, "nms_mode": "soft", "soft_sigma": 0.1},
        {"prompts": PROMPTS, "one_label": True, "tiles": "2x1"},
        {"prompts": PROMPTS, "class_thresholds": {"dog": 1}},
        {"vocabulary": PET_VOCABULARY, "top_k": 3},
    ],
    ids=str,
)
def test_client_matches_the_detector_for_each_request_type(client, tiny_detector, arguments):
    assert_same_detections(
        client.detect(make_test_jpeg(), threshold=0, **arguments),
        tiny_detector.detect(make_test_jpeg(), threshold=0, **arguments),
    )


def test_string_vocabulary_selects_a_served_vocabulary(client):
    assert_same_detections(
        client.detect(make_test_jpeg(), vocabulary="pets"),
        client.detect(make_test_jpeg(), vocabulary=PET_VOCABULARY),
    )
    assert client.server_info().vocabularies["pets"].classes == ("cat", "dog")


def test_tuned_vocabulary_requires_matching_weights(client, tiny_detector):
    def make_tuned_vocabulary(weights):
        rng = np.random.default_rng(0)
        arrays = (rng.normal(0, 0.05, shape).astype(np.float32) for shape in [(1, 32), 1, (33, 4)])
        return Vocabulary(PROMPTS, learned=LearnedParameters("some/model", weights, ("dog",), *arrays))

    matching_vocabulary = make_tuned_vocabulary(tiny_detector.info.weights)
    assert_same_detections(
        client.detect(make_test_jpeg(), vocabulary=matching_vocabulary),
        tiny_detector.detect(make_test_jpeg(), vocabulary=matching_vocabulary),
    )
    with pytest.raises(InvalidInputError, match="some/model"):
        client.detect(make_test_jpeg(), vocabulary=make_tuned_vocabulary("other"))


def test_vocabulary_of_13_000_texts_matches_the_detector(address, tiny_detector):
    vocabulary = Vocabulary({f"c{n}": [f"c{n}", f"d{n}"][: 1 + n % 2] for n in range(1203)})
    vocabulary = Vocabulary(vocabulary.classes, templates=Vocabulary.load("ensemble").templates)
    with Client(address) as client:
        assert_same_detections(
            client.detect(make_test_jpeg(), vocabulary=vocabulary),
            tiny_detector.detect(make_test_jpeg(), vocabulary=vocabulary),
        )


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({}, "at least one prompt"),
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": [""]}, "blank"),
        ({"prompts": [3]}, "must be text"),
        ({"prompts": "cat " * 60}, r"tokens.*a \{\}"),
        ({"prompts": "cat", "templates": []}, "at least one template"),
        ({"prompts": "cat", "vocabulary": PET_VOCABULARY}, "not both"),
        ({"prompts": "cat", "threshold": float("nan")}, "threshold"),
        ({"prompts": "cat", "treshold": 0.5}, "nearest: 'threshold'"),
        ({"vocabulary": "pets.yaml"}, "holds no vocabulary"),
        ({"vocabulary": {"cat": "cat"}}, "Vocabulary.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_does_not_raise_an_image_error(client, arguments, pattern):
    with pytest.raises(InvalidInputError, match=pattern) as error_info:
        list(client.detect_many([make_test_jpeg()], return_errors=True, **arguments))
    assert not isinstance(error_info.value, InvalidImageError)


def test_detect_many_yields_results_and_errors_in_input_order(client, tiny_detector, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"junk")
    images = [
        make_test_jpeg(0, (1500, 1500)),
        tmp_path / "bad.jpg",
        tmp_path / "absent.jpg",
        *map(make_test_jpeg, range(20)),
    ]
    first, corrupt_error, missing_error, *remaining = client.detect_many(
        images, iter(PROMPTS), return_errors=True
    )
    assert (type(corrupt_error), type(missing_error)) == (InvalidImageError, InvalidImageError)
    assert "bad.jpg" in str(corrupt_error)
    assert "absent.jpg" in str(missing_error)
    for detections, image in zip([first, *remaining], [images[0], *images[3:]], strict=True):
        assert_same_detections(detections, tiny_detector.detect(image, PROMPTS))
    results = client.detect_many(images, PROMPTS)
    assert_same_detections(next(results), first)
    with pytest.raises(InvalidImageError, match=r"bad\.jpg"):
        next(results)


def test_detect_many_has_bounded_read_ahead(client, tiny_detector):
    counter = itertools.count()
    results = client.detect_many((make_test_jpeg() for _ in zip(range(1000), counter, strict=False)), PROMPTS)
    assert len(list(itertools.islice(results, 10))) == 10
    results.close()
    assert next(counter) <= 10 + tiny_detector.runner.capacity


def test_detect_many_copies_frames_from_a_reused_buffer(client, tiny_detector):
    def generate_frames():
        frame = np.empty((90, 120, 3), np.uint8)
        for seed in range(12):
            frame[:] = make_test_image(seed)
            yield frame

    for seed, detections in zip(range(12), client.detect_many(generate_frames(), PROMPTS), strict=True):
        assert_same_detections(detections, tiny_detector.detect(make_test_image(seed), PROMPTS))


@pytest.mark.parametrize(
    "image", ["a.jpg", make_test_jpeg(), make_test_image(), np.asarray(make_test_image())], ids=type
)
def test_detect_many_rejects_a_single_image(client, image):
    with pytest.raises(InvalidInputError, match="several images"):
        list(client.detect_many(image, PROMPTS))


def test_embeddings_match_the_detector(client, tiny_detector):
    texts = [f"cat {n}" for n in range(1100)]
    np.testing.assert_allclose(client.embed_texts(texts), tiny_detector.embed_texts(texts), atol=1e-6)
    assert client.embed_texts([]).shape == (0, 32)
    regions, error = client.embed_images([encode_rotated_jpeg(), b"junk"], TileGrid(2, 1))
    np.testing.assert_equal(
        vars(regions), vars(next(tiny_detector.embed_images([encode_rotated_jpeg()], TileGrid(2, 1))))
    )
    assert isinstance(error, InvalidImageError)


def test_call_on_a_closed_client_raises(client):
    client.close()
    with pytest.raises(OwlbenchError, match="closed"):
        client.detect(make_test_jpeg(), PROMPTS)


def test_client_is_thread_safe(address, tiny_detector):
    with Client(address) as client, ThreadPoolExecutor(8) as executor:
        assert client.info == tiny_detector.info
        results = executor.map(lambda seed: client.detect(make_test_jpeg(seed), PROMPTS), range(24))
        for seed, detections in zip(range(24), results, strict=True):
            assert_same_detections(detections, tiny_detector.detect(make_test_jpeg(seed), PROMPTS))


def test_async_client_accepts_an_async_iterable(address, tiny_detector):
    async def generate_frames():
        for seed in range(8):
            yield make_test_jpeg(seed)

    async def collect_detections():
        async with AsyncClient(address) as client:
            return [detections async for detections in client.detect_many(generate_frames(), PROMPTS)]

    for seed, detections in zip(range(8), asyncio.run(collect_detections()), strict=True):
        assert_same_detections(detections, tiny_detector.detect(make_test_jpeg(seed), PROMPTS))


@pytest.mark.parametrize("method", ["detect", "detect_many"])
def test_client_signatures_match_the_detector(method):
    def list_parameters(client_type):
        return [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(client_type, method)).parameters.values()
        ]

    assert list_parameters(Client) == list_parameters(AsyncClient) == list_parameters(Detector)
