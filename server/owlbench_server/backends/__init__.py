"""The runtimes that execute the two towers: OpenVINO and torch."""
