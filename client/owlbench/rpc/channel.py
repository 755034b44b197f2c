"""Server addresses, channel options and channel credentials."""

import ipaddress
import json
import logging
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, Self

import grpc

from owlbench._internal.files import StrPath
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError, UnavailableError
from owlbench.rpc.credentials import find_token, read_ca_certificates, read_key_pair
from owlbench.rpc.serialization import SERVICE_NAME

DEFAULT_PORT = 50051

_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": SERVICE_NAME},  # skips replicas that are starting or stopping
}
_CHANNEL_OPTIONS: dict[str, int | str] = {
    "grpc.service_config": json.dumps(_SERVICE_CONFIG),
    "grpc.service_config_disable_resolution": 1,
    "grpc.enable_retries": 0,  # gRPC's built-in retries stop at five attempts, and at messages over 256 KiB
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,  # a new client does not inherit another's back-off
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 3000,  # despite its name, the time allowed for one attempt to connect
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,  # what recent releases of gRPC apply to keepalive pings
    "grpc.http2.max_pings_without_data": 0,
}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def from_string(cls, text: str) -> Self:
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text.strip())
        if not match or not 0 < (port := int(match[3] or DEFAULT_PORT)) < 2**16:
            raise InvalidInputError(
                f"the server address {quote_value(text)} is not HOST:PORT, "
                "such as localhost:50051 or [::1]:50051"
            )
        return cls(match[1] or match[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address, without resolving it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class ChannelConfig:
    """The arguments for opening a channel, and the metadata for each call on it."""

    replicas: tuple[Address, ...]
    target: str
    options: tuple[tuple[str, int | str], ...]
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...] = field(repr=False)

    def __str__(self) -> str:
        return ", ".join(map(str, self.replicas))

    def open_channel(self, api: ModuleType) -> Any:
        """Return a channel of `api`, which is `grpc` or `grpc.aio`. It connects on the first call."""
        if self.credentials:
            return api.secure_channel(self.target, self.credentials, self.options)
        return api.insecure_channel(self.target, self.options)


def make_channel_config(
    address: str | Sequence[str],
    token: str | None,
    tls: bool | None,
    ca: StrPath | None,
    cert: StrPath | None,
    key: StrPath | None,
    trusted_network: bool | None,
) -> ChannelConfig:
    """Validate a client's arguments, with defaults from the environment. See `BaseClient.__init__`."""
    texts = (address if isinstance(address, str) else ",".join(address)).split(",")
    replicas = tuple(dict.fromkeys(map(Address.from_string, texts)))
    token, credentials = find_token(token), _load_channel_credentials(tls, ca, cert, key)
    if token and not credentials:
        _validate_plaintext_token(replicas, trusted_network)
    options, target = dict(_CHANNEL_OPTIONS), f"dns:///{replicas[0]}"
    if len(replicas) > 1:
        target = _resolve_replicas(replicas)
        options["grpc.default_authority"] = str(replicas[0])  # the name that certificates are checked for
    elif is_loopback(replicas[0].host):
        # Round robin treats localhost's two addresses as replicas, and reports the refused connection.
        del options["grpc.service_config"]
    if len(replicas) > 1 or is_loopback(replicas[0].host):
        options["grpc.enable_http_proxy"] = 0
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    return ChannelConfig(replicas, target, tuple(options.items()), credentials, metadata)


def _validate_plaintext_token(replicas: Sequence[Address], trusted_network: bool | None) -> None:
    if trusted_network is None:
        trusted_network = _read_boolean_variable("OWLBENCH_TRUSTED_NETWORK")
    for replica in replicas:
        if not (trusted_network or is_loopback(replica.host)):
            raise InvalidInputError(
                f"the token would be sent to {replica} unencrypted; use TLS (OWLBENCH_TLS=1 or OWLBENCH_CA), "
                "or, if no one else can read this network's traffic, set OWLBENCH_TRUSTED_NETWORK=1 or "
                "trusted_network=True"
            )


def _resolve_replicas(replicas: Sequence[Address]) -> str:
    """Return a gRPC target for `replicas`. Its balancer takes a list only as IP addresses of one family."""
    endpoints: list[str] = []
    for host, port in replicas:
        try:
            records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            logging.getLogger("owlbench").warning("cannot resolve the host %s; skipping that replica", host)
            continue
        for family, _, _, _, (ip, *_) in records:
            endpoints.append(f"[{ip}]:{port}" if family == socket.AF_INET6 else f"[::ffff:{ip!s}]:{port}")
    if not endpoints:
        raise UnavailableError(f"cannot resolve any of the hosts {', '.join(host for host, _ in replicas)}")
    return f"ipv6:{','.join(dict.fromkeys(endpoints))}"


def _load_channel_credentials(
    tls: bool | None, ca: StrPath | None, cert: StrPath | None, key: StrPath | None
) -> grpc.ChannelCredentials | None:
    if tls is False:
        if ca or cert or key:
            raise InvalidInputError("ca, cert and key require TLS; omit tls=False")
        return None
    ca = ca or os.environ.get("OWLBENCH_CA") or None
    cert = cert or os.environ.get("OWLBENCH_CLIENT_CERT") or None
    key = key or os.environ.get("OWLBENCH_CLIENT_KEY") or None
    if not (tls or ca or cert or key or _read_boolean_variable("OWLBENCH_TLS")):
        return None
    key_pair = read_key_pair(cert, key) if cert or key else (None, None)
    return grpc.ssl_channel_credentials(read_ca_certificates(ca) if ca else None, *key_pair)


def _read_boolean_variable(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise InvalidInputError(f"{name} must be 1, true, 0 or false, not {quote_value(value)}")
    return value in ("1", "true")
