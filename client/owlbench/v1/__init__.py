"""Generated from proto/owlbench/v1/detection.proto by scripts/stubs.sh."""
