"""Access to the TCP sockets that a library accepted in this process. Requires Linux."""

import ipaddress
import os
import socket
import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

Peer = tuple[str, int]  # a normalized IP address and a port

_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info


def normalize_peer(host: str, port: int) -> Peer:
    """Drop the IPv6 zone, and convert an IPv4-mapped address to IPv4."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address), port


class AcceptedSocket:
    """A file descriptor that its owner may close at any time, after which the methods raise OSError."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        with _borrow_socket(descriptor) as borrowed:
            self._peer_name = borrowed.getpeername()
            is_ip = borrowed.family in (socket.AF_INET, socket.AF_INET6)
            self.local_port = borrowed.getsockname()[1] if is_ip else None

    def get_peer(self) -> Peer:
        return normalize_peer(*self._peer_name[:2])

    def count_received_bytes(self) -> int:
        with _borrow_socket(self.descriptor) as borrowed:
            self._validate_peer(borrowed)
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        return int(_BYTES_RECEIVED.unpack(info)[0])

    def shut_down_connection(self) -> None:
        # A duplicate cannot be closed and reused between the validation and the shutdown.
        with _borrow_socket(self.descriptor) as borrowed, borrowed.dup() as duplicate:
            self._validate_peer(duplicate)
            duplicate.shutdown(socket.SHUT_RDWR)

    def _validate_peer(self, candidate: socket.socket) -> None:
        if candidate.getpeername() != self._peer_name:
            raise ConnectionError(f"file descriptor {self.descriptor} was closed and reused")


def find_accepted_sockets(port: int, known_descriptors: Container[int]) -> dict[Peer, AcceptedSocket]:
    """Return the connections to local `port`, except those in `known_descriptors`."""
    sockets = {}
    with suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with suppress(OSError):  # not a connected socket
                if descriptor not in known_descriptors:
                    accepted = AcceptedSocket(descriptor)
                    if accepted.local_port == port:
                        sockets[accepted.get_peer()] = accepted
    return sockets


@contextmanager
def _borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    # SOCK_NONBLOCK in the type keeps a default timeout from changing the owner's blocking mode.
    borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
