"""Resolution on a synthetic encoder, whose images have objects of known kinds in the cells of a grid."""

from dataclasses import replace
from hashlib import sha256
from itertools import product

import numpy as np
import pytest

from owlbench import InvalidImageError, InvalidInputError, Vocabulary
from owlbench.encoder import EncoderInfo
from owlbench.options import WHOLE_FRAME
from owlbench.regions import Regions
from owlbench.vocabulary.example import Example
from owlbench.vocabulary.learned import LearnedParameters
from owlbench_server import SAMPLES
from owlbench_server.examples import resolve_examples
from owlbench_server.perceptual_hash import decode_tokens
from owlbench_server.postprocessing.decode import decode_regions
from owlbench_server.postprocessing.queries import make_queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from tests.samples import encode_image, make_random_image

SIDE, CELL, DIMENSION = 12, 10, 64
CELL_BOXES = np.array([(x, y, x + 1, y + 1) for y, x in product(range(SIDE), repeat=2)]) * CELL
# The axes of the embeddings. Words can name the first three; every other word means the last.
AXES = ["object", "cat", "dog", "gear", "bolt", "statue", "background", "unknown"]
KINDS = {
    "cat": {"object": 0.4, "cat": 0.7},
    "dog": {"object": 0.4, "dog": 0.7},
    "gear": {"object": 0.4, "gear": 0.7},
    "bolt": {"object": 0.4, "bolt": 0.7},
    "statue": {"object": 0.4, "cat": 0.6, "statue": 0.6},  # which the words take for a cat
}
CELLS = {"cat": [3, 50], "dog": [20], "gear": [30, 31, 90], "bolt": [60, 100], "statue": [70, 120]}
IMAGES = [encode_image(make_random_image(SIDE * CELL, SIDE * CELL, seed)) for seed in range(4)]


class GridEncoder:
    info = EncoderInfo("grid", "0", "weights", "0", "float32", "cpu", "numpy", SIDE**2, DIMENSION)

    def embed_images(self, images, tiles=WHOLE_FRAME):
        for image in images:
            embeddings = np.random.default_rng(IMAGES.index(image)).normal(0, 0.03, (SIDE**2, DIMENSION))
            embeddings[:, AXES.index("background")] += 0.9
            for kind, cells in CELLS.items():
                for axis, value in (KINDS[kind] | {"background": -0.6}).items():
                    embeddings[cells, AXES.index(axis)] += value
            embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
            shift, scale = (np.full(SIDE**2, value, np.float32) for value in (-0.65, 12))
            boxes = (CELL_BOXES / (SIDE * CELL)).astype(np.float32)
            yield Regions(boxes, embeddings.astype(np.float16), shift, scale, SIDE * CELL, SIDE * CELL)

    def embed_texts(self, texts):
        axes = [AXES.index(word) if (word := text.split()[-1]) in AXES[:3] else 7 for text in texts]
        return np.eye(DIMENSION, dtype=np.float32)[axes]


ENCODER = GridEncoder()


def make_example(kind, image_index=0, *, negative=False, margin=0):
    box = CELL_BOXES[CELLS[kind][0]] + np.array([-1, -1, 1, 1]) * margin
    return Example(IMAGES[image_index], box, negative)


def decode_unseen_image(vocabulary, **options):
    vocabulary = resolve_examples(vocabulary, ENCODER)
    regions = RegionBatch.from_regions(list(ENCODER.embed_images(IMAGES[-1:])))
    return decode_regions(
        regions, make_queries(vocabulary, ENCODER), vocabulary.get_decode_options(**options)
    )


def detect_cells(vocabulary):
    """Return each class's cells at the default threshold, in an image that gave no example."""
    batch = decode_unseen_image(vocabulary)
    return {
        name: sorted(batch.region_indices[batch.class_indices == index].tolist())
        for index, name in enumerate(vocabulary.classes)
    }


@pytest.mark.parametrize("count", [1, 3])
def test_examples_find_what_words_cannot_although_other_instances_are_unlabelled(count):
    assert detect_cells(Vocabulary(["gear", "bolt"])) == {"gear": [], "bolt": []}
    examples = {kind: [make_example(kind, index) for index in range(count)] for kind in ("gear", "bolt")}
    assert detect_cells(Vocabulary(examples=examples)) == {kind: CELLS[kind] for kind in examples}


def test_words_that_work_keep_their_scores_despite_a_poor_example():
    poor_example = Example(IMAGES[0], [0, 100, 20, 115])  # of the background
    words = decode_unseen_image(Vocabulary(["dog"]))
    mixed = decode_unseen_image(Vocabulary(examples={"dog": [make_example("dog"), poor_example]}))
    assert mixed.region_indices.tolist() == CELLS["dog"]
    assert mixed.scores == pytest.approx(words.scores, abs=0.1)


def test_classes_without_examples_are_unchanged():
    words = Vocabulary(["dog", "gear"])
    before = decode_unseen_image(words)
    after = decode_unseen_image(replace(words, examples={"gear": make_example("gear", margin=1)}))
    assert after.class_indices.tolist().count(1) == len(CELLS["gear"])
    assert after.scores[after.class_indices == 0] == pytest.approx(before.scores, abs=1e-6)
    assert after.boxes[after.class_indices == 0].tolist() == before.boxes.tolist()


@pytest.mark.parametrize("positives", [[], [make_example("cat")]])
def test_a_negative_removes_its_kind_and_keeps_the_class(positives):
    assert detect_cells(Vocabulary(["cat"])) == {"cat": sorted(CELLS["cat"] + CELLS["statue"])}
    examples = {"cat": [*positives, make_example("statue", 1, negative=True)]}
    assert detect_cells(Vocabulary(examples=examples)) == {"cat": CELLS["cat"]}


