"""A minimal HTTP/2 client. Unlike gRPC's, it can send part of a message and leave replies unread."""

import socket
import threading
from collections import defaultdict
from contextlib import suppress

from owlbench.rpc.channel import Address
from owlbench.rpc.serialization import SERVICE_NAME
from tests.server.rpc.support import TIMEOUT_SECONDS

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS = 4
INITIAL_WINDOW_SETTING = 4
DEFAULT_WINDOW_BYTES = 65_535
FRAME_BYTES = 16_384


def frame_message(message):
    return b"\0" + len(message).to_bytes(4) + message


class Http2Client:
    """Never extends the server's flow-control window, so only the first 64 KiB of replies arrive."""

    def __init__(self, address):
        self.replies = defaultdict(bytes)  # by stream ID
        self.ended_streams = set()
        self.is_closed = False
        self._socket = socket.create_connection(Address.from_string(address))
        self._next_stream_id, self._initial_window = 1, DEFAULT_WINDOW_BYTES
        self._window_deltas = defaultdict(int)
        self._condition, self._send_lock = threading.Condition(), threading.Lock()
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send_frame(SETTINGS, 0, 0)
        self._reader = threading.Thread(target=self._read_frames, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()

    def open_call(self, method, service=SERVICE_NAME):
        headers = {":method": "POST", ":scheme": "http", ":path": f"/{service}/{method}"}
        headers |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{chr(len(key))}{key}{chr(len(value))}{value}" for key, value in headers.items())
        stream_id, self._next_stream_id = self._next_stream_id, self._next_stream_id + 2
        self._send_frame(HEADERS, END_HEADERS, stream_id, block.encode())
        return stream_id

    def send_data(self, stream_id, data, *, end_stream=False):
        """Return once `data` is sent, or the server has ended the call."""
        remaining = memoryview(data)
        while remaining:
            with self._condition:
                assert self._condition.wait_for(
                    lambda: self._has_ended(stream_id) or self._get_window(stream_id) > 0, TIMEOUT_SECONDS
                )
                if self._has_ended(stream_id):
                    return
                size = min(len(remaining), FRAME_BYTES, self._get_window(stream_id))
                self._window_deltas[0] -= size
                self._window_deltas[stream_id] -= size
            flags = END_STREAM if end_stream and size == len(remaining) else 0
            self._send_frame(DATA, flags, stream_id, remaining[:size])
            remaining = remaining[size:]

    def _has_ended(self, stream_id):
        return self.is_closed or stream_id in self.ended_streams

    def _get_window(self, stream_id):
        stream_window = self._initial_window + self._window_deltas[stream_id]
        return min(stream_window, DEFAULT_WINDOW_BYTES + self._window_deltas[0])

    def _send_frame(self, frame_type, flags, stream_id, payload=b""):
        header = len(payload).to_bytes(3) + bytes([frame_type, flags]) + stream_id.to_bytes(4)
        with self._send_lock, suppress(ConnectionError):
            self._socket.sendall(header + payload)

    def _read_frames(self):
        with suppress(ConnectionError), self._socket.makefile("rb") as file:
            while len(header := file.read(9)) == 9:
                payload = file.read(int.from_bytes(header[:3]))
                with self._condition:
                    self._handle_frame(header[3], header[4], int.from_bytes(header[5:]), payload)
                    self._condition.notify_all()
        with self._condition:
            self.is_closed = True
            self._condition.notify_all()

    def _handle_frame(self, frame_type, flags, stream_id, payload):
        if frame_type == DATA:
            self.replies[stream_id] += payload
        elif frame_type == RST_STREAM or (frame_type == HEADERS and flags & END_STREAM):
            self.ended_streams.add(stream_id)
        elif frame_type == WINDOW_UPDATE:
            self._window_deltas[stream_id] += int.from_bytes(payload)
        elif frame_type == PING and not flags & ACK:
            self._send_frame(PING, ACK, 0, payload)
        elif frame_type == SETTINGS and not flags & ACK:
            for offset in range(0, len(payload), 6):
                if int.from_bytes(payload[offset : offset + 2]) == INITIAL_WINDOW_SETTING:
                    self._initial_window = int.from_bytes(payload[offset + 2 : offset + 6])
            self._send_frame(SETTINGS, ACK, 0)
