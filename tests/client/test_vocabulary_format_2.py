"""Vocabulary files with a second stage, and with example boxes."""

import hashlib
import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from owlbench import Example, InvalidImageError, InvalidInputError, Vocabulary
from owlbench._internal.yaml_file import read_yaml
from owlbench.images import open_image
from owlbench.request import make_request
from owlbench.vocabulary.file_cache import load_cached_vocabulary
from tests.opaque_stage import make_opaque_vocabulary
from tests.samples import encode_image, encode_with_orientation, make_random_image

STORED_DIRECTORY = Path(__file__).with_name("stored")
BOX = (10, 20, 60.5, 70)
EXAMPLES_TEXT = """
classes: [Scratch, dent]
examples:
  scratch:
    - {image: line 1/a.png, box: [10, 20, 60.5, 70]}
    - {image: line 1\\a.png, box: [0, 0, 30, 30], negative: true}
  stain: {image: line 1/a.png, box: [5, 5, 122, 90]}
"""


@pytest.fixture
def examples_path(tmp_path):
    (tmp_path / "set" / "line 1").mkdir(parents=True)
    make_random_image().save(tmp_path / "set" / "line 1" / "a.png")
    (path := tmp_path / "set" / "parts.yaml").write_text(EXAMPLES_TEXT)
    return path


def test_stored_files_keep_their_content_and_hashes():
    assert Vocabulary.load(STORED_DIRECTORY / "tuned-format-1.yaml").hash == "c2d9c2f088f48926"
    vocabulary = Vocabulary.load(STORED_DIRECTORY / "tuned-format-2.yaml")
    assert vocabulary.second_stage.weights.data == bytes(range(256))
    assert (vocabulary.second_stage.classes, vocabulary.learned.classes) == (("no", "", "cat"), ("cat", "no"))
    assert vocabulary.hash == "016fa5fe0f36d6b2"


def test_vocabulary_without_new_fields_is_saved_as_format_1(tmp_path):
    stored_path = STORED_DIRECTORY / "tuned-format-1.yaml"
    Vocabulary.load(stored_path).save(tmp_path / "saved.yaml")
    assert read_yaml(tmp_path / "saved.yaml", object) == read_yaml(stored_path, object)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.rstrip() + b"  # tuned",
        lambda data: yaml.safe_dump(yaml.safe_load(data)).encode(),
        lambda data: data[:-1000] + b"\n  " + data[-1000:],
    ],
    ids=["unchanged", "windows", "comment", "sorted keys", "wrapped line"],
)
def test_second_stage_survives_saving_and_resaving(tmp_path, resave):
    vocabulary = make_opaque_vocabulary()
    vocabulary.save(path := tmp_path / "saved.yaml")
    path.write_bytes(resave(path.read_bytes()))
    loaded = Vocabulary.load(path)
    assert (loaded, loaded.hash) == (vocabulary, vocabulary.hash)
    assert loaded.second_stage.weights.data == vocabulary.second_stage.weights.data


def test_file_truncated_after_its_name_is_rejected(tmp_path):
    data = (STORED_DIRECTORY / "tuned-format-2.yaml").read_bytes()
    for length in range(data.index(b"  classes:") + 3, len(data) - 3, 7):
        (path := tmp_path / "cut.yaml").write_bytes(data[:length])
        with pytest.raises(InvalidInputError, match=r"cut\.yaml"):
            Vocabulary.load(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:-500], "truncated or edited"),
        (lambda text: text[:-500] + text[-500:].swapcase(), "truncated or edited"),
        (lambda text: text[:-500] + "é" + text[-499:], "truncated or edited"),
        (lambda text: text.replace("- dog", "- cat"), "truncated or edited"),
        (lambda text: text[: text.index("second_stage_weights")], "delete both"),
        (lambda text: text.replace("dog: dog", "wolf: dog"), "a second stage for unknown classes: dog"),
        (lambda text: text.replace("box_share: 0.5", "box_share: 5"), "box_share must be from 0 to 1"),
        (lambda text: text.replace("box_share", "box_shar"), "unknown second-stage setting 'box_shar'"),
    ],
)
def test_edited_second_stage_error_states_the_cause(tmp_path, edit, cause):
    make_opaque_vocabulary().save(path := tmp_path / "saved.yaml")
    path.write_text(edit(path.read_text()), encoding="utf-8")
    with pytest.raises(InvalidInputError, match=cause):
        Vocabulary.load(path)


