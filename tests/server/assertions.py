"""Assertions on in-process detections. Imports nothing from the gRPC service."""

import pytest


def assert_detections_close(detections, expected):
    assert detections.labels == expected.labels
    assert detections.scores == pytest.approx(expected.scores, abs=1e-3)
    assert detections.boxes == pytest.approx(expected.boxes, abs=1e-2)
