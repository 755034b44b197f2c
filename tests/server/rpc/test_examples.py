"""Example boxes through Detector, both clients, raw gRPC and served files."""

import hashlib
import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import grpc
import numpy as np
import pytest

from owlbench import Client, Example, InvalidImageError, InvalidInputError, Vocabulary
from owlbench.rpc.vocabulary_serialization import serialize_vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench_server import example_resolver
from owlbench_server.examples import resolve_examples
from tests.client.test_client import BlockingAdapter
from tests.server.rpc.support import (
    assert_same_detections,
    capture_rpc_error,
    get_metric,
    make_detect_request,
    make_test_image,
    make_test_jpeg,
    run_server,
)

IMAGE = make_test_jpeg()
OPTIONS = {"threshold": 0, "top_k": 200}


@pytest.fixture(scope="module")
def examples(tiny_detector):
    """Return examples that are boxes of the model, so that a region overlaps each."""
    images = make_test_jpeg(1), np.array(make_test_image(2))
    first, second = (tiny_detector.detect(image, "cat", threshold=0).boxes for image in images)
    return {
        "Cat": [Example(images[0], first[0]), Example(images[0], first[-1], negative=True)],
        "my part": [Example(images[1], second[0])],
    }


@pytest.fixture(params=["detector", "blocking", "asyncio"])
def model(request, tiny_detector, server):
    if request.param == "detector":
        yield tiny_detector
    else:
        with (Client if request.param == "blocking" else BlockingAdapter)(server.address) as client:
            yield client


def test_examples_give_the_detections_of_the_resolved_vocabulary(model, tiny_detector, examples):
    vocabulary = Vocabulary(["cat", "dog"], examples=examples, fitted_on=["earlier"])
    resolved = resolve_examples(vocabulary, tiny_detector)
    expected = tiny_detector.detect(IMAGE, vocabulary=resolved, **OPTIONS)
    for arguments in (
        {"vocabulary": vocabulary},
        {"vocabulary": Vocabulary(["cat", "dog"]), "examples": examples},
    ):
        assert_same_detections(model.detect(IMAGE, **arguments, **OPTIONS), expected)
    [detections] = model.detect_many([IMAGE], ["cat", "dog"], examples=examples, **OPTIONS)
    assert_same_detections(detections, expected)
    assert model.resolve_examples(vocabulary) == resolved
    assert {"earlier", hashlib.sha256(make_test_jpeg(1)).hexdigest()[:32]} < set(resolved.fitted_on)


def test_class_ids_of_new_classes_follow_the_prompts(model, examples):
    detections = model.detect(IMAGE, ["cat", "CAT", "dog"], examples=examples, **OPTIONS)
    assert dict(zip(detections.labels, detections.class_ids, strict=True)) == {
        "cat": 0,
        "dog": 2,
        "my part": 3,
    }
    assert set(model.detect(IMAGE, examples=examples, **OPTIONS).class_ids) == {0, 1}


def test_tiles_of_a_call_apply_to_its_examples(tiny_detector, examples):
    tiled = resolve_examples(Vocabulary(examples=examples, options={"tiles": "2x1"}), tiny_detector)
    expected = tiny_detector.detect(IMAGE, vocabulary=tiled, **OPTIONS)
    assert_same_detections(tiny_detector.detect(IMAGE, examples=examples, tiles="2x1", **OPTIONS), expected)


def test_examples_are_sent_and_resolved_once(model, server, examples, monkeypatch, request):
    def count_calls():
        return get_metric(server, "requests_total", method="ResolveExamples", code="OK")

    def record_resolution(vocabulary, *arguments):
        resolutions.append(vocabulary)
        return resolve_examples(vocabulary, *arguments)

    resolutions, initial_count = [], count_calls()
    monkeypatch.setattr(example_resolver, "resolve_examples", record_resolution)
    for _ in range(3):
        model.detect(IMAGE, request.node.callspec.id, examples=examples)
    assert (len(resolutions), count_calls() - initial_count <= 1) == (1, True)


