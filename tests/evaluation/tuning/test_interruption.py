import pytest

from owlbench import Vocabulary
from owlbench_eval import tune
from owlbench_eval.outputs.vocabulary_file import open_vocabulary_file
from owlbench_eval.tuning import fitting

pytestmark = pytest.mark.usefixtures("encoder")


def interrupt_tuning(monkeypatch, dataset, out):
    """Run `tune` until its first long stage."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "learn_with_copies", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            tune(dataset, out=out, effort="thorough")


def test_an_interrupt_leaves_the_quick_result_which_a_rerun_may_replace(train, out, monkeypatch, caplog):
    interrupt_tuning(monkeypatch, train, out)
    interim_hash = Vocabulary.load(out).hash
    assert f"Interrupted: {out} holds the quick stages' result" in caplog.text
    assert tune(train, out=out, effort="quick").tuning["vocabulary_hash"] == interim_hash


def test_an_interrupt_leaves_an_existing_file_unchanged(train, out, monkeypatch, caplog):
    tune(train, out=out, words_only=True)
    content = out.read_bytes()
    interrupt_tuning(monkeypatch, train, out)
    assert out.read_bytes() == content
    assert f"Interrupted: {out} is unchanged" in caplog.text


def test_an_interim_result_is_not_backed_up(out):
    with open_vocabulary_file(out) as write_vocabulary:
        write_vocabulary(Vocabulary(["interim"]))
        write_vocabulary(Vocabulary(["finished"]))
    assert list(out.parent.glob("tuned.yaml*")) == [out]
    assert list(Vocabulary.load(out).classes) == ["finished"]
