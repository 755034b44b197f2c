"""`owlbench serve`."""

import gc
import os
import queue
import signal
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from owlbench._internal.text import format_count
from owlbench_cli.console import print_text
from owlbench_cli.options import MODEL_FLAGS, add_flags, declare_flag
from owlbench_server import DEFAULT_MODEL

if TYPE_CHECKING:
    from owlbench_server.rpc import Server, Settings


_declare_flag = partial(declare_flag, has_variable=True)
_declare_port = partial(_declare_flag, min=0, max=65535)

_CORES_FLAG = _declare_flag(
    "cores", int, "N", "CPU cores to use. Default: all that the container allows.", min=1
)
_SERVER_FLAGS = (
    _declare_flag(
        "host", str, "HOST", "Default: 127.0.0.1. Beyond loopback, it takes a token or certificates."
    )
    | _declare_port("port", int, "PORT", "Default: 50051. 0 picks a free one.")
    | _declare_flag(
        "token_file", Path, "FILE", "Holds the token that clients must send; or set OWLBENCH_TOKEN."
    )
    | _declare_flag("tls_cert", Path, "FILE", "The server's certificate chain (PEM).")
    | _declare_flag("tls_key", Path, "FILE", "Its private key (PEM).")
    | _declare_flag(
        "client_ca", Path, "FILE", "Require client certificates that this authority signed (PEM)."
    )
    | _declare_flag("insecure", bool, None, "Let anyone who can reach --host use the server.")
    | _declare_port("metrics_port", int, "PORT", "Serve Prometheus metrics over HTTP.")
    | _declare_port("health_port", int, "PORT", "Also answer health checks here, without TLS.")
    | _declare_flag(
        "max_requests", int, "N", "Requests accepted at a time. Default: suits the device.", min=1
    )
    | _declare_flag(
        "max_queue_mib",
        int,
        "N",
        "MiB for each of: those requests, uploads in progress, unsent replies. Default: 512.",
        min=1,
    )
    | _declare_flag(
        "grace", int, "SECONDS", "How long accepted requests get to finish after SIGTERM. Default: 60.", min=0
    )
)


@add_flags(_SERVER_FLAGS, MODEL_FLAGS, _CORES_FLAG)
def run_command(
    vocabularies: Annotated[
        list[Path] | None,
        typer.Option(
            "--vocabulary",
            "-v",
            metavar="FILE",
            envvar="OWLBENCH_VOCABULARY",
            help="Served under its name, and read again on SIGHUP. Repeatable.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Serve the model over gRPC."""
    from owlbench.rpc.channel import DEFAULT_PORT
    from owlbench.rpc.credentials import find_token
    from owlbench_server.rpc import Server, Settings

    token = find_token(file=options.pop("token_file", None))
    server_options = {keyword: options.pop(keyword) for keyword in _SERVER_FLAGS if keyword in options}
    settings = Settings(token=token, port=server_options.pop("port", DEFAULT_PORT), **server_options)
    server = Server(map(str, vocabularies or ()), settings)
    reload_queue = _install_signal_handlers(server)
    # The ports are bound before the model loads, and the detector is closed after the server has drained.
    with ExitStack() as exit_stack, server:
        print_text(
            f"loading {options.get('model', DEFAULT_MODEL)}; "
            f"health is NOT_SERVING at {server.address} until it is warm",
            stderr=True,
        )
        from owlbench_server import Detector

        detector = exit_stack.enter_context(Detector(**options))
        server.start_serving(detector)
        gc.freeze()  # otherwise each full collection traverses torch's objects, stalling calls for 0.1 s
        _print_listeners(server, settings)
        vocabulary_count = format_count(len(vocabularies or ()), "vocabulary", "vocabularies")
        info = detector.info
        print_text(
            f"serving on {server.address} ({info.device}, {info.precision}, {vocabulary_count})", stderr=True
        )
        while True:
            # Poll: Python runs handlers only on the main thread, and a signal may interrupt another.
            with suppress(queue.Empty):
                reload_queue.get(timeout=0.5)
                server.reload_vocabularies()


def _install_signal_handlers(server: Server) -> queue.SimpleQueue[None]:
    """Return a queue that receives an item per SIGHUP.

    SIGTERM and SIGINT raise SystemExit, which drains the server as the stack unwinds.
    """
    reload_queue: queue.SimpleQueue[None] = queue.SimpleQueue()

    def handle_termination(*_: object) -> None:
        if not server.has_started:
            # There is nothing to drain, and an exception may not abort torch's import or a download.
            os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits immediately
        raise SystemExit(0)

    signal.signal(signal.SIGTERM, handle_termination)
    signal.signal(signal.SIGINT, handle_termination)
    if hasattr(signal, "SIGHUP"):  # Windows has none
        signal.signal(signal.SIGHUP, lambda *_: reload_queue.put(None))
    return reload_queue


def _print_listeners(server: Server, settings: Settings) -> None:
    from owlbench.rpc.channel import is_loopback

    if address := server.listeners.metrics_address:
        print_text(f"metrics at http://{address}/metrics", stderr=True)
    if address := server.listeners.health_address:
        print_text(f"health checks at {address}", stderr=True)
    if not (is_loopback(settings.host) or settings.tls_cert):
        print_text(
            "without --tls-cert, images and any token cross the network unencrypted", "yellow", stderr=True
        )
