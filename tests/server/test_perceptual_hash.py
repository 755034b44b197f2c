import pytest
from PIL import Image

from owlbench import Vocabulary
from owlbench_server.perceptual_hash import (
    compute_perceptual_hash,
    decode_tokens,
    encode_token,
    find_copies,
)
from tests.samples import PHOTOS, encode_image, encode_with_orientation

CONVERSIONS = {
    "recompressed": lambda image: encode_image(image, "JPEG", quality=40),
    "halved": lambda image: encode_image(image.resize((image.width // 2, image.height // 2)), "JPEG"),
    "stretched": lambda image: encode_image(image.resize((1111, 1111)), "JPEG"),
    "greyscale": lambda image: encode_image(image.convert("L"), "BMP"),
    "exif-rotated": lambda image: encode_with_orientation(
        image.transpose(Image.Transpose.ROTATE_90), 6, "JPEG"
    ),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_only_copies_of_the_references_are_found(convert):
    references = [compute_perceptual_hash(path) for path in PHOTOS[:5]]
    hashes = [compute_perceptual_hash(convert(Image.open(path).convert("RGB"))) for path in PHOTOS]
    assert find_copies(hashes, references).tolist() == [True] * 5 + [False] * 5


@pytest.mark.parametrize("name", ["chess", "domains/thermal"])
def test_other_frames_of_the_same_camera_are_not_copies(data_directory, name):
    training, test = (
        [compute_perceptual_hash(path) for path in (data_directory / name / split).glob("*.jpg")]
        for split in ("train", "test")
    )
    assert training
    assert test
    assert find_copies(test + training, training).tolist() == [False] * len(test) + [True] * len(training)


def test_tokens_round_trip_through_a_file_and_leave_the_vocabulary_hash_unchanged(tmp_path):
    perceptual_hash = compute_perceptual_hash(PHOTOS[0])
    Vocabulary("cat", fitted_on=["0" * 32, encode_token(perceptual_hash), "p1:cut"]).save(tmp_path / "v.yaml")
    loaded = Vocabulary.load(tmp_path / "v.yaml")
    assert (decode_tokens(loaded.fitted_on), loaded.hash) == ([perceptual_hash], Vocabulary("cat").hash)


def test_an_unreadable_image_has_no_hash():
    assert compute_perceptual_hash(b"not an image") is None
    assert find_copies([], [bytes(256)]).tolist() == []
