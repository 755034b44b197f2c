"""The configuration and logic that `Client` and `AsyncClient` share."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from owlbench._internal.files import StrPath
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench.rpc.attempts import Attempts
from owlbench.rpc.calls import Call
from owlbench.rpc.channel import DEFAULT_PORT, make_channel_config
from owlbench.rpc.retry import RetryPolicy
from owlbench.rpc.serialization import SERVICE_NAME, ServerInfo
from owlbench.rpc.uploads import WeightUploads
from owlbench.vocabulary import Vocabulary

_MAX_IN_FLIGHT = 256
_MAX_RESOLVED_VOCABULARIES = 32


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] = f"localhost:{DEFAULT_PORT}",
        *,
        token: str | None = None,
        tls: bool | None = None,
        ca: StrPath | None = None,
        cert: StrPath | None = None,
        key: StrPath | None = None,
        trusted_network: bool | None = None,
        timeout: float | None = 300,
        retries: int | None = None,
    ) -> None:
        """Validate the settings. The client connects on its first call.

        address: HOST:PORT. Several, in a list or comma-separated, are replicas that share the calls.
        token: default OWLBENCH_TOKEN, or the content of OWLBENCH_TOKEN_FILE.
        tls: by default on if OWLBENCH_TLS is true, or if `ca`, `cert` or `key` is set.
        ca: PEM file that the server's certificate is checked against; default OWLBENCH_CA.
        cert, key: PEM files for mutual TLS; default OWLBENCH_CLIENT_CERT and OWLBENCH_CLIENT_KEY.
        trusted_network: allow a token without TLS beyond loopback; default OWLBENCH_TRUSTED_NETWORK.
        timeout: seconds for each call, its retries included.
        retries: after overload or a lost connection. Default 8, or 4 until a server has been reached.
        """
        self._channel_config = make_channel_config(address, token, tls, ca, cert, key, trusted_network)
        self._retry_policy = RetryPolicy(str(self._channel_config), timeout, retries)
        self._uploads = WeightUploads()
        self._resolved: OrderedDict[Hashable, Vocabulary] = OrderedDict()
        self._resolved_lock = threading.Lock()
        self._initialize_state()

    def _initialize_state(self) -> None:
        """Initialize the state that depends on the subclass's concurrency model."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._channel_config)!r})"

    def _get_max_in_flight(self, server_info: ServerInfo, view_count: int) -> int:
        """Return the number of calls that saturates every replica, plus one each to hide the round trip."""
        return min(
            (math.ceil(server_info.capacity / view_count) + 1) * len(self._channel_config.replicas),
            _MAX_IN_FLIGHT,
        )

    def _start_attempts[R](self, call: Call[R]) -> Attempts[R]:
        return Attempts(call, self._retry_policy, self._uploads)

    def _send_request(self, channel: Any, request: bytes, attempts: Attempts[Any]) -> Any:
        """Send one attempt. Return the reply's bytes, or their awaitable on an asyncio channel."""
        return channel.unary_unary(f"/{SERVICE_NAME}/{attempts.call.method}")(
            request,
            timeout=attempts.retry_state.get_remaining_seconds(),
            metadata=self._channel_config.metadata,
        )

    def _get_resolved(self, vocabulary: Vocabulary) -> Vocabulary | None:
        """Return the result of `resolve_examples`, if that needs no call."""
        if not isinstance(vocabulary, Vocabulary):
            raise InvalidInputError(
                f"expected a Vocabulary, not {quote_value(vocabulary)}; read a file with Vocabulary.load"
            )
        if not vocabulary.examples:
            return vocabulary
        resolved = self._resolved.get(vocabulary.cache_key)
        return resolved and self._store_resolved(vocabulary, resolved)

    def _store_resolved(self, vocabulary: Vocabulary, resolved: Vocabulary) -> Vocabulary:
        """Cache and return `resolved`, and evict the least recently used entry if there are too many."""
        with self._resolved_lock:
            self._resolved[vocabulary.cache_key] = resolved
            self._resolved.move_to_end(vocabulary.cache_key)
            if len(self._resolved) > _MAX_RESOLVED_VOCABULARIES:
                self._resolved.popitem(last=False)
        return resolved
