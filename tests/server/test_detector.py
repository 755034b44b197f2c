"""`Detector`: input types, errors, learned queries and model loading."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from owlbench import InvalidImageError, InvalidInputError, Vocabulary
from owlbench.vocabulary.learned import LearnedParameters
from owlbench_server import Detector
from owlbench_server.scheduling import text_embedder
from tests.samples import encode_image, encode_with_orientation, make_random_image
from tests.server.assertions import assert_detections_close
from tests.tiny import save_tiny_model


def test_all_image_input_types_give_equal_detections(tiny_detector, tmp_path):
    image = make_random_image()
    image.save(tmp_path / "a.png")
    rotated_jpeg = encode_with_orientation(image.transpose(Image.Transpose.ROTATE_90), 6)
    expected = tiny_detector.detect(image, "cat")
    assert len(expected)
    for source in (
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
        encode_image(image),
        np.asarray(image),
        rotated_jpeg,
    ):
        assert_detections_close(tiny_detector.detect(source, "cat"), expected)
    assert_detections_close(tiny_detector.detect(np.asarray(image)[..., ::-1], "cat", bgr=True), expected)


def test_duplicate_prompts_add_no_boxes_and_class_ids_index_the_prompt_list(tiny_detector):
    prompts = ["cat", "cat", "dog"]
    detections = tiny_detector.detect(make_random_image(), prompts, threshold=0)
    assert_detections_close(
        detections, tiny_detector.detect(make_random_image(), ["cat", "dog"], threshold=0)
    )
    assert [prompts[index] for index in detections.class_ids] == detections.labels
    assert list(detections.to_supervision().data["class_name"]) == detections.labels


def test_invalid_image_does_not_fail_other_images(tiny_detector):
    images = [make_random_image(seed=1), b"junk", make_random_image(seed=2)]
    first, error, last = tiny_detector.detect_many(images, "cat", return_errors=True)
    assert isinstance(error, InvalidImageError)
    assert_detections_close(first, tiny_detector.detect(images[0], "cat"))
    assert_detections_close(last, tiny_detector.detect(images[2], "cat"))
    with pytest.raises(InvalidImageError):
        list(tiny_detector.detect_many(images, "cat"))


def test_detect_many_copies_frames_from_a_reused_buffer(tiny_detector):
    def generate_frames():
        buffer = np.zeros((90, 120, 3), np.uint8)
        for seed in range(8):
            buffer[:] = make_random_image(seed=seed)
            yield buffer

    for seed, detections in zip(range(8), tiny_detector.detect_many(generate_frames(), "cat"), strict=True):
        assert len(detections)
        assert_detections_close(detections, tiny_detector.detect(make_random_image(seed=seed), "cat"))


def test_13_000_texts_keep_the_cache_bounded_and_do_not_block_other_requests(tiny_model, monkeypatch):
    monkeypatch.setattr(text_embedder, "MAX_CACHED_TEXTS", 100)
    classes = {f"c{n}": [f"c{n}", f"s{n}"] if n % 2 else None for n in range(1_240)}
    vocabulary = Vocabulary(classes, templates=Vocabulary.load("ensemble").templates)
    with Detector(tiny_model, device="cpu", precision="float32") as detector:
        order = []
        for name, queued_vocabulary in (("large", vocabulary), ("small", Vocabulary("cat"))):
            detector.runner.submit_queries(queued_vocabulary).add_done_callback(
                lambda _, name=name: order.append(name)
            )
        assert len(detector.detect(make_random_image(), vocabulary=vocabulary, threshold=0)) == 300
        assert order == ["small", "large"]
        assert len(detector.runner._text_embedder._cache) == 100


def test_learned_queries_replace_prompts_and_require_matching_weights(tiny_detector):
    dog = tiny_detector.embed_texts(["a photo of a dog"])

    def make_tuned_vocabulary(weights):
        return Vocabulary(
            ["cup", "cat"], learned=LearnedParameters("other-model", weights, ("cat",), dog, np.zeros(1, "f"))
        )

    detections = tiny_detector.detect(
        make_random_image(), vocabulary=make_tuned_vocabulary(tiny_detector.info.weights)
    )
    assert_detections_close(
        detections,
        tiny_detector.detect(make_random_image(), vocabulary=Vocabulary({"cup": None, "cat": "dog"})),
    )
    with pytest.raises(InvalidInputError, match="tuned for the model other-model"):
        tiny_detector.detect(make_random_image(), vocabulary=make_tuned_vocabulary("0" * 32))


def test_fingerprint_depends_on_weights_and_preprocessing_but_not_the_directory(tiny_model, tmp_path):
    def get_info(model):
        return Detector(model, precision="float32").info

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert get_info(copy).fingerprint == get_info(tiny_model).fingerprint
    assert get_info(save_tiny_model(tmp_path / "other", seed=1)).weights != get_info(tiny_model).weights
    settings = json.loads((copy / "processor_config.json").read_text())
    settings["image_processor"]["resample"] = 2
    (copy / "processor_config.json").write_text(json.dumps(settings))
    assert get_info(copy).fingerprint != get_info(tiny_model).fingerprint
    assert get_info(copy).weights == get_info(tiny_model).weights


def test_invalid_models_and_settings_are_rejected(tiny_model, tmp_path):
    for settings, message in (
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"precision": "int4"}, "`precision` must be"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            Detector(tiny_model, **settings)
    with pytest.raises(InvalidInputError, match="is not a directory"):
        Detector(tmp_path / "absent")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InvalidInputError, match="does not describe an OWL-ViT"):
        Detector(tmp_path)
    headless = shutil.copytree(tiny_model, tmp_path / "headless")
    weights = safetensors.torch.load_file(tiny_model / "model.safetensors")
    del weights["box_head.dense2.weight"]
    safetensors.torch.save_file(weights, headless / "model.safetensors")
    with pytest.raises(InvalidInputError, match="lacks weights for box_head"):
        Detector(headless, backend="torch").detect(make_random_image(), "cat")


def test_corrupt_converted_tower_is_regenerated(
    tiny_detector, tiny_model, default_cache, tmp_path, monkeypatch
):
    expected = tiny_detector.detect(make_random_image(), "cat")
    [tower_directory] = default_cache.glob(f"towers/{tiny_detector.runner._checkpoint.digest}-float32-*/")
    weights = shutil.copytree(tower_directory, tmp_path / "towers" / tower_directory.name) / "image.bin"
    weights.write_bytes(bytes(weights.stat().st_size))
    monkeypatch.setenv("OWLBENCH_CACHE", str(tmp_path))
    with Detector(tiny_model, device="cpu", precision="float32") as detector:
        assert_detections_close(detector.detect(make_random_image(), "cat"), expected)


def test_start_with_converted_towers_does_not_import_transformers(tiny_detector, tiny_model):
    tiny_detector.warm_up()
    script = f"""
import sys, numpy, owlbench_server
detector = owlbench_server.Detector({os.fspath(tiny_model)!r}, device="cpu", precision="float32")
assert len(list(detector.embed_images([numpy.zeros((9, 9), "B")] * 4))) == 4
assert len(detector.detect(numpy.zeros((9, 9), "B"), "a new prompt", threshold=0))
assert "transformers" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120, check=False).returncode == 0
