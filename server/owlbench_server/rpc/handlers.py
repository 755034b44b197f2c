"""The gRPC method handlers: admission, then the service, then a reply or a status."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from owlbench.errors import UnavailableError
from owlbench.rpc.serialization import SERVICE_NAME
from owlbench.v1 import detection_pb2 as pb
from owlbench_server.rpc.call import Call, Context
from owlbench_server.rpc.failures import Failure
from owlbench_server.rpc.streaming import StreamHandler
from owlbench_server.service.admission import Admission, Ticket
from owlbench_server.service.metrics import Metrics
from owlbench_server.service.service import Service
from owlbench_server.service.transfers import TransferLimiter


@dataclass(frozen=True)
class ServingState:
    """The components that exist only once the model is warmed up."""

    service: Service
    admission: Admission


_MethodHandler = Callable[[ServingState, Call], Awaitable[bytes | None]]


class Handlers:
    def __init__(self, metrics: Metrics, limiter: TransferLimiter) -> None:
        self._limiter = limiter
        self.state: ServingState | None = None
        self._metrics = metrics

    def to_grpc_handler(self) -> grpc.GenericRpcHandler:
        unary_handlers: dict[str, _MethodHandler] = {
            "Detect": partial(_handle_queued_call, pb.DetectRequest, Service.detect_objects),
            "EmbedImage": partial(_handle_queued_call, pb.EmbedImageRequest, Service.embed_image),
            "EmbedText": partial(_handle_queued_call, pb.EmbedTextRequest, Service.embed_text),
            "GetInfo": _get_info,
            "GetVocabulary": partial(_handle_queued_call, pb.GetVocabularyRequest, Service.get_vocabulary),
            "ResolveExamples": partial(
                _handle_queued_call, pb.ResolveExamplesRequest, Service.resolve_examples
            ),
        }
        # On the wire, a stream of one request is a unary call. Handled as a stream, it can be refused
        # before its body is read.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method: grpc.stream_unary_rpc_method_handler(self._wrap_handler(method, method_handler))
            for method, method_handler in unary_handlers.items()
        }
        handlers["DetectStream"] = grpc.stream_stream_rpc_method_handler(
            self._wrap_handler("DetectStream", self._handle_stream)
        )
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    def _wrap_handler(
        self, method: str, method_handler: _MethodHandler
    ) -> Callable[[object, Context], Awaitable[bytes | None]]:
        """Return a gRPC handler that runs `method_handler`, counts its outcome and maps its errors."""

        async def handle_call(_: object, context: Context) -> bytes | None:
            call = Call(context, self._limiter)
            try:
                if self.state is None:
                    raise UnavailableError("the server is still loading its model")
                async with call.allow_eviction():
                    reply = await method_handler(self.state, call)
            except asyncio.CancelledError:
                remaining_seconds = context.time_remaining()
                # The client's timer may fire just before the server's.
                is_expired = remaining_seconds is not None and remaining_seconds < 0.05
                code = grpc.StatusCode.DEADLINE_EXCEEDED if is_expired else grpc.StatusCode.CANCELLED
                self._metrics.count_request(method, code)
                raise
            except Exception as error:
                failure = Failure.from_error(error)
            else:
                if reply is not None:  # a stream counts its items instead
                    self._metrics.count_request(method, grpc.StatusCode.OK)
                    call.count_reply(reply)
                return reply
            # Outside the `except`, or the abort's traceback would keep the request's bytes alive.
            self._metrics.count_request(method, failure.code)
            return await call.abort_with_failure(failure)

        return handle_call

    async def _handle_stream(self, state: ServingState, call: Call) -> None:
        await StreamHandler(call, state.service, state.admission, self._metrics).process_items()


async def _handle_queued_call(
    request_type: type[Message],
    method_handler: Callable[[Service, Any, Ticket], Awaitable[Message]],
    state: ServingState,
    call: Call,
) -> bytes:
    # Nothing is reserved for the upload, so a call that sends nothing takes no capacity from others.
    state.admission.validate_capacity()
    data = await call.read_request()
    ticket = state.admission.admit_request(len(data), call.unsent_bytes)
    try:
        request = request_type.FromString(data)
        del data
        return (await method_handler(state.service, request, ticket)).SerializeToString()
    finally:
        ticket.release()


async def _get_info(state: ServingState, _: Call) -> bytes:
    return state.service.get_info().SerializeToString()
