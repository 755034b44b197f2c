import json
import re
import subprocess
import sys

import pytest
import yaml

from owlbench import InvalidInputError, Vocabulary
from owlbench._internal.text import quote_value
from owlbench._internal.yaml_file import format_yaml, parse_yaml, read_yaml


def make_alias_chain(first_level, template):
    """Return YAML with 30 levels of anchors, each of which references the previous level ten times."""
    levels = (f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 31))
    return "\n".join([f"a0: &a0 {first_level}", *levels])


INVALID_FILES = {
    "unknown version": ("%YAML 1.3\n---\nclasses: [cat]", "not valid YAML"),
    "nested list as a key": ("? [[a], b]\n: c", "not valid YAML"),
    "escape beyond Unicode": ('classes: ["\\U00110000"]', "not valid YAML"),
    "omap with a repeated key": ("classes: !!omap [a: x, a: y]", "not valid YAML"),
    "long repeated key": (f"? {'a' * 5000}\n: x\n? {'a' * 5000}\n: y", "duplicate key"),
    "control character in a repeated key": ('"\\e[2J": x\n"\\e[2J": y', "duplicate key"),
    "lone surrogate": ('classes: ["\\ud800"]', "not valid YAML"),
    "control character": ("classes: [a\0]", "control characters"),
    "tab as indentation": ("name: 猫猫猫\nclasses:\n\tcat: a\n", r"line 3, '.tcat: a'"),
    "no-break space": ("name: a\nclasses:\xa0[cat]\nnms: 1", r"line 2, 'classes:.xa0"),
    "merge of text": ("<<: [a]", "merges mappings"),
    "two documents": ("classes: [cat]\n---\nclasses: [dog]", "not valid YAML"),
    "deep nesting": ("- " * 5000, "nested over 32 levels"),
    "recursive alias": ("classes: &a [*a]", "alias is inside its own anchor"),
    "nested aliases": (make_alias_chain("[x]", "[{}]"), "too large"),
    "merge aliases": (make_alias_chain("{x: y}", "{{<<: [{}]}}"), "too large"),
    "aliases of a long scalar": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 2000}]", "too large"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_yaml_error_is_short_and_printable(tmp_path, name):
    content, expected = INVALID_FILES[name]
    (path := tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(InvalidInputError, match=expected) as error_info:
        Vocabulary.load(path)
    message = str(error_info.value)
    assert message.startswith(str(path))
    assert len(message) < 2000
    assert message.replace("\n", "").isprintable()


# Loads each file under a cap on memory, and on CPU time, which does not depend on the machine's load.
CAPPED_SCRIPT = """
import json, resource, sys
from owlbench import InvalidInputError, Vocabulary
from owlbench.vocabulary import file
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        Vocabulary.load(path)
    except InvalidInputError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")
def test_invalid_and_oversized_files_are_rejected_under_resource_caps(tmp_path):
    size = 31_000_000
    cases = [
        *INVALID_FILES.values(),
        ("classes:\n" + "- a\n" * (size // 4), "too large"),
        ("classes:\n" + "".join(f"- {index:0500}\n" for index in range(60_000)), "limit of 50,000"),
        ("name: " + "x" * size, "is too long"),
        ("? " + "x" * size + "\n: y", "unknown key"),
        ("# x\n" * (size // 4), "empty"),
        ("[" * size, "not valid YAML"),
        ("".join(f"%TAG !{index}! x\n" for index in range(200_000)), "%TAG directives"),
    ]
    paths = [tmp_path / f"{index}.yaml" for index in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_text(content)
    command = [sys.executable, "-c", CAPPED_SCRIPT, *paths]
    messages = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    for path, message, (_, expected) in zip(paths, messages, cases, strict=True):
        path.unlink()
        assert re.search(expected, json.loads(message))
        assert len(message) < 2000


@pytest.mark.parametrize(
    "text",
    [
        *("no", "On", "null", "~", "true", "010", "1e3", "-1:30", "+.5", ".inf", "<<", "=", "2027-01-08"),
        *("it's: x", "a #b", "- a", " a ", "{}", "a\nb", "a\x85b", "a\u2028b", "\ufeffa", "狗🐕", "k" * 2000),
    ],
    ids=range(24),
)
def test_written_text_is_read_back_here_and_by_pyyaml(text):
    content = {text: [text], "other": {text: text}}
    assert parse_yaml(format_yaml(content), "a.yaml") == yaml.safe_load(format_yaml(content)) == content


@pytest.mark.parametrize(
    "text",
    [
        "a: &a {x: p, z: q}\nb: &b {x: r, w: s}\nc: {z: t, <<: [*a, *b], '<<': u}",
        "%YAML 1.2\n---\na:\nb: ~\nc: 'null'\nd: !!str null\ne: >\n  folded\n  text\n...\n",
        '{"a": ["b\\u00e9", null], "c": {}}',
        "# only a comment",
    ],
    ids=range(4),
)
def test_text_documents_equal_pyyaml(text):
    assert parse_yaml(text, "a.yaml") == yaml.safe_load(text)


def test_ordered_mapping_is_a_mapping():
    assert list(parse_yaml("!!omap [b: x, a: y]", "a.yaml").items()) == [("b", "x"), ("a", "y")]


def test_anchors_and_merge_keys_are_expanded(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: &a {x: &list [no, 1]}\nb: {<<: *a, y: *list}")
    assert read_yaml(path, object) == {"a": {"x": ["no", "1"]}, "b": {"x": ["no", "1"], "y": ["no", "1"]}}


@pytest.mark.parametrize(
    "value", ["it's", "x" * 500, b"\0" * 500, (), (1,), [1, (2, "3")], {"a": [None], 2: {}}, list(range(99))]
)
def test_quote_value_returns_a_prefix_of_repr(value):
    expected = repr(value)
    assert quote_value(value) == (expected if len(expected) <= 120 else f"{expected[:120]}…")


def test_quote_value_does_not_expand_shared_references():
    value = ["x"]
    for _ in range(200):
        value = [value, value]
    assert quote_value(value, 50) == "[" * 50 + "…"
