"""Labels and results as other tools write them. Each `case.txt` states a command and its expected result."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from owlbench.errors import InvalidInputError
from owlbench_cli.main import build_app

CASE_DIRECTORY = Path(__file__).parent / "awkward"
# The cause that the error must name, for the cases that are refused. All others must be scored.
REFUSAL_PATTERNS = {"results-as-corners": "corner", "ultralytics-classes-from-1": "from 1"}


@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASE_DIRECTORY.glob("*/case.txt")))
def test_case_gives_its_stated_result(case, monkeypatch):
    monkeypatch.chdir(CASE_DIRECTORY / case)
    text = Path("case.txt").read_text()
    arguments = shlex.split(re.search(r"^owlbench (.+)", text, re.MULTILINE)[1])
    expected = json.loads(text.partition("Right result:")[2])
    result = CliRunner().invoke(build_app(("score",)), arguments)
    if expected.pop("or_refused", False) and case in REFUSAL_PATTERNS and result.exception:
        assert isinstance(result.exception, InvalidInputError)
        assert REFUSAL_PATTERNS[case] in str(result.exception)
        return
    assert result.exception is None
    run = json.loads(result.stdout)["runs"][0]
    actual = run["metrics"] | {"classes": len(run["classes"])}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)
