import os
import subprocess
import sys
from pathlib import Path

import pytest

os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_WAIT_POLICY="PASSIVE",
)
# httpcore2 passes the timeout to epoll, which overflows above 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "10")), 86_400))

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def default_cache(tmp_path_factory):
    """Point OWLBENCH_CACHE at a temporary directory, for the tests and their subprocesses."""
    directory = tmp_path_factory.mktemp("default-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OWLBENCH_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of real images and labels, which is outside the repository."""
    directory = Path(os.environ.get("OWLBENCH_TEST_DATA", SHARED_DIRECTORY / "data")).resolve()
    if not directory.is_dir():
        is_required = os.environ.get("CI") == "true" and SHARED_DIRECTORY.is_dir()
        (pytest.fail if is_required else pytest.skip)(f"no real data in {directory}; set OWLBENCH_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_detector(tiny_model):
    from owlbench_server import Detector

    with Detector(tiny_model, device="cpu", precision="float32") as detector:
        yield detector


@pytest.fixture(scope="session")
def real_detector():
    from owlbench_server import Detector

    with Detector(device="cpu", precision="float32") as detector:
        yield detector


@pytest.fixture(scope="session")
def run_cli():
    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "owlbench_cli", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)

    return run_command