def test_a_negative_that_scores_low_already_changes_nothing():
    vocabulary = Vocabulary(examples={"dog": make_example("gear", negative=True)})
    learned = resolve_examples(vocabulary, ENCODER).learned
    assert learned.vectors.tolist() == ENCODER.embed_texts(["dog"]).tolist()
    assert learned.biases.tolist() == [0]


def test_one_box_as_both_positive_and_negative_is_refused():
    examples = {"gear": [make_example("gear"), make_example("gear", negative=True)]}
    with pytest.raises(InvalidInputError, match=r"'gear'.*\[60, 20, 70, 30\].*both"):
        resolve_examples(Vocabulary(examples=examples), ENCODER)


def test_synonyms_and_the_background_still_apply():
    vocabulary = Vocabulary({"pet": ["cat", "dog"]}, examples={"pet": make_example("cat")})
    assert detect_cells(vocabulary) == {"pet": sorted(CELLS["cat"] + CELLS["dog"] + CELLS["statue"])}
    resolved = resolve_examples(replace(vocabulary, background=["wall"]), ENCODER)
    assert resolved.background == ("wall",)
    assert resolved.learned == resolve_examples(vocabulary, ENCODER).learned


def test_a_tuned_vocabulary_keeps_its_other_queries_and_its_regressor():
    vectors, biases = ENCODER.embed_texts(["dog", "cat"]), np.array([0.5, 0.25], np.float32)
    regressor = np.full((DIMENSION + 1, 4), 0.001, np.float32)
    learned = LearnedParameters("grid", "weights", ("a", "b"), vectors, biases, regressor)
    examples = {"b": make_example("statue", negative=True), "gear": make_example("gear")}
    vocabulary = Vocabulary(["a", "b"], learned=learned, examples=examples, fitted_on=["earlier"])
    assert detect_cells(vocabulary) == {"a": CELLS["dog"], "b": CELLS["cat"], "gear": CELLS["gear"]}
    resolved = resolve_examples(vocabulary, ENCODER)
    assert resolved.learned.rename_classes({"a": "a"}) == learned.rename_classes({"a": "a"})
    assert "earlier" in resolved.fitted_on


def test_boxes_move_towards_the_outline_of_the_examples():
    examples = [make_example("gear", index, margin=1) for index in range(3)]
    boxes = decode_unseen_image(Vocabulary(examples={"gear": examples})).boxes
    sides = boxes[:, 2:] - boxes[:, :2]
    assert sides.shape == (3, 2)
    assert (sides > CELL + 0.5).all()
    assert (sides < CELL + 2).all()


def test_the_result_has_the_image_hashes_and_is_independent_of_order_and_repeats(tmp_path):
    examples = [make_example("gear", 0), make_example("gear", 1), make_example("bolt", 1, negative=True)]
    resolved = resolve_examples(Vocabulary(examples={"gear": examples}), ENCODER)
    assert resolved == resolve_examples(Vocabulary(examples={"gear": examples[::-1] + examples[:1]}), ENCODER)
    assert not resolved.examples
    assert {sha256(image).hexdigest()[:32] for image in IMAGES[:2]} < set(resolved.fitted_on)
    assert len(decode_tokens(resolved.fitted_on)) == 2
    resolved.save(tmp_path / "resolved.yaml")
    assert Vocabulary.load(tmp_path / "resolved.yaml").hash == resolved.hash


def test_a_box_that_no_region_overlaps_is_ignored_with_a_warning(caplog):
    vocabulary = Vocabulary(examples={"dog": Example(IMAGES[0], [2, 2, 4, 4])})
    assert decode_unseen_image(vocabulary).scores == decode_unseen_image(Vocabulary(["dog"])).scores
    assert "Ignoring 1 example" in caplog.text
    assert "[2, 2, 4, 4]" in caplog.text


def test_a_truncated_example_image_is_named_and_is_not_an_error_that_callers_skip(tiny_detector, tmp_path):
    (tmp_path / "cut.png").write_bytes(IMAGES[0][:1000])
    with pytest.raises(InvalidInputError, match=r"cut\.png") as raised:
        resolve_examples(
            Vocabulary(examples={"a": Example(tmp_path / "cut.png", [0, 0, 9, 9])}), tiny_detector
        )
    assert not isinstance(raised.value, InvalidImageError)


def test_tiles_give_a_small_example_its_regions(tiny_detector):
    options = {"tiles": "3x3", "threshold": 0, "nms": None, "top_k": 1000}
    boxes = tiny_detector.detect(IMAGES[0], "cat", **options | {"threshold": 0.2}).boxes
    box = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1).argmin()]

    def compute_score(vocabulary):
        detections = tiny_detector.detect(IMAGES[0], vocabulary=resolve_examples(vocabulary, tiny_detector))
        return detections.scores[np.abs(detections.boxes - box).sum(1).argmin()]

    words = Vocabulary(["cat"], options=options)
    negative = replace(words, examples={"cat": Example(IMAGES[0], box, negative=True)})
    assert compute_score(negative) < 0.1 < compute_score(words)


@pytest.mark.real_model
def test_one_coin_finds_other_coins_under_a_meaningless_name(real_detector):
    photo = SAMPLES / "images" / "coins.jpg"
    vocabulary = resolve_examples(
        Vocabulary(examples={"part 17": Example(photo, [134, 109, 174, 146])}), real_detector
    )
    assert len(real_detector.detect(photo, "part 17")) == 0
    assert 12 <= len(real_detector.detect(photo, vocabulary=vocabulary, nms=0.3)) <= 24
