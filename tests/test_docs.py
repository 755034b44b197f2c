"""Runs the examples in the README and docs/: each `python` and `bash` block of a page, in order.

A page starts in a directory where `owlbench demo --out tour` has been run, with a server that serves the
demo's `photo` vocabulary. A `yaml` block whose first line is `# NAME.yaml` is written to that file.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from owlbench.vocabulary import model as vocabulary
from owlbench_server import Detector
from owlbench_server.rpc import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"^```(python|bash|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo_server(run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    process = run_cli("demo", "--out", "tour", cwd=directory)
    assert process.returncode == 0, process.stderr
    assert "a tour, not a benchmark" in process.stdout
    with Detector() as detector, serving(detector, [directory / "tour/vocabularies/photo.yaml"]) as address:
        yield directory / "tour", address


@pytest.mark.real_model
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name
)
def test_page_examples_exit_successfully(page, demo_server, tmp_path):
    shutil.copytree(demo_server[0], tmp_path / "tour")
    search_path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(ROOT / ".tools" / "bin"), os.environ["PATH"]]
    )
    # One Python process runs the page, so that its blocks share their variables.
    program = ["import subprocess as _subprocess, pathlib as _pathlib"]
    for language, code in extract_code_blocks(page):
        code = code.replace("localhost:50051", demo_server[1])
        if language == "python":
            program.append(code)
        elif language == "bash":
            if (
                "grpcurl" in code
                and not shutil.which("grpcurl", path=search_path)
                and os.environ.get("CI") != "true"
            ):
                pytest.skip("needs grpcurl; run scripts/tools.sh")
            program.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
        elif name_match := re.match(r"# (\S+\.yaml)\n", code):
            program.append(f"_pathlib.Path({name_match[1]!r}).write_text({code!r})")
    command = [sys.executable, "-c", "\n".join(program)]
    process = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_vocabulary_doctests_pass():
    result = doctest.testmod(vocabulary)
    assert (result.failed, result.attempted > 0) == (0, True)
