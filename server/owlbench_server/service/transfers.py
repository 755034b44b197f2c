"""The bound on memory outside the queue: requests not yet admitted, and replies not yet sent.

gRPC delivers a message only when it is complete, and has no memory quota in Python. So the size of partial
messages is measured per connection, as the bytes that its socket received minus the bytes delivered.
No capacity is reserved: over a limit, the connection that uses the most is evicted from. Only the event
loop's thread changes this state.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from owlbench.errors import OwlbenchError, UnavailableError
from owlbench.rpc.serialization import MAX_MESSAGE_BYTES
from owlbench_server.service.admission import QueueFullError
from owlbench_server.service.sockets import AcceptedSocket, Peer, find_accepted_sockets

MAX_CONNECTIONS = 2048
MAX_OPEN_CALLS = 4096  # in addition to the admitted requests
WINDOW_BYTES = 2**20  # the flow-control window: what a call buffers while no read is pending

_POLL_SECONDS = 0.02
_EVICTION_PUSHBACK_MS = 500


class Transfer:
    """One open call. `cancel` receives the error with which to end it."""

    def __init__(self, connection: "Connection", cancel: Callable[[OwlbenchError], None]) -> None:
        self.connection = connection
        self.cancel = cancel
        self.read_offset: int | None = None  # `connection.received_bytes` when the pending read began
        self.request_bytes = 0  # of a complete message that is not yet admitted
        self.reply_bytes = 0
        self.is_writing = False  # a status would queue behind the write, so `cancel` cannot end the call

    @property
    def is_cancellable(self) -> bool:
        return (self.read_offset is not None or self.request_bytes > 0) and not self.is_writing

    def get_buffer_limit(self) -> int:
        """Return an upper bound on the bytes that the transport buffers for this call."""
        if self.read_offset is None:
            return WINDOW_BYTES
        return WINDOW_BYTES + min(self.connection.received_bytes - self.read_offset, MAX_MESSAGE_BYTES)


class Connection:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.socket: AcceptedSocket | None = None
        self.transfers: dict[Transfer, None] = {}  # oldest first
        self.received_bytes = 0  # by the socket, at the last sample
        self.buffered_bytes = 0  # received and not delivered; may be negative between samples
        self.request_bytes = 0  # the sums over `transfers`
        self.reply_bytes = 0

    @property
    def upload_bytes(self) -> int:
        return max(self.buffered_bytes, 0) + self.request_bytes

    def sample_socket(self) -> None:
        if self.socket is None:
            return
        try:
            received_bytes = self.socket.count_received_bytes()
        except OSError:
            self.socket, received_bytes = None, 0
        if received_bytes < self.received_bytes:  # closed, or a new connection from the same port
            self.received_bytes = self.buffered_bytes = 0
        self.buffered_bytes += received_bytes - self.received_bytes
        self.received_bytes = received_bytes
        self.clamp_buffered_bytes()

    def clamp_buffered_bytes(self) -> None:
        """Discount headers and the discarded data of refused calls, which are never delivered."""
        limit = 0
        for transfer in self.transfers:
            if limit >= self.buffered_bytes:
                break
            limit += transfer.get_buffer_limit()
        self.buffered_bytes = max(min(self.buffered_bytes, limit), 0)


class TransferLimiter:
    """Limits open calls to `max_calls`, and uploads and unsent replies to `max_bytes` each."""

    def __init__(self, max_bytes: int) -> None:
        self.max_calls = MAX_OPEN_CALLS
        self.call_count = 0
        self.upload_bytes = 0  # at the last poll
        self.reply_bytes = 0
        self.on_eviction: Callable[[], None] = lambda: None
        self.decompression_lock = asyncio.Lock()  # the output is counted only when it is complete
        self._max_bytes = max_bytes
        self._connections: dict[Peer, Connection] = {}
        self._active: set[Connection] = set()  # those to sample at the next poll
        self._has_active = asyncio.Event()

    def open_transfer(self, peer: Peer, cancel: Callable[[OwlbenchError], None]) -> Transfer:
        if self.call_count >= self.max_calls:
            largest = max(self._connections.values(), key=lambda connection: len(connection.transfers))
            self._evict_call(largest, newest=False)
        connection = self._connections.get(peer) or self._connections.setdefault(peer, Connection(peer))
        transfer = Transfer(connection, cancel)
        connection.transfers[transfer] = None
        self.call_count += 1
        self._activate_connection(connection)
        return transfer

    def close_transfer(self, transfer: Transfer) -> None:
        if transfer in transfer.connection.transfers:
            self.set_request_bytes(transfer, 0)
            self.add_reply_bytes(transfer, -transfer.reply_bytes)
            del transfer.connection.transfers[transfer]
            self.call_count -= 1

    def begin_read(self, transfer: Transfer) -> None:
        transfer.read_offset = transfer.connection.received_bytes
        self._activate_connection(transfer.connection)

    def end_read(self, transfer: Transfer, size: int) -> None:
        transfer.read_offset = None
        transfer.connection.buffered_bytes -= size
        self.set_request_bytes(transfer, size)

    def set_request_bytes(self, transfer: Transfer, size: int) -> None:
        if transfer in transfer.connection.transfers:
            transfer.connection.request_bytes += size - transfer.request_bytes
            transfer.request_bytes = size
            self._activate_connection(transfer.connection)

    def add_reply_bytes(self, transfer: Transfer, size: int) -> None:
        if transfer in transfer.connection.transfers:
            transfer.reply_bytes += size
            transfer.connection.reply_bytes += size
            self.reply_bytes += size
            self._activate_connection(transfer.connection)

    def cancel_uploads(self) -> None:
        """End the calls that are waiting for a request. Call it after the admitted requests are drained."""
        for connection in self._connections.values():
            for transfer in connection.transfers:
                if transfer.is_cancellable and not transfer.reply_bytes:
                    transfer.cancel(UnavailableError("the server is stopping"))

    async def enforce_limits(self, port: int) -> None:
        """Poll the active connections to local `port` until cancelled."""
        interval = _POLL_SECONDS
        while await self._has_active.wait():
            await asyncio.sleep(interval)
            start_time = time.thread_time()
            self._sample_connections(port)
            self._limit_uploads()
            self._limit_replies()
            self._deactivate_idle_connections()
            interval = max(_POLL_SECONDS, 10 * (time.thread_time() - start_time))  # at most 10% of the loop

    def _activate_connection(self, connection: Connection) -> None:
        self._active.add(connection)
        self._has_active.set()

    def _sample_connections(self, port: int) -> None:
        for connection in self._active:
            connection.sample_socket()
        if not (unresolved := [connection for connection in self._active if not connection.socket]):
            return
        known_descriptors = {connection.socket.descriptor for connection in self._active if connection.socket}
        sockets = find_accepted_sockets(port, known_descriptors)
        for connection in unresolved:
            connection.socket = sockets.get(connection.peer)
            connection.sample_socket()
        self._connections = {
            peer: connection
            for peer, connection in self._connections.items()
            if connection.transfers or connection in self._active or peer in sockets
        }

    def _limit_uploads(self) -> None:
        # One message of any valid size fits: otherwise no retry of it could succeed.
        limit = max(self._max_bytes, MAX_MESSAGE_BYTES + WINDOW_BYTES)
        self.upload_bytes = sum(connection.upload_bytes for connection in self._active)
        while self.upload_bytes > limit:
            largest = max(self._active, key=lambda connection: connection.upload_bytes)
            self.upload_bytes -= largest.upload_bytes
            self._evict_call(largest, newest=True)  # the oldest uploads are the nearest to completion
            largest.clamp_buffered_bytes()
            self.upload_bytes += largest.upload_bytes

    def _limit_replies(self) -> None:
        while self.reply_bytes > max(self._max_bytes, MAX_MESSAGE_BYTES):
            largest = max(self._connections.values(), key=lambda connection: connection.reply_bytes)
            self._close_connection(largest)

    def _deactivate_idle_connections(self) -> None:
        self._active = {
            connection
            for connection in self._active
            if any(
                transfer.read_offset is not None or transfer.request_bytes or transfer.reply_bytes
                for transfer in connection.transfers
            )
        }
        if not self._active:
            self._has_active.clear()

    def _evict_call(self, connection: Connection, *, newest: bool) -> None:
        """Cancel one call that is waiting for a request. Without one, close the connection."""
        transfers = reversed(connection.transfers) if newest else iter(connection.transfers)
        if transfer := next((transfer for transfer in transfers if transfer.is_cancellable), None):
            transfer.cancel(QueueFullError(_EVICTION_PUSHBACK_MS))
            self.close_transfer(transfer)
            self.on_eviction()
        else:
            self._close_connection(connection)

    def _close_connection(self, connection: Connection) -> None:
        for transfer in list(connection.transfers):
            self.close_transfer(transfer)
            self.on_eviction()
        if connection.socket:
            with suppress(OSError):  # already closed
                connection.socket.shut_down_connection()
