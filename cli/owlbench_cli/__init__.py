"""The `owlbench` command-line interface."""
