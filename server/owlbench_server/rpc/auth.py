"""Bearer token authentication, which runs before any of a request's body is read."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from owlbench_server.rpc.call import Context, abort_call
from owlbench_server.rpc.failures import Failure
from owlbench_server.service.metrics import Metrics

_UNAUTHENTICATED_PREFIX = "/grpc.health.v1.Health/"


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str, metrics: Metrics) -> None:
        self._token = token.encode()
        self._metrics = metrics

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method.startswith(_UNAUTHENTICATED_PREFIX) or self._has_valid_token(
            handler_call_details
        ):
            return await continuation(handler_call_details)
        self._metrics.count_request("any", grpc.StatusCode.UNAUTHENTICATED)
        return grpc.stream_stream_rpc_method_handler(_abort_unauthenticated)

    def _has_valid_token(self, details: grpc.HandlerCallDetails) -> bool:
        scheme, _, token = str(dict(details.invocation_metadata).get("authorization", "")).partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(token.encode(errors="replace"), self._token)


async def _abort_unauthenticated(_: object, context: Context) -> None:
    await abort_call(
        context, Failure(grpc.StatusCode.UNAUTHENTICATED, "the bearer token is missing or wrong")
    )
