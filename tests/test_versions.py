"""Consistency of the Python and torch versions across the project's files."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.mark.parametrize("path", ["pyproject.toml", "client/pyproject.toml"])
def test_requires_python_matches_python_version(path):
    assert tomllib.loads((ROOT / path).read_text())["project"]["requires-python"] == f">={PYTHON_VERSION}"


def test_dockerfile_matches_python_version_and_constraints():
    arguments = dict(re.findall(r"^ARG (\w+)=(.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    assert arguments["PYTHON"] == PYTHON_VERSION
    assert arguments["TORCH"] in (ROOT / "constraints.txt").read_text().splitlines()
