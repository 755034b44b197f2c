import numpy as np
import pytest

from owlbench import DecodeOptions, Detections, Regions, Vocabulary
from owlbench.options import TileGrid
from owlbench.rpc import serialization
from owlbench.rpc.vocabulary_serialization import deserialize_vocabulary, serialize_vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary.learned import LearnedParameters

ALL_OPTIONS = {
    "threshold": 0.0,
    "class_thresholds": {"cat": 0.1, "dog": 0.0},
    "top_k": 5,
    "nms": 0.0,
    "nms_mode": "soft",
    "soft_sigma": 0.3,
    "one_label": False,
    "tiles": TileGrid(3, 2),
}


def reparse_message(message):
    return type(message).FromString(message.SerializeToString())


def test_each_option_has_a_proto_field_of_the_same_name():
    fields = set(pb.DecodeOptions.DESCRIPTOR.fields_by_name)
    assert fields - {"no_nms"} == set(DecodeOptions.__annotations__) == set(ALL_OPTIONS)


@pytest.mark.parametrize(
    "options",
    [{}, {"nms": None}, {"nms_mode": "class"}, {"nms_mode": "across"}, ALL_OPTIONS]
    + [{name: value} for name, value in ALL_OPTIONS.items()],
    ids=lambda options: ",".join(options),
)
def test_options_round_trip_preserves_field_presence(options):
    assert (
        serialization.deserialize_decode_options(
            reparse_message(serialization.serialize_decode_options(options))
        )
        == options
    )


def test_tuned_vocabulary_round_trips():
    rng = np.random.default_rng(0)
    arrays = (rng.random(shape, np.float32) for shape in [(2, 8), 2, (9, 4)])
    vocabulary = Vocabulary(
        {"dog": ["dog", "chien, très petit!"], "cat": None},
        name="pets",
        templates=["a {}", "the {}"],
        class_templates={"cat": "{}"},
        background=["wall"],
        options=ALL_OPTIONS,
        learned=LearnedParameters("model", "weights", ("dog", "dog"), *arrays),
    )
    received = deserialize_vocabulary(reparse_message(serialize_vocabulary(vocabulary)))
    assert received == vocabulary
    assert (received.hash, received.learned.model) == (vocabulary.hash, "model")


def test_resolved_vocabulary_round_trip_preserves_the_hash():
    vocabulary = Vocabulary.load("ensemble").resolve(["b", "a"], nms="none")
    received = deserialize_vocabulary(reparse_message(serialize_vocabulary(vocabulary)))
    assert (received.hash, received.get_decode_options()) == (vocabulary.hash, DecodeOptions(nms=None))


@pytest.mark.parametrize("count", [0, 3])
def test_detections_round_trip_preserves_values_shapes_and_dtypes(count):
    rng = np.random.default_rng(0)
    boxes, scores = rng.random((count, 4), np.float32), rng.random(count, np.float32)
    detections = Detections(
        boxes, scores, ["é"] * count, np.arange(count), 640, 480, "rev", "hash", {"tower": 0.1}
    )
    received = serialization.deserialize_detections(
        reparse_message(serialization.serialize_detections(detections))
    )
    np.testing.assert_equal(vars(received), vars(detections))
    assert (received.boxes.shape, received.boxes.dtype, received.class_ids.dtype) == (
        (count, 4),
        "float32",
        "int64",
    )


def test_regions_round_trip_is_bit_exact():
    rng = np.random.default_rng(0)
    boxes, embeddings, shift, scale = (rng.random(shape, np.float32) for shape in [(5, 4), (5, 8), 5, 5])
    regions = Regions(boxes, np.asfortranarray(embeddings, np.float16), shift, scale, 30, 40, 6)
    received = serialization.deserialize_regions(reparse_message(serialization.serialize_regions(regions)))
    np.testing.assert_equal(vars(received), vars(regions))
    assert (received.embeddings.dtype, received.embeddings.flags.writeable) == (np.float16, True)
