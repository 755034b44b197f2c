"""One DetectStream call: a bounded window of items in flight, with replies in request order."""

import asyncio
from collections import deque
from typing import Any

import grpc

from owlbench.v1 import detection_pb2 as pb
from owlbench_server.rpc.call import Call
from owlbench_server.rpc.failures import Failure
from owlbench_server.service.admission import Admission, Ticket
from owlbench_server.service.metrics import Metrics
from owlbench_server.service.service import Service

_METHOD = "DetectStream"


class StreamHandler:
    """Reads an item only when there is capacity for it, so gRPC's flow control applies backpressure."""

    def __init__(self, call: Call, service: Service, admission: Admission, metrics: Metrics) -> None:
        self._call = call
        self._service = service
        self._admission = admission
        self._metrics = metrics
        self._replies: deque[asyncio.Future[bytes]] = deque()
        # Not a local or a task's result, either of which would keep it alive while the stream is idle.
        self._message: bytes | None = None
        self._last_size = 0

    async def process_items(self) -> None:
        """Reply to every item of the stream. Raise UnavailableError if the server stops first."""
        closed = asyncio.ensure_future(self._admission.closed.wait())
        read_task = asyncio.ensure_future(self._read_message())
        try:
            while True:
                futures: list[asyncio.Future[Any]] = [closed, read_task]
                if self._replies:
                    futures.append(self._replies[0])
                await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
                if self._replies and self._replies[0].done():
                    await self._write_oldest_reply()
                elif closed.done() or read_task.exception() or self._message is None:
                    break
                elif self._is_window_full():
                    await self._write_oldest_reply()
                else:
                    self._start_item(self._message)
                    while self._is_window_full():  # assumes that the next item has the same size
                        await self._write_oldest_reply()
                    read_task = asyncio.ensure_future(self._read_message())
            is_exhausted = read_task.done() and self._message is None
            while self._replies:
                await self._write_oldest_reply()
            if is_exhausted:
                read_task.result()
            else:
                self._admission.validate_open()
        finally:
            self._message = None
            closed.cancel()
            read_task.cancel()
            while self._replies:
                self._replies.pop().cancel()

    async def _read_message(self) -> None:
        self._message = await self._call.read_message()
        self._last_size = len(self._message or b"")

    def _is_window_full(self) -> bool:
        """Return whether to wait for items in flight. With none, a full queue rejects the next item."""
        has_capacity = self._admission.has_capacity(self._last_size, self._call.unsent_bytes)
        return bool(self._replies) and (len(self._replies) > self._service.capacity or not has_capacity)

    async def _write_oldest_reply(self) -> None:
        await self._call.write_reply(await self._replies[0])
        self._replies.popleft()

    def _start_item(self, data: bytes) -> None:
        self._message = None
        self._call.release_message()
        item = pb.DetectStreamRequest()
        reply: asyncio.Future[bytes]
        try:
            item.ParseFromString(data)
            ticket = self._admission.admit_request(len(data), self._call.unsent_bytes)
        except Exception as error:
            reply = asyncio.Future()
            reply.set_result(self._serialize_error(item.id, error))
        else:
            reply = asyncio.create_task(self._process_item(item, ticket))
            reply.add_done_callback(lambda _: ticket.release())
        self._replies.append(reply)

    async def _process_item(self, item: pb.DetectStreamRequest, ticket: Ticket) -> bytes:
        try:
            response = await self._service.detect_objects(item.request, ticket, _METHOD)
        except Exception as error:
            return self._serialize_error(item.id, error)
        self._metrics.count_request(_METHOD, grpc.StatusCode.OK)
        return self._serialize_reply(pb.DetectStreamResponse(id=item.id, response=response))

    def _serialize_error(self, item_id: str, error: Exception) -> bytes:
        failure = Failure.from_error(error)
        self._metrics.count_request(_METHOD, failure.code)
        return self._serialize_reply(pb.DetectStreamResponse(id=item_id, error=failure.to_proto()))

    def _serialize_reply(self, reply: pb.DetectStreamResponse) -> bytes:
        return self._call.count_reply(reply.SerializeToString())
