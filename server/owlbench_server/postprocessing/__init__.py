"""Conversion of tower outputs to detections."""
