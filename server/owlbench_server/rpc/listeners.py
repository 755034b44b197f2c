"""The gRPC, health and metrics listeners of a server. The coroutines run on its event loop."""

import asyncio
from contextlib import AsyncExitStack, suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from owlbench.errors import InvalidInputError, Parameter
from owlbench.rpc.channel import Address
from owlbench.rpc.serialization import MAX_MESSAGE_BYTES, SERVICE_NAME
from owlbench_server.rpc.auth import TokenInterceptor
from owlbench_server.rpc.handlers import Handlers, ServingState
from owlbench_server.rpc.settings import Settings
from owlbench_server.rpc.standard_services import MAX_REQUEST_BYTES, StandardServiceInterceptor
from owlbench_server.service.metrics import Metrics
from owlbench_server.service.transfers import MAX_CONNECTIONS, WINDOW_BYTES, TransferLimiter

_COMMON_OPTIONS = (
    ("grpc.so_reuseport", 0),  # by default a second server would silently share the port
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),  # a margin for clients that ping every 10 s
    ("grpc.keepalive_time_ms", 60_000),  # frees the work of disconnected clients
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.http2.bdp_probe", 0),  # it would grow each call's window to 4 MiB or more
)
_SERVICE_OPTIONS = (
    *_COMMON_OPTIONS,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    ("grpc.http2.max_frame_size", WINDOW_BYTES),
    ("grpc.per_message_decompression", 0),  # see `compression`
)
_HEALTH_OPTIONS = (
    *_COMMON_OPTIONS,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_concurrent_streams", 4),  # for each connection
)
_FLUSH_SECONDS = 5  # for replies that are computed but not yet sent


class Listeners:
    address: Address
    health_address: Address | None = None
    metrics_address: Address | None = None

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._limiter = TransferLimiter(settings.max_queue_mib * 2**20)
        metrics.watch_transfers(self._limiter)
        self._handlers = Handlers(metrics, self._limiter)
        self._health = health.aio.HealthServicer()
        self._exit_stack = AsyncExitStack()

    async def bind_ports(self) -> None:
        """Bind every port, and set the health status to NOT_SERVING."""
        settings = self._settings
        ip, credentials = settings.resolve_host(), settings.load_credentials()
        await self._set_health_status(is_serving=False)
        auth_interceptors = [TokenInterceptor(settings.token, self._metrics)] if settings.token else []
        server = grpc.aio.server(
            handlers=[self._handlers.to_grpc_handler()],
            interceptors=[*auth_interceptors, StandardServiceInterceptor(self._limiter)],
            options=_SERVICE_OPTIONS,
        )
        reflection.enable_server_reflection(
            (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )
        self.address = await self._start_grpc_server(server, Address(ip, settings.port), "port", credentials)
        self._exit_stack.callback(asyncio.create_task(self._limiter.enforce_limits(self.address.port)).cancel)
        if settings.health_port is not None:
            health_server = grpc.aio.server(options=_HEALTH_OPTIONS)
            self.health_address = await self._start_grpc_server(
                health_server, Address(ip, settings.health_port), "health_port"
            )
        if settings.metrics_port is not None:
            self.metrics_address = self._start_metrics_server(Address(ip, settings.metrics_port))

    async def start_serving(self, state: ServingState) -> None:
        self._handlers.state = state
        self._limiter.max_calls += state.admission.max_requests
        await self._set_health_status(is_serving=True)

    async def close(self) -> None:
        """Reject new requests, drain the admitted ones, and release the ports."""
        await self._health.enter_graceful_shutdown()
        if state := self._handlers.state:
            with suppress(TimeoutError):
                await asyncio.wait_for(state.admission.drain_requests(), self._settings.grace)
        self._limiter.cancel_uploads()
        await self._exit_stack.aclose()

    async def _set_health_status(self, *, is_serving: bool) -> None:
        status = (
            health_pb2.HealthCheckResponse.SERVING
            if is_serving
            else health_pb2.HealthCheckResponse.NOT_SERVING
        )
        for name in (health.OVERALL_HEALTH, SERVICE_NAME):
            await self._health.set(name, status)

    async def _start_grpc_server(
        self,
        server: grpc.aio.Server,
        address: Address,
        parameter: str,
        credentials: grpc.ServerCredentials | None = None,
    ) -> Address:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        try:
            if credentials:
                port = server.add_secure_port(str(address), credentials)
            else:
                port = server.add_insecure_port(str(address))
        except RuntimeError as error:
            raise _make_bind_error(address, parameter) from error
        await server.start()
        self._exit_stack.push_async_callback(server.stop, _FLUSH_SECONDS)
        return address._replace(port=port)

    def _start_metrics_server(self, address: Address) -> Address:
        try:
            server, _ = start_http_server(address.port, address.host, self._metrics.registry)
        except OSError as error:
            raise _make_bind_error(address, "metrics_port") from error
        self._exit_stack.callback(server.server_close)
        self._exit_stack.push_async_callback(asyncio.to_thread, server.shutdown)
        return address._replace(port=server.server_port)


def _make_bind_error(address: Address, parameter: str) -> InvalidInputError:
    return InvalidInputError(
        f"cannot listen on {address}: the port is in use or reserved, or the address is not local; change ",
        Parameter(parameter),
        " or ",
        Parameter("host"),
    )
