"""Conversion between owlbench's types and the messages of detection.proto, in both directions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from owlbench.detections import Detections
from owlbench.encoder import EncoderInfo
from owlbench.errors import InvalidImageError
from owlbench.images import validate_image_byte_count
from owlbench.limits import MAX_IMAGE_BYTES
from owlbench.options import Options, validate_options
from owlbench.regions import Regions
from owlbench.v1 import detection_pb2 as pb

SERVICE_NAME = "owlbench.v1.DetectionService"
MAX_MESSAGE_BYTES = 2 * MAX_IMAGE_BYTES  # the largest image, and the same size for its vocabulary

# Trailers that qualify a status, and the values of the first.
ERROR_KIND_KEY = "owlbench-error"
PUSHBACK_KEY = "grpc-retry-pushback-ms"
SERVER_ID_KEY = "owlbench-server-id"
IMAGE_ERROR = "image"
OVERLOADED_ERROR = "overloaded"
WEIGHTS_ERROR = "weights"

_NMS_MODES = {"class": pb.NMS_MODE_CLASS, "across": pb.NMS_MODE_ACROSS, "soft": pb.NMS_MODE_SOFT}
_NMS_NAMES = {number: name for name, number in _NMS_MODES.items()}


@dataclass(frozen=True)
class ServedVocabulary:
    hash: str
    classes: tuple[str, ...]


@dataclass(frozen=True)
class ServerInfo:
    """A server's model, vocabularies, capacity and version."""

    encoder: EncoderInfo
    vocabularies: Mapping[str, ServedVocabulary]  # by name
    capacity: int  # the number of in-flight images that saturates the server
    version: str


def serialize_decode_options(options: Options) -> pb.DecodeOptions:
    """Return the message for `options`, which must come from `validate_options`."""
    values: dict[str, Any] = dict(options)
    if values.get("nms", 0) is None:
        values["no_nms"] = True
    if "nms_mode" in values:
        values["nms_mode"] = _NMS_MODES[values["nms_mode"]]
    if "tiles" in values:
        values["tiles"] = values["tiles"]._asdict()
    return pb.DecodeOptions(**values)


def deserialize_decode_options(message: pb.DecodeOptions) -> Options:
    values = {field.name: value for field, value in message.ListFields()}
    if values.pop("no_nms", False):
        values["nms"] = None
    if "class_thresholds" in values:
        values["class_thresholds"] = dict(message.class_thresholds)
    if "nms_mode" in values:
        values["nms_mode"] = _NMS_NAMES.get(message.nms_mode, message.nms_mode)
    if "tiles" in values:
        values["tiles"] = (message.tiles.columns, message.tiles.rows)
    return validate_options(values)


def deserialize_image(message: pb.Image) -> bytes | NDArray[np.uint8]:
    """Return encoded bytes or (H, W, 3) pixels, never a string, which a detector would open as a path."""
    match message.WhichOneof("source"):
        case "encoded":
            encoded = message.encoded
            validate_image_byte_count(len(encoded))
            return encoded
        case "pixels":
            width, height, rgb = message.pixels.width, message.pixels.height, message.pixels.rgb
            validate_image_byte_count(len(rgb))
            if min(width, height) < 1 or len(rgb) != height * width * 3:
                raise InvalidImageError(
                    f"the image's {len(rgb):,} bytes are not {width} × {height} pixels of 3 bytes each"
                )
            return np.frombuffer(rgb, np.uint8).reshape(height, width, 3)
    raise InvalidImageError("the request contains no image; set image.encoded or image.pixels")


def serialize_detections(detections: Detections) -> pb.DetectResponse:
    return pb.DetectResponse(
        boxes=detections.boxes.ravel().tolist(),
        scores=detections.scores.tolist(),
        labels=detections.labels,
        class_ids=detections.class_ids.tolist(),
        width=detections.width,
        height=detections.height,
        revision=detections.revision,
        vocabulary_hash=detections.vocabulary_hash,
        timings=detections.timings,
        truncated=detections.truncated,
    )


def deserialize_detections(message: pb.DetectResponse) -> Detections:
    return Detections(
        boxes=np.array(message.boxes[:], np.float32).reshape(-1, 4),
        scores=np.array(message.scores[:], np.float32),
        labels=message.labels[:],
        class_ids=np.array(message.class_ids[:], np.int64),
        width=message.width,
        height=message.height,
        revision=message.revision,
        vocabulary_hash=message.vocabulary_hash,
        timings=dict(message.timings),
        truncated=message.truncated,
    )


def serialize_regions(regions: Regions) -> pb.EmbedImageResponse:
    return pb.EmbedImageResponse(
        dimension=regions.embeddings.shape[1],
        boxes=_pack_array(regions.boxes, "<f4"),
        embeddings=_pack_array(regions.embeddings, "<f2"),
        shift=_pack_array(regions.shift, "<f4"),
        scale=_pack_array(regions.scale, "<f4"),
        width=regions.width,
        height=regions.height,
        orientation=regions.orientation,
    )


def deserialize_regions(message: pb.EmbedImageResponse) -> Regions:
    return Regions(
        boxes=_unpack_array(message.boxes, "<f4").reshape(-1, 4),
        embeddings=_unpack_array(message.embeddings, "<f2").reshape(-1, message.dimension),
        shift=_unpack_array(message.shift, "<f4"),
        scale=_unpack_array(message.scale, "<f4"),
        width=message.width,
        height=message.height,
        orientation=message.orientation,
    )


def serialize_embeddings(embeddings: NDArray[np.float32]) -> pb.EmbedTextResponse:
    return pb.EmbedTextResponse(dimension=embeddings.shape[1], embeddings=_pack_array(embeddings, "<f4"))


def deserialize_embeddings(message: pb.EmbedTextResponse) -> NDArray[np.float32]:
    return _unpack_array(message.embeddings, "<f4").reshape(-1, message.dimension)


def serialize_info(info: ServerInfo) -> pb.GetInfoResponse:
    return pb.GetInfoResponse(
        model=pb.ModelInfo(**asdict(info.encoder)),
        vocabularies=[
            pb.VocabularyInfo(name=name, hash=entry.hash, classes=entry.classes)
            for name, entry in info.vocabularies.items()
        ],
        capacity=info.capacity,
        version=info.version,
    )


def deserialize_info(message: pb.GetInfoResponse) -> ServerInfo:
    return ServerInfo(
        EncoderInfo(**{field.name: getattr(message.model, field.name) for field in fields(EncoderInfo)}),
        {entry.name: ServedVocabulary(entry.hash, tuple(entry.classes)) for entry in message.vocabularies},
        message.capacity,
        message.version,
    )


def _pack_array(array: NDArray[Any], dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()


def _unpack_array(data: bytes, dtype: str) -> NDArray[Any]:
    return np.frombuffer(data, dtype).copy()  # a view of bytes is read-only, which torch warns about
