"""One gRPC call, whose reads and writes are counted by the `TransferLimiter`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from owlbench.errors import InvalidInputError, OwlbenchError
from owlbench.rpc.serialization import MAX_MESSAGE_BYTES
from owlbench_server.rpc.compression import MessageTooLargeError, decompress_message, is_compressed
from owlbench_server.rpc.failures import Failure
from owlbench_server.service.sockets import Peer, normalize_peer
from owlbench_server.service.transfers import MAX_CONNECTIONS, TransferLimiter

Context = grpc.aio.ServicerContext[Any, Any]


class Call:
    """One call's I/O. Create it in the handler's task: it counts until that ends, after the last write."""

    def __init__(self, context: Context, limiter: TransferLimiter) -> None:
        self._context = context
        self._limiter = limiter
        self._scope: asyncio.Timeout | None = None
        self._error: OwlbenchError | None = None
        self._transfer = limiter.open_transfer(_parse_peer(context.peer()), self._cancel_call)
        _add_task_callback(self._close_transfer)

    @property
    def unsent_bytes(self) -> int:
        """The size of the unsent replies of all calls on this call's connection."""
        return self._transfer.connection.reply_bytes

    @asynccontextmanager
    async def allow_eviction(self) -> AsyncIterator[None]:
        """Raise the limiter's error from the block if the limiter cancels the call."""
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._scope = self._error = None

    async def read_message(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes | None:
        """Return the next message, or None after the last. It counts until `release_message`."""
        self._limiter.begin_read(self._transfer)
        message: object = await self._context.read()
        self._limiter.end_read(self._transfer, len(message) if isinstance(message, bytes) else 0)
        if not isinstance(message, bytes):
            return None
        if is_compressed(message):
            async with self._limiter.decompression_lock:
                message = await asyncio.to_thread(decompress_message, message, max_bytes)
            self._limiter.set_request_bytes(self._transfer, len(message))
        if len(message) > max_bytes:
            raise MessageTooLargeError(max_bytes)
        return message

    async def read_request(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
        """Return the one message of a unary call."""
        if (message := await self.read_message(max_bytes)) is None:
            raise InvalidInputError("the call ended without a request")
        self.release_message()
        return message

    def release_message(self) -> None:
        self._limiter.set_request_bytes(self._transfer, 0)

    def count_reply(self, reply: bytes) -> bytes:
        """Count `reply` until `write_reply` has sent it, or the call ends."""
        self._limiter.add_reply_bytes(self._transfer, len(reply))
        return reply

    async def write_reply(self, reply: bytes) -> None:
        self._transfer.is_writing = True
        await self._context.write(reply)
        self._transfer.is_writing = False
        self._limiter.add_reply_bytes(self._transfer, -len(reply))

    async def abort_with_failure(self, failure: Failure) -> NoReturn:
        self._transfer.is_writing = True
        await abort_call(self._context, failure)

    def _cancel_call(self, error: OwlbenchError) -> None:
        if self._scope and not self._error:
            self._error = error
            self._scope.reschedule(0)

    def _close_transfer(self) -> None:
        self._limiter.close_transfer(self._transfer)
        del self._context  # in a reference cycle with `_transfer`


async def abort_call(context: Context, failure: Failure) -> NoReturn:
    """End the call with `failure`, and free its buffers without waiting for the garbage collector."""
    try:
        await context.abort(failure.code, failure.message, failure.to_trailers())
    except grpc.aio.AbortError as error:
        # The context references the error, whose traceback references the context.
        _add_task_callback(partial(error.with_traceback, None))
        raise
    except grpc.aio.InternalError:  # the client has already ended the call; gRPC would log a traceback
        raise asyncio.CancelledError from None


def _add_task_callback(callback: Callable[[], object]) -> None:
    if task := asyncio.current_task():
        task.add_done_callback(lambda _: callback())


@lru_cache(MAX_CONNECTIONS)
def _parse_peer(uri: str) -> Peer:
    """Parse `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`. A call that has already ended may have no URI."""
    if not uri.startswith("ipv"):
        return "", 0
    host, _, port = unquote(uri).partition(":")[2].rpartition(":")
    return normalize_peer(host.strip("[]"), int(port))