def test_examples_match_classes_and_add_new_ones(examples_path):
    vocabulary = Vocabulary.load(examples_path)
    image = examples_path.parent / "line 1" / "a.png"
    assert list(vocabulary.classes) == ["Scratch", "dent", "stain"]
    assert vocabulary.examples["Scratch"] == (Example(image, BOX), Example(image, (0, 0, 30, 30), True))
    assert vocabulary.examples["stain"][0].file.digest == hashlib.sha256(image.read_bytes()).hexdigest()
    assert list(vocabulary.resolve(["dent", "SCRATCH"]).examples) == ["SCRATCH"]


def test_saved_example_paths_are_relative_to_the_new_file(examples_path, tmp_path):
    vocabulary = Vocabulary.load(examples_path)
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a" / "b")
    vocabulary.save(path := tmp_path / "link" / "copy.yaml")
    content = yaml.safe_load(path.read_text())
    assert (content["format"], content["examples"]["stain"][0]["image"]) == (2, "../../set/line 1/a.png")
    assert Vocabulary.load(path) == vocabulary


def test_hash_covers_example_content_and_not_paths(examples_path, tmp_path):
    moved = shutil.copytree(examples_path.parent, tmp_path / "moved")
    assert Vocabulary.load(moved / "parts.yaml").hash == Vocabulary.load(examples_path).hash
    image, other_image = (encode_image(make_random_image(seed=seed)) for seed in (0, 1))
    variants = [
        {},
        {"a": Example(image, BOX)},
        {"b": Example(image, BOX)},
        {"a": Example(other_image, BOX)},
        {"a": Example(image, (10, 20, 60, 70))},
        {"a": Example(image, BOX, negative=True)},
    ]
    assert len({Vocabulary(["a", "b"], examples=examples).hash for examples in variants}) == len(variants)


def test_example_pixels_are_copied_upright_and_lossless():
    pixels = np.array(make_random_image())
    expected, bgr_example = pixels.copy(), Example(pixels[:, :, ::-1], BOX, bgr=True)
    pixels[:] = 0
    np.testing.assert_array_equal(open_image(bgr_example.file.content).decode_pixels(), expected)
    rotated = encode_with_orientation(Image.fromarray(expected), 6)
    for image in rotated, Image.open(io.BytesIO(rotated)):
        decoded = open_image(Example(image, (0, 0, 90, 120)).file.content).decode_pixels()
        np.testing.assert_array_equal(decoded, np.rot90(expected, -1))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("10, 20, 60.5, 70", "10, 20, 60", "not four numbers"),
        ("10, 20, 60.5, 70", "50, 40, 20, 20", "has no area"),
        ("10, 20, 60.5, 70", "10, 20, nan, 70", "not finite"),
        ("10, 20, 60.5, 70", "10, 20, 70, 118", "not inside its 120 × 90 pixels"),
        ("10, 20, 60.5, 70", "0.1, 0.2, 0.6, 0.7", "fractions"),
        ("1/a.png", "1/b.png", r"cannot read .*b\.png"),
        ("line 1/a.png", "parts.yaml", r"parts\.yaml: cannot read"),
        ("negative", "negativ", "unknown field `negativ`"),
        ("true", "maybe", "negative"),
    ],
)
def test_invalid_example_error_states_the_cause(examples_path, old, new, cause):
    examples_path.write_text(EXAMPLES_TEXT.replace(old, new))
    with pytest.raises(InvalidInputError, match=cause) as error_info:
        Vocabulary.load(examples_path)
    assert not isinstance(error_info.value, InvalidImageError)


def test_unresolved_examples_are_never_dropped(tmp_path):
    vocabulary = Vocabulary(examples={"cat": Example(make_random_image(), BOX)})
    with pytest.raises(InvalidInputError, match="not resolved"):
        make_request(None, vocabulary, None, {})
    with pytest.raises(InvalidInputError, match="is not a file"):
        vocabulary.save(tmp_path / "saved.yaml")
    with pytest.raises(InvalidInputError, match="2,001 examples"):
        replace(vocabulary, examples={"cat": vocabulary.examples["cat"] * 2001})


def test_cached_file_is_read_again_only_after_it_or_an_image_changes(examples_path):
    first = load_cached_vocabulary(examples_path)
    assert load_cached_vocabulary(examples_path) is first
    make_random_image(seed=1).save(examples_path.parent / "line 1" / "a.png")
    assert first.hash != load_cached_vocabulary(examples_path).hash == Vocabulary.load(examples_path).hash
    examples_path.write_text("classes: [cat]")
    assert list(load_cached_vocabulary(examples_path).classes) == ["cat"]