def test_ignored_example_warns_the_caller_once(model, examples, caplog):
    for _ in range(2):
        model.detect(IMAGE, examples=examples | {"speck": Example(IMAGE, (2, 2, 2.1, 2.1))})
    [record] = [record for record in caplog.records if "no region" in record.getMessage()]
    assert record.threadName == threading.current_thread().name


def test_corrupt_example_image_fails_the_whole_call(model):
    examples = {"cat": Example(IMAGE[: len(IMAGE) // 2], (10, 10, 60, 60))}
    with pytest.raises(InvalidInputError, match="truncated") as error_info:
        list(model.detect_many([IMAGE], examples=examples, return_errors=True))
    assert not isinstance(error_info.value, InvalidImageError)


def test_detect_rpc_resolves_inline_examples(stub, tiny_detector, examples):
    vocabulary = Vocabulary(examples=examples, options=OPTIONS)
    message = serialize_vocabulary(vocabulary)
    message.ClearField("classes")
    assert (len(message.examples), len(message.example_images)) == (3, 2)
    reply = stub.Detect(make_detect_request(IMAGE, prompts=(), vocabulary=message))
    assert_same_detections(reply, tiny_detector.detect(IMAGE, vocabulary=vocabulary))


@pytest.mark.parametrize(
    ("images", "index", "cause"),
    [([IMAGE], 1, "image_index"), ([IMAGE], -1, "image_index"), ([b"text"], 0, "example_images[0]")],
    ids=["past the end", "negative", "not an image"],
)
def test_invalid_example_message_is_rejected(stub, images, index, cause):
    message = pb.Vocabulary(
        example_images=[pb.Image(encoded=image) for image in images],
        examples=[pb.Example(class_name="cat", image_index=index, box=[10, 10, 60, 60])],
    )
    error = capture_rpc_error(stub.ResolveExamples, pb.ResolveExamplesRequest(vocabulary=message))
    assert (error.code, cause in error.message) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    assert "owlbench-error" not in error.trailers


def test_resolution_is_limited_and_can_be_cancelled(tiny_detector, examples):
    resolver, cancelled = example_resolver.ExampleResolver(tiny_detector), threading.Event()
    many_examples = [Example(make_test_jpeg(seed), (10, 10, 60, 60)) for seed in range(32)]
    with pytest.raises(InvalidInputError, match="2,080 example images and tiles"):
        resolver.resolve_examples(Vocabulary(examples={"cat": many_examples}, options={"tiles": "8x8"}))
    cancelled.set()
    with pytest.raises(CancelledError):
        resolver.resolve_examples(Vocabulary(examples=examples), cancelled)


def test_served_file_is_resolved_again_when_its_image_changes(tiny_detector, examples, tmp_path):
    (image := tmp_path / "a.jpg").write_bytes(make_test_jpeg(1))
    example = replace(examples["Cat"][0], image=image)
    Vocabulary(name="parts", examples={"part": example}, options=OPTIONS).save(path := tmp_path / "v.yaml")
    with run_server(tiny_detector, [path]) as server, Client(server.address) as client:
        first = client.detect(IMAGE, vocabulary="parts")
        assert_same_detections(first, tiny_detector.detect(IMAGE, vocabulary=path))
        image.write_bytes(make_test_jpeg(3))
        server.reload_vocabularies()
        second = client.detect(IMAGE, vocabulary="parts")
        assert_same_detections(second, tiny_detector.detect(IMAGE, vocabulary=path))
        assert first.vocabulary_hash != second.vocabulary_hash
        assert client.get_vocabulary("parts") == tiny_detector.resolve_examples(path)
        with pytest.raises(InvalidInputError, match="get_vocabulary"):
            client.detect(IMAGE, vocabulary="parts", examples=examples)
