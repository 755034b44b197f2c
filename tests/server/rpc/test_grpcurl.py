"""The service through grpcurl, a non-Python client that uses only server reflection."""

import base64
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.server.rpc.support import make_test_jpeg

GRPCURL = shutil.which("grpcurl", path=Path(__file__).parents[3] / ".tools" / "bin") or shutil.which(
    "grpcurl"
)

pytestmark = pytest.mark.skipif(not GRPCURL, reason="needs grpcurl; run scripts/tools.sh")


def run_grpcurl(*arguments):
    return subprocess.run(
        [GRPCURL, "-plaintext", *arguments], capture_output=True, check=True, timeout=60
    ).stdout


def test_reflection_lists_the_services(server):
    assert {b"owlbench.v1.DetectionService", b"grpc.health.v1.Health"} <= set(
        run_grpcurl(server.address, "list").split()
    )


def test_detect_accepts_and_returns_json(server, tiny_detector):
    request = {
        "image": {"encoded": base64.b64encode(make_test_jpeg()).decode()},
        "prompts": ["cat"],
        "options": {"top_k": 2},
    }
    reply = json.loads(
        run_grpcurl("-d", json.dumps(request), server.address, "owlbench.v1.DetectionService/Detect")
    )
    assert reply["labels"] == ["cat", "cat"]
    assert reply["scores"] == pytest.approx(
        tiny_detector.detect(make_test_jpeg(), "cat").scores[:2], abs=1e-5
    )
