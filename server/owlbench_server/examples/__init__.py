"""Resolution of example boxes to learned queries. See docs/examples.md."""

from owlbench_server.examples.resolution import resolve_examples

__all__ = ["resolve_examples"]
