"""Each RPC as data: the request bytes and the reply's deserializer. Both clients execute these."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from owlbench._internal.prompt_notices import log_prompt_notices
from owlbench._internal.text import quote_value
from owlbench.detections import Detections
from owlbench.errors import InvalidInputError, ServerError
from owlbench.images import ImageInput, get_image_name, open_image, read_image_file, validate_image_byte_count
from owlbench.limits import MAX_IMAGE_BYTES
from owlbench.options import Options, TileGrid, validate_options
from owlbench.regions import Regions
from owlbench.request import make_request
from owlbench.rpc import serialization
from owlbench.rpc.vocabulary_serialization import deserialize_vocabulary, serialize_vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary import Texts, Vocabulary, validate_texts
from owlbench.vocabulary.second_stage import NetworkWeights

_TEXTS_PER_CALL = 1024  # keeps each call short, so that a retry repeats little


@dataclass(frozen=True)
class Call[R]:
    method: str
    request: bytes
    response_type: Any
    deserialize: Callable[[Any], R]
    image_name: str | None = None
    fingerprint: str | None = None  # if set, a reply from any other model is rejected
    weights: NetworkWeights | None = None  # of a second stage, for which `request` has only the digest

    def parse_response(self, response: Any) -> R:
        """Return the deserialized `response`. Raise if it is from another model, or ignored `weights`."""
        if self.weights and response.second_stage_digest != self.weights.digest:
            raise ServerError(
                "the server ignored the vocabulary's second stage, because its release is too old; "
                "upgrade owlbench on every replica"
            )
        if self.fingerprint and response.fingerprint != self.fingerprint:
            raise InvalidInputError(
                f"the servers differ in model or precision (fingerprints {self.fingerprint} and "
                f"{response.fingerprint}), and their results cannot be mixed; "
                "start every replica with the same --model and --precision"
            )
        return self.deserialize(response)


@dataclass(frozen=True)
class SerializedRequest:
    """A DetectRequest without its image. Concatenating protobuf messages merges them."""

    payload: bytes
    weights: NetworkWeights | None = None
    class_ids: Sequence[int] | None = None  # if set, the id to report for each of the vocabulary's classes


GET_INFO_CALL = Call("GetInfo", b"", pb.GetInfoResponse, serialization.deserialize_info)


def make_get_vocabulary_call(name: str) -> Call[Vocabulary]:
    request = pb.GetVocabularyRequest(name=validate_texts([name], "vocabulary name")[0])
    return Call(
        "GetVocabulary",
        request.SerializeToString(),
        pb.GetVocabularyResponse,
        lambda response: deserialize_vocabulary(response.vocabulary, response.fitted_on),
    )


def make_resolve_examples_call(vocabulary: Vocabulary) -> Call[Vocabulary]:
    files = {example.file for examples in vocabulary.examples.values() for example in examples}
    if (size := sum(len(file.content) for file in files)) > serialization.MAX_MESSAGE_BYTES:
        raise InvalidInputError(
            f"the example images total {size // 2**20:,} MiB, over the limit of "
            f"{serialization.MAX_MESSAGE_BYTES // 2**20} MiB for one request; use fewer or smaller ones, or "
            "resolve them with a Detector"
        )

    def deserialize_response(response: pb.ResolveExamplesResponse) -> Vocabulary:
        for notice in response.notices:
            logging.getLogger("owlbench").warning("%s", notice)
        return deserialize_vocabulary(
            response.vocabulary, sorted({*vocabulary.fitted_on, *response.fitted_on})
        )

    return Call(
        "ResolveExamples",
        pb.ResolveExamplesRequest(vocabulary=serialize_vocabulary(vocabulary)).SerializeToString(),
        pb.ResolveExamplesResponse,
        deserialize_response,
    )


def serialize_request(
    prompts: Texts | None,
    vocabulary: Vocabulary | str | None,
    templates: Texts | None,
    options: Options,
    class_ids: Sequence[int] | None = None,
) -> SerializedRequest:
    options = validate_options(options)
    prompts = None if prompts is None else validate_texts(prompts, "prompt")
    templates = None if templates is None else validate_texts(templates, "template")
    request = pb.DetectRequest(
        prompts=prompts, templates=templates, options=serialization.serialize_decode_options(options)
    )
    if isinstance(vocabulary, Vocabulary):
        vocabulary.validate_examples_resolved()
        log_prompt_notices(vocabulary)
        serialized_vocabulary = _serialize_vocabulary_field(
            _VocabularyKey(vocabulary.name, vocabulary.hash, vocabulary)
        )
        weights = vocabulary.second_stage.weights if vocabulary.second_stage else None
        return SerializedRequest(request.SerializeToString() + serialized_vocabulary, weights, class_ids)
    if isinstance(vocabulary, str):
        [request.vocabulary_name] = validate_texts(vocabulary, "vocabulary name")
    elif vocabulary is not None:
        raise InvalidInputError(
            f"a vocabulary must be a Vocabulary or the name of a served vocabulary, not "
            f"{quote_value(vocabulary)}; read a file with Vocabulary.load"
        )
    else:  # also rejects an empty list, which on the wire is the same as an unset one
        log_prompt_notices(make_request(prompts, None, templates, {}).vocabulary)
    return SerializedRequest(request.SerializeToString())


def serialize_weights_field(weights: NetworkWeights) -> bytes:
    """Return the bytes that add `weights` to a serialized DetectRequest."""
    request = pb.DetectRequest()
    request.vocabulary.second_stage.weights = weights.data
    return request.SerializeToString()


def make_detect_call(
    image: ImageInput, bgr: bool, serialized_request: SerializedRequest, fingerprint: str | None = None
) -> Call[Detections]:
    request = pb.DetectRequest()
    original_size = _set_image(request.image, image, bgr)

    def deserialize_response(response: pb.DetectResponse) -> Detections:
        detections = serialization.deserialize_detections(response)
        if (class_ids := serialized_request.class_ids) is not None:
            detections = replace(detections, class_ids=np.array(class_ids, np.int64)[detections.class_ids])
        if original_size is None:
            return detections
        fractions = detections.boxes / ((detections.width, detections.height) * 2)
        return replace(
            detections,
            boxes=(fractions * (original_size * 2)).astype(np.float32),
            width=original_size[0],
            height=original_size[1],
        )

    payload = request.SerializeToString() + serialized_request.payload
    return Call(
        "Detect",
        payload,
        pb.DetectResponse,
        deserialize_response,
        get_image_name(image),
        fingerprint,
        serialized_request.weights,
    )


def make_embed_image_call(image: ImageInput, tiles: TileGrid, fingerprint: str) -> Call[Regions]:
    request = pb.EmbedImageRequest(
        tiles=serialization.serialize_decode_options(validate_options({"tiles": tiles})).tiles
    )
    original_size = _set_image(request.image, image, bgr=False)

    def deserialize_response(response: pb.EmbedImageResponse) -> Regions:
        regions = serialization.deserialize_regions(response)
        return (
            regions
            if original_size is None
            else replace(regions, width=original_size[0], height=original_size[1])
        )

    payload = request.SerializeToString()
    return Call(
        "EmbedImage", payload, pb.EmbedImageResponse, deserialize_response, get_image_name(image), fingerprint
    )


def make_embed_text_calls(texts: Sequence[str], fingerprint: str) -> Iterator[Call[NDArray[np.float32]]]:
    for batch in batched(validate_texts(texts, "prompt"), _TEXTS_PER_CALL):
        payload = pb.EmbedTextRequest(texts=batch).SerializeToString()
        yield Call(
            "EmbedText",
            payload,
            pb.EmbedTextResponse,
            serialization.deserialize_embeddings,
            None,
            fingerprint,
        )


def concatenate_embeddings(batches: Sequence[NDArray[np.float32]], dimension: int) -> NDArray[np.float32]:
    """Return the (T, `dimension`) concatenation of `batches`, which may be empty."""
    return np.concatenate([np.empty((0, dimension), np.float32), *batches])


def _set_image(message: pb.Image, image: ImageInput, bgr: bool) -> tuple[int, int] | None:
    """Set `message` to `image`. Return the original (width, height) if it was downscaled to fit."""
    if not bgr and isinstance(image, str | os.PathLike):
        image = read_image_file(image)
    if not bgr and isinstance(image, bytes | bytearray | memoryview):
        validate_image_byte_count(len(image))
        message.encoded = bytes(image)
        return None
    resized = rgb_image = open_image(image, bgr=bgr).decode_pixels()
    factor = math.ceil(math.sqrt(rgb_image.width * rgb_image.height * 3 / MAX_IMAGE_BYTES))
    if factor > 1:
        width, height = (max(side // factor, 1) for side in rgb_image.size)
        resized = rgb_image.resize((width, height), Image.Resampling.BOX)
    message.pixels.width, message.pixels.height = resized.size
    message.pixels.rgb = resized.tobytes()
    return None if resized is rgb_image else rgb_image.size


@dataclass(frozen=True)
class _VocabularyKey:
    """A hashable cache key for a vocabulary, compared by name and content hash."""

    name: str
    hash: str
    vocabulary: Vocabulary = field(compare=False)


@lru_cache(maxsize=8)
def _serialize_vocabulary_field(key: _VocabularyKey) -> bytes:
    message = serialize_vocabulary(key.vocabulary, include_weights=False)
    return pb.DetectRequest(vocabulary=message).SerializeToString()
