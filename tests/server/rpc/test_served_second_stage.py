"""A real second stage gives the same detections through gRPC as in process."""

from dataclasses import replace

import numpy as np
import pytest

from owlbench import Client, Example, InvalidInputError, Vocabulary
from tests.client.test_client import BlockingAdapter
from tests.opaque_stage import make_opaque_vocabulary
from tests.server.rpc.support import assert_same_detections, make_test_image, make_test_jpeg, run_server
from tests.server.second_stage.networks import make_second_stage

IMAGE = make_test_jpeg()


@pytest.fixture(scope="module")
def vocabulary():
    stage = make_second_stage(["dog", "cat"])
    return Vocabulary(["cat", "dog"], name="staged", second_stage=stage, options={"threshold": 0})


@pytest.mark.parametrize("open_client", [Client, BlockingAdapter])
def test_sent_second_stage_matches_the_detector(open_client, server, tiny_detector, vocabulary):
    images = [IMAGE, np.array(make_test_image(1))]
    with open_client(server.address) as client:
        for image, actual in zip(images, client.detect_many(images, vocabulary=vocabulary), strict=True):
            assert_same_detections(actual, tiny_detector.detect(image, vocabulary=vocabulary))
        for arguments in {"tiles": "2x1"}, {"examples": {"cup": Example(IMAGE, (10, 10, 70, 70))}}:
            expected = tiny_detector.detect(IMAGE, vocabulary=vocabulary, **arguments)
            assert_same_detections(client.detect(IMAGE, vocabulary=vocabulary, **arguments), expected)


def test_served_file_matches_the_detector_and_not_its_first_stage(tiny_detector, vocabulary, tmp_path):
    vocabulary.save(path := tmp_path / "staged.yaml")
    with run_server(tiny_detector, [path]) as server, Client(server.address) as client:
        actual = client.detect(IMAGE, vocabulary="staged")
    assert_same_detections(actual, tiny_detector.detect(IMAGE, vocabulary=vocabulary))
    first_stage = tiny_detector.detect(IMAGE, vocabulary=replace(vocabulary, second_stage=None))
    assert abs(actual.scores[0] - first_stage.scores[0]) > 1e-3


def test_invalid_tensors_are_rejected_in_a_request_and_at_start(server, tiny_detector):
    vocabulary = make_opaque_vocabulary()
    with Client(server.address) as client, pytest.raises(InvalidInputError, match="weights are corrupt"):
        client.detect(IMAGE, vocabulary=vocabulary)
    with (
        pytest.raises(InvalidInputError, match=r"staged: .*corrupt"),
        run_server(tiny_detector, [vocabulary]),
    ):
        pass
