"""Utilities that owlbench's packages share. Not a public API."""
