"""Transfer limits for gRPC's health and reflection services, which read their requests themselves."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from owlbench.rpc.serialization import SERVICE_NAME
from owlbench_server.rpc.call import Call, Context
from owlbench_server.rpc.failures import Failure
from owlbench_server.service.transfers import TransferLimiter

MAX_REQUEST_BYTES = 4096  # a request holds one service, symbol or file name


class StandardServiceInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, limiter: TransferLimiter) -> None:
        self._limiter = limiter

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith(f"/{SERVICE_NAME}/"):
            return handler

        async def handle_call(_: object, context: Context) -> None:
            call = Call(context, self._limiter)
            try:
                async with call.allow_eviction():
                    await _run_handler(handler, call, context)
            except grpc.aio.AbortError:
                raise
            except Exception as error:
                failure = Failure.from_error(error)
            else:
                return
            await call.abort_with_failure(failure)

        return grpc.stream_stream_rpc_method_handler(
            handle_call, response_serializer=handler.response_serializer
        )


async def _run_handler(handler: Any, call: Call, context: Context) -> None:
    async def read_requests() -> AsyncIterator[object]:
        while (message := await call.read_message(MAX_REQUEST_BYTES)) is not None:
            call.release_message()
            yield handler.request_deserializer(message)

    if handler.request_streaming:
        result = handler.stream_stream(read_requests(), context)
    else:
        request = handler.request_deserializer(await call.read_request(MAX_REQUEST_BYTES))
        result = (handler.unary_unary or handler.unary_stream)(request, context)
    if inspect.isasyncgen(result):
        async for response in result:
            await context.write(response)
    elif (response := await result) is not None:
        await context.write(response)
