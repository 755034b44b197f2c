"""The entry point: registers the commands, and converts errors to messages and exit codes."""

import atexit
import gc
import logging
import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

import owlbench
from owlbench_cli.console import NoticeHandler, print_text
from owlbench_cli.options import format_flag

# Modules in `commands`, each with a `run_command` function or a Typer `app`. They defer slow imports.
COMMANDS = ("demo", "serve", "detect", "evaluate", "score", "tune", "cache")
# These exit with status 2; other errors with 1.
_USAGE_ERRORS = (
    owlbench.InvalidInputError,
    owlbench.AuthError,
    owlbench.UnavailableError,
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"owlbench {owlbench.__version__}")
        raise typer.Exit


def _declare_global_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve OWL-ViT over gRPC, and find out which prompts detect best on your data."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    """Return the Typer application, importing only the commands in `names`."""
    app = typer.Typer(
        callback=_declare_global_flags,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        module = import_module(f"owlbench_cli.commands.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(module.run_command)
    return app


def main() -> None:
    logger = logging.getLogger("owlbench")
    logger.addHandler(NoticeHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Unwind the stack on SIGTERM, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    # torch and numba allocate a million long-lived objects. Garbage collection passes over them, during
    # import and again at exit, take almost a second.
    gc.set_threshold(20_000)
    # triton, which torchvision imports, reports its frozen objects as leaks on stderr.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())
    invoked_names = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    try:
        build_app(invoked_names or COMMANDS)(prog_name="owlbench")
    except (owlbench.OwlbenchError, OSError) as error:
        message = error.format_message(format_flag) if isinstance(error, owlbench.OwlbenchError) else error
        print_text(f"error: {message}", "red", stderr=True)
        sys.exit(2 if isinstance(error, _USAGE_ERRORS) else 1)
