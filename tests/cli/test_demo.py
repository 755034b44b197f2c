import pytest

from owlbench import InvalidInputError
from owlbench_cli.commands import demo
from tests.evaluation.outputs.helpers import read_files


@pytest.mark.parametrize("name", ["report.html", "vocabularies/descriptive.yaml", "pictures/coffee.jpg"])
def test_a_user_file_is_rejected_before_the_model_loads(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InvalidInputError, match=f"{name}.*`overwrite`"):
        demo.run_command(out=tmp_path, model=str(tmp_path / "no-model"))
    assert read_files(tmp_path) == {name: b"mine"}


def test_overwrite_archives_a_user_file_and_a_rerun_needs_no_flag(tmp_path, tiny_model):
    (tmp_path / "report.html").write_text("mine")
    for overwrite in (True, False):
        demo.run_command(
            out=tmp_path, overwrite=overwrite, model=str(tiny_model), device="cpu", precision="float32"
        )
    assert "owlbench report" in (tmp_path / "report.html").read_text()
    assert read_files(tmp_path / "previous/1") == {"report.html": b"mine"}
