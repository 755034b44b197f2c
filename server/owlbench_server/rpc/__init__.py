"""The gRPC service that wraps a detector. It depends on no model internals."""

from owlbench_server.rpc.server import Server, serving
from owlbench_server.rpc.settings import Settings

__all__ = ["Server", "Settings", "serving"]
