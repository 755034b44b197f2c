from pathlib import Path

import numpy as np
import pytest

from owlbench import DecodeOptions, InvalidInputError, Vocabulary
from owlbench.request import make_request
from owlbench.vocabulary.learned import LearnedParameters

STORED_DIRECTORY = Path(__file__).with_name("stored")


@pytest.fixture
def load_vocabulary(tmp_path):
    def load_content(content):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Vocabulary.load(path)

    return load_content


def make_tuned_vocabulary():
    numbers = np.arange(32, dtype=np.float32) / 8
    learned = LearnedParameters(
        "some/model",
        "ab" * 16,
        ("cat", "no"),
        numbers[:8].reshape(2, 4),
        numbers[8:10],
        numbers[10:30].reshape(5, 4),
    )
    return Vocabulary(
        {"cat": ["cat", "kitten"], "no": "no sign", "010": None},
        name="stored",
        class_templates={"010": "the number {}"},
        background="wall",
        learned=learned,
        fitted_on=["0" * 32, "f" * 32],
    ).resolve(["cat", "no", "010"], nms=None, class_thresholds={"cat": 0.25}, tiles="2x3")


def test_file_defines_name_prompts_and_options(load_vocabulary):
    vocabulary = load_vocabulary(
        'templates: ["a {}", "the {}"]\nclasses:\n  couch: [couch, sofa]\n  black-king:\nnms: 0.5'
    )
    assert vocabulary.name == "mine"
    assert vocabulary.prompts("couch") == [("a couch", "the couch"), ("a sofa", "the sofa")]
    assert vocabulary.prompts("black-king") == [("a black king", "the black king")]
    assert vocabulary.get_decode_options() == DecodeOptions(nms=0.5)


def test_yaml_scalars_are_read_as_strings(load_vocabulary):
    classes = load_vocabulary("classes: {no: , on: yes, 10: , 010: 1.50, 2020-01-01: true}").classes
    assert classes == {
        "no": ("no",),
        "on": ("yes",),
        "10": ("10",),
        "010": ("1.50",),
        "2020-01-01": ("true",),
    }


def test_byte_order_mark_and_crlf_are_ignored(load_vocabulary):
    text = "classes:\n  café: crème\n\nthreshold: '0.25'\n"
    assert load_vocabulary(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == load_vocabulary(text)
    assert load_vocabulary(text).get_decode_options().threshold == 0.25


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("classes:\n  cat: a\n  cat: b", 'line 3: found duplicate key "cat"'),
        ("clases: [cat]", "unknown key 'clases' .nearest: 'classes'"),
        ("templates: [a photo]", "has no {}"),
        ("templates: []", "at least one template"),
        ("templates: ['{}{}{}{}{}']", "over 4 {} placeholders"),
        ("classes: {cat: ' '}", "class 'cat'.*blank"),
        ("classes: {cat: {a: b}}", "classes"),
        ("threshold: .nan", "`threshold` must be a number from 0 to 1"),
        ("threshold: 0,5", "`threshold` must be a number from 0 to 1"),
        ("top_k: 2.5", "whole number"),
        ("tiles: 9x9", "at most 64"),
        ("format: 3", "upgrade owlbench"),
        ("", "empty"),
        ("- cat", "put its names under one"),
        ("templates: [a photo of a {}]", "needs quotes"),
        ("templates:\n  - {}", "needs quotes"),
        ("classes: [cat", "not valid YAML"),
        ("classes: " + "[" * 3000, "not valid YAML"),
        ("classes: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("classes: [café]".encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_states_the_cause(load_vocabulary, content, cause):
    with pytest.raises(InvalidInputError, match=rf"(?s)mine\.yaml.*{cause}"):
        load_vocabulary(content)


def test_resolve_ignores_case_and_fills_in_defaults():
    resolved = Vocabulary({"Mouse": "computer mouse", "unicorn": None}).resolve(["traffic_light", "mouse"])
    assert resolved.classes == {"traffic_light": ("traffic light",), "mouse": ("computer mouse",)}
    assert resolved.options.keys() == vars(DecodeOptions()).keys()


def test_request_options_override_vocabulary_options_and_defaults():
    vocabulary = Vocabulary("cat", options={"nms": 0.5, "top_k": 7, "class_thresholds": {"cat": 0.4}})
    assert vocabulary.get_decode_options(nms=None) == DecodeOptions(
        nms=None, top_k=7, class_thresholds={"cat": 0.4}
    )
    assert vocabulary.get_decode_options(threshold=0).get_threshold("cat") == 0


def test_save_and_load_round_trip(tmp_path):
    special_names = [
        "null",
        "~",
        "a: b",
        "# c",
        "1e3",
        "{}",
        "<<",
        "=",
        " padded ",
        "two\nlines",
        "猫",
        "x" * 300,
    ]
    for vocabulary in (
        make_tuned_vocabulary(),
        Vocabulary({name: name for name in special_names}, name="no"),
    ):
        vocabulary.save(tmp_path / "saved.yaml")
        loaded = Vocabulary.load(tmp_path / "saved.yaml")
        assert (loaded, loaded.hash, list(loaded.classes)) == (
            vocabulary,
            vocabulary.hash,
            list(vocabulary.classes),
        )


def test_stored_format_1_file_loads_completely():
    assert Vocabulary.load(STORED_DIRECTORY / "tuned-format-1.yaml") == make_tuned_vocabulary()


def test_editing_prompts_of_learned_classes_is_rejected(load_vocabulary):
    text = (STORED_DIRECTORY / "tuned-format-1.yaml").read_text()
    assert (
        load_vocabulary(text.replace("cat: 0.25", "cat: 0.5")).get_decode_options().get_threshold("cat")
        == 0.5
    )
    with pytest.raises(InvalidInputError, match="changed after tuning"):
        load_vocabulary(text.replace("kitten", "tabby"))


def test_hash_depends_on_content_and_not_on_name():
    vocabulary = Vocabulary(["cat", "dog"])
    assert vocabulary.hash == Vocabulary(["cat", "dog"], name="other", options={"nms": 0.7}).hash
    others = [
        Vocabulary(["dog", "cat"]),
        Vocabulary(["cat", "dog"], options={"nms": 0.6}),
        make_tuned_vocabulary(),
    ]
    assert len({vocabulary.hash, *(other.hash for other in others)}) == 4


def test_over_50_000_texts_are_rejected():
    with pytest.raises(InvalidInputError, match="50,001 texts"):
        Vocabulary(
            [f"class {number}" for number in range(7_143)], templates=Vocabulary.load("ensemble").templates
        )


def test_string_is_one_prompt_and_duplicate_prompts_share_a_class():
    assert list(make_request("cat", None, None, {}).vocabulary.classes) == ["cat"]
    request = make_request(["cat", "Cat ", "cat", "dog"], None, None, {})
    assert (list(request.vocabulary.classes), request.class_ids) == (["cat", "dog"], (0, 3))


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([], {}, "at least one prompt"),
        (["cat", " "], {}, "blank"),
        ([["cat"]], {}, "must be text"),
        (["\ud800"], {}, "not valid Unicode"),
        (["cat"], {"threshold": float("nan")}, "from 0 to 1"),
        (["cat"], {"threshold": 1.5}, "from 0 to 1"),
        (["cat"], {"treshold": 0.5}, "nearest: 'threshold'"),
        (["cat"], {"class_thresholds": {"cot": 0.5}}, "unknown class 'cot' .nearest: 'cat'"),
    ],
)
def test_invalid_request_error_states_the_cause(prompts, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        make_request(prompts, None, None, options)
