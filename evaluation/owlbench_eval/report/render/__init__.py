"""Rendering of a report as text, tables and HTML."""
