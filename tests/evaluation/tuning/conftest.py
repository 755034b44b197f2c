from contextlib import nullcontext

import pytest

from owlbench_eval.session import EncoderConfig
from tests.evaluation.tuning.synthetic import FakeEncoder, write_dataset


@pytest.fixture
def encoder(monkeypatch, tmp_path):
    """Replace the model with a `FakeEncoder`, and use an empty embedding cache."""
    fake = FakeEncoder()
    monkeypatch.setattr(EncoderConfig, "open_model", lambda _: nullcontext(fake))
    monkeypatch.setenv("OWLBENCH_CACHE", str(tmp_path / "cache"))
    return fake


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("train"), range(24))


@pytest.fixture(scope="session")
def holdout(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("holdout"), range(100, 116))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tuned.yaml"
