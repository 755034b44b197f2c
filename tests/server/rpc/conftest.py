import pytest

from owlbench import Vocabulary
from tests.server.rpc.support import open_stub, run_server


@pytest.fixture(scope="module")
def pets():
    return Vocabulary({"cat": None, "dog": ["dog", "small dog"]}, name="pets", options={"top_k": 7})


@pytest.fixture(scope="module")
def server(tiny_detector, pets):
    with run_server(tiny_detector, [pets], metrics_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with open_stub(server.address) as stub:
        yield stub
