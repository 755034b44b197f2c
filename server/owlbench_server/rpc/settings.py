"""A server's listening, authentication and queue settings."""

import socket
from dataclasses import dataclass, field

import grpc

from owlbench._internal.files import StrPath
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError, Parameter
from owlbench.rpc.channel import is_loopback
from owlbench.rpc.credentials import read_ca_certificates, read_key_pair, validate_token


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `owlbench serve`. Port 0 selects a free port. Unsafe combinations are rejected."""

    host: str = "127.0.0.1"
    port: int = 0
    metrics_port: int | None = None
    health_port: int | None = None  # health only, without TLS, for probes that have no certificate
    token: str | None = field(default=None, repr=False)
    tls_cert: StrPath | None = None
    tls_key: StrPath | None = None
    client_ca: StrPath | None = None
    insecure: bool = False
    max_requests: int | None = None  # None: in proportion to the detector's capacity
    max_queue_mib: int = 512
    grace: float = 60  # seconds that accepted requests get to finish when the server stops

    def __post_init__(self) -> None:
        if self.token is not None:
            vars(self)["token"] = validate_token(self.token)
        if self.client_ca and not self.tls_cert:
            raise InvalidInputError(
                "client certificates need TLS; set ", Parameter("tls_cert"), " and ", Parameter("tls_key")
            )
        if not (is_loopback(self.host) or self.token or self.client_ca or self.insecure):
            raise InvalidInputError(
                f"anyone who can reach {quote_value(self.host)} could use this server; set a token "
                "(`owlbench serve` reads OWLBENCH_TOKEN or a token file), require certificates with ",
                Parameter("client_ca"),
                ", or set ",
                Parameter("insecure"),
            )

    def resolve_host(self) -> str:
        """Return one IP address of `host`, IPv4 first: with a name, gRPC succeeds if any address is free."""
        try:
            records = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InvalidInputError(
                f"cannot resolve the host {quote_value(self.host)}; check ", Parameter("host")
            ) from error
        return str(min(records, key=lambda record: record[0] != socket.AF_INET)[4][0])

    def load_credentials(self) -> grpc.ServerCredentials | None:
        """Return the TLS credentials, or None without TLS. Raise InvalidInputError for invalid files."""
        if not (self.tls_cert or self.tls_key):
            return None
        ca_certificates = read_ca_certificates(self.client_ca) if self.client_ca else None
        identity = read_key_pair(self.tls_cert, self.tls_key)
        return grpc.ssl_server_credentials(
            [identity], ca_certificates, require_client_auth=ca_certificates is not None
        )
