"""The vocabulary hash and truncation flag of a reply, in process and over gRPC."""

import pytest

from owlbench import Client, InvalidInputError, Vocabulary
from owlbench_server.rpc import serving
from tests.samples import make_random_image

PETS = Vocabulary({"cat": None, "dog": ["dog", "cup"]}, name="pets", options={"nms": 0.5}, fitted_on=["ab12"])


@pytest.fixture(scope="module")
def client(tiny_detector):
    with serving(tiny_detector, [PETS]) as address, Client(address) as client:
        yield client


@pytest.fixture(params=["tiny_detector", "client"])
def detector(request):
    return request.getfixturevalue(request.param)


def test_vocabulary_hash_includes_request_options(detector):
    strict_vocabulary = Vocabulary(PETS.classes, options={"nms": 0.5, "threshold": 0.4})
    assert strict_vocabulary.hash != PETS.hash
    assert detector.detect(make_random_image(), vocabulary=PETS).vocabulary_hash == PETS.hash
    assert detector.detect(make_random_image(), vocabulary=PETS, nms=0.5).vocabulary_hash == PETS.hash
    assert (
        detector.detect(make_random_image(), vocabulary=PETS, threshold=0.4).vocabulary_hash
        == strict_vocabulary.hash
    )


def test_truncated_is_set_only_when_top_k_drops_a_detection(detector):
    detection_count = len(detector.detect(make_random_image(), "cat", threshold=0))
    assert 1 < detection_count < 300
    assert not detector.detect(make_random_image(), "cat", threshold=0, top_k=detection_count).truncated
    assert detector.detect(make_random_image(), "cat", threshold=0, top_k=detection_count - 1).truncated


def test_a_served_vocabulary_can_be_fetched_by_name(client):
    assert client.get_vocabulary("pets") == PETS
    with pytest.raises(InvalidInputError, match=r"no vocabulary named 'photo'.*'pets'"):
        client.get_vocabulary("photo")


def test_detect_many_accepts_paths(detector, tmp_path):
    make_random_image().save(tmp_path / "a.png")
    [detections] = detector.detect_many([tmp_path / "a.png"], "cat")
    assert detections.labels == detector.detect(make_random_image(), "cat").labels != []
