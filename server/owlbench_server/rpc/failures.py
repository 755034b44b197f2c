"""Conversion of exceptions to gRPC statuses and trailers."""

import logging
import traceback
from dataclasses import dataclass
from typing import Self

import grpc
from google.protobuf.message import DecodeError

from owlbench.errors import InvalidImageError, InvalidInputError, UnavailableError
from owlbench.rpc import serialization
from owlbench.v1 import detection_pb2 as pb
from owlbench_server.rpc.compression import MessageTooLargeError
from owlbench_server.service.admission import QueueFullError
from owlbench_server.service.weights_cache import WeightsMissingError

_MAX_STATUS_MESSAGE_BYTES = 2000  # percent-encoding may triple it, and clients drop trailers over 8 KiB


@dataclass(frozen=True)
class Failure:
    code: grpc.StatusCode
    message: str
    kind: str = ""
    pushback_ms: int = 0
    server_id: str = ""

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        message = _truncate_message(str(error))
        match error:
            case InvalidImageError():
                return cls(grpc.StatusCode.INVALID_ARGUMENT, message, serialization.IMAGE_ERROR)
            case MessageTooLargeError():
                return cls(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
            case InvalidInputError():
                return cls(grpc.StatusCode.INVALID_ARGUMENT, message)
            case DecodeError():
                return cls(grpc.StatusCode.INVALID_ARGUMENT, "the request is not a valid protobuf message")
            case QueueFullError():
                return cls(
                    grpc.StatusCode.UNAVAILABLE, message, serialization.OVERLOADED_ERROR, error.pushback_ms
                )
            case WeightsMissingError():
                code = grpc.StatusCode.FAILED_PRECONDITION
                return cls(code, message, serialization.WEIGHTS_ERROR, server_id=error.server_id)
            case UnavailableError():
                return cls(grpc.StatusCode.UNAVAILABLE, message)
        # An unexpected error's message might quote a prompt, so only its type and traceback are logged.
        name, stack_trace = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("owlbench").error("a request failed with %s at:\n%s", name, stack_trace.rstrip())
        return cls(grpc.StatusCode.INTERNAL, f"internal error ({name}); see the server log for the traceback")

    def to_trailers(self) -> tuple[tuple[str, str], ...]:
        values = {
            serialization.ERROR_KIND_KEY: self.kind,
            serialization.PUSHBACK_KEY: self.pushback_ms,
            serialization.SERVER_ID_KEY: self.server_id,
        }
        return tuple((key, str(value)) for key, value in values.items() if value)

    def to_proto(self) -> pb.Error:
        return pb.Error(
            code=self.code.value[0], message=self.message, kind=self.kind, retry_pushback_ms=self.pushback_ms
        )


def _truncate_message(message: str) -> str:
    """Truncate the middle of a long `message`, where a value is quoted: the end has the remedy."""
    data, half = message.encode(errors="replace"), _MAX_STATUS_MESSAGE_BYTES // 2
    if len(data) > _MAX_STATUS_MESSAGE_BYTES:
        data = data[:half] + b"..." + data[-half:]
    return data.decode(errors="ignore")
