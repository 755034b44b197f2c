import stat

import pytest

from owlbench import InvalidInputError, Vocabulary
from owlbench_eval.outputs.vocabulary_file import open_vocabulary_file
from tests.evaluation.outputs.helpers import copy_legacy_outputs


def save_tuned_vocabulary(path, threshold, **options):
    vocabulary = Vocabulary("cat", name=path.stem, options={"threshold": threshold}, fitted_on=["0" * 32])
    with open_vocabulary_file(path, **options) as write_vocabulary:
        write_vocabulary(vocabulary)
    return vocabulary


def test_a_rerun_backs_up_each_previous_vocabulary_and_preserves_the_mode(tmp_path):
    path = tmp_path / "mine.yaml"
    first = save_tuned_vocabulary(path, 0.25)
    path.chmod(0o600)
    second, third, _ = (save_tuned_vocabulary(path, threshold) for threshold in (0.5, 0.75, 0.75))
    expected = {"mine.yaml": third, "mine.yaml.previous-1": first, "mine.yaml.previous-2": second}
    assert {file.name: Vocabulary.load(file) for file in tmp_path.iterdir()} == expected
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("0.25", "0.3"),
        lambda text: text + "top_k: 5\n",
        lambda _: "name: mine\nclasses: [pan]\n",
        lambda _: "not: [a vocabulary",
    ],
)
def test_an_edited_or_hand_written_file_needs_overwrite(tmp_path, edit):
    path = tmp_path / "mine.yaml"
    save_tuned_vocabulary(path, 0.25)
    path.write_text(text := edit(path.read_text()))
    with pytest.raises(InvalidInputError, match=r"mine\.yaml.*`overwrite`"):
        save_tuned_vocabulary(path, 0.5)
    assert save_tuned_vocabulary(path, 0.5, overwrite=True) == Vocabulary.load(path)
    assert (tmp_path / "mine.yaml.previous-1").read_text() == text


def test_a_renamed_copy_and_an_input_are_rejected(tmp_path):
    save_tuned_vocabulary(tmp_path / "mine.yaml", 0.25)
    path = (tmp_path / "mine.yaml").rename(tmp_path / "production.yaml")
    with pytest.raises(InvalidInputError, match="did not write"):
        save_tuned_vocabulary(path, 0.5)
    with pytest.raises(InvalidInputError, match="its input"):
        save_tuned_vocabulary(path, 0.5, inputs=[str(path)], overwrite=True)


def test_a_file_tuned_by_version_0_1_is_replaced_and_backed_up(tmp_path):
    path = copy_legacy_outputs(tmp_path) / "mine.yaml"
    previous_content = path.read_bytes()
    assert save_tuned_vocabulary(path, 0.5) == Vocabulary.load(path)
    assert (tmp_path / "mine.yaml.previous-1").read_bytes() == previous_content


def test_a_concurrent_writer_is_rejected(tmp_path):
    with open_vocabulary_file(tmp_path / "a.yaml"), pytest.raises(InvalidInputError, match="another run"):
        save_tuned_vocabulary(tmp_path / "a.yaml", 0.5)
