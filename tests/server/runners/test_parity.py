"""`Detector` against transformers as the reference implementation."""

import numpy as np
import pytest
import torch
from PIL import Image

from owlbench import InvalidInputError, Vocabulary
from owlbench_server import DEFAULT_MODEL, SAMPLES, Detector
from tests.oracles import TransformersReference, compute_sigmoid, count_matched_detections
from tests.samples import make_random_image
from tests.tiny import save_tiny_model

PROMPTS = ["cat", "cup", "person"]
TEXTS = [f"a photo of a {prompt}" for prompt in PROMPTS]
NO_FILTERS = {"threshold": 0, "nms": None, "top_k": 10_000}


def assert_matches_reference(detections, logits, boxes, score_tolerance=0.001, box_tolerance=0.1):
    """Assert that each (region, class) pair with a non-empty box is detected once, with its score."""
    is_inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
    logits, boxes = logits[is_inside], boxes[is_inside]
    assert len(detections) == logits.size
    box_errors = np.abs(detections.boxes[:, None] - boxes).max(2)
    score_errors = np.abs(detections.scores[:, None] - compute_sigmoid(logits).T[detections.class_ids])
    assert ((box_errors <= box_tolerance) & (score_errors <= score_tolerance)).any(1).all()


@pytest.fixture(scope="module")
def tiny_reference(tiny_model):
    return TransformersReference(tiny_model)


@pytest.mark.real_model
def test_real_model_matches_transformers_on_sample_images(real_detector):
    reference = TransformersReference(DEFAULT_MODEL)
    for name in ("cat.jpg", "coffee.jpg", "astronaut.jpg"):
        path = SAMPLES / "images" / name
        detections = real_detector.detect(path, PROMPTS, **NO_FILTERS)
        assert_matches_reference(detections, *reference(Image.open(path).convert("RGB"), TEXTS))
        assert (
            detections.labels[0] == {"cat.jpg": "cat", "coffee.jpg": "cup", "astronaut.jpg": "person"}[name]
        )


@pytest.mark.real_model
def test_prompt_token_limit_is_14(real_detector):
    assert real_detector.embed_texts(["cat " * 14]).shape == (1, 512)
    with pytest.raises(InvalidInputError, match=r"'cat cat.*15 tokens.*limit is 14.*'a \{\}'"):
        real_detector.embed_texts(["dog", "cat " * 15])


@pytest.mark.parametrize("size", [(120, 90), (400, 30), (30, 400), (1, 1)])
def test_extreme_image_sizes_match_transformers(tiny_detector, tiny_reference, size):
    image = make_random_image(*size)
    detections = tiny_detector.detect(image, PROMPTS, **NO_FILTERS)
    assert (detections.width, detections.height) == size
    # The processor would take a (1, 1, 3) array for channels first.
    logits, boxes = tiny_reference(image if size != (1, 1) else image.resize((96, 96)), TEXTS)
    assert_matches_reference(detections, logits, boxes if size != (1, 1) else boxes / 96)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batched_torch_backend_matches_transformers(tiny_model, tiny_reference, device):
    images = [make_random_image(seed=seed) for seed in range(7)]
    with Detector(tiny_model, device=device, precision="float32", backend="torch") as detector:
        detector.warm_up()
        for image, detections in zip(
            images, detector.detect_many(images, PROMPTS, **NO_FILTERS), strict=True
        ):
            assert_matches_reference(detections, *tiny_reference(image, TEXTS))


@pytest.mark.parametrize(
    ("backend", "device"),
    [("openvino", "cpu"), ("torch", "cpu"), pytest.param("torch", "cuda", marks=pytest.mark.gpu)],
)
def test_16_bit_precision_matches_transformers_within_tolerance(
    tiny_model, tiny_reference, backend, device, monkeypatch
):
    if (backend, device) == ("torch", "cpu"):  # torch emulates bfloat16 on any CPU
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    elif device == "cpu" and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("OpenVINO needs a CPU with AVX-512 BF16 for bfloat16")
    image = make_random_image()
    with Detector(tiny_model, device=device, backend=backend) as detector:
        assert detector.info.precision in ("bfloat16", "float16")
        detections = detector.detect(image, PROMPTS, **NO_FILTERS)
    assert_matches_reference(detections, *tiny_reference(image, TEXTS), score_tolerance=0.05, box_tolerance=1)


@pytest.mark.real_model
def test_int8_keeps_high_score_detections_outside_its_calibration_set(real_detector, data_directory):
    if not any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni"))):
        pytest.skip("needs a CPU with VNNI")
    image_paths = sorted((data_directory / "three-formats" / "images").iterdir())[:8]
    prompts = ["person", "airplane", "monitor", "train", "boat", "dog", "chair", "bird"]
    with Detector(device="cpu", precision="int8") as int8_detector:
        assert int8_detector.info.fingerprint != real_detector.info.fingerprint
        float32_results = list(real_detector.detect_many(image_paths, prompts, threshold=0.3))
        int8_results = int8_detector.detect_many(image_paths, prompts, threshold=0)
        assert (
            sum(map(count_matched_detections, float32_results, int8_results))
            >= 0.9 * sum(map(len, float32_results))
            > 5
        )


def test_owlv2_boxes_are_corrected_for_padding(tmp_path):
    model = save_tiny_model(tmp_path, v2=True)
    reference = TransformersReference(model)
    with Detector(model, device="cpu", precision="float32") as detector:
        for size in ((300, 120), (120, 300), (50, 70), (96, 96)):
            detections = detector.detect(make_random_image(*size), PROMPTS, **NO_FILTERS)
            assert_matches_reference(detections, *reference(make_random_image(*size), TEXTS))


def test_templates_average_logits_and_synonyms_take_the_maximum(tiny_detector, tiny_reference):
    vocabulary = Vocabulary({"pet": ["cat", "dog"], "cup": None}, templates=["a {}", "art of the {}"])
    texts = ["a cat", "art of the cat", "a dog", "art of the dog", "a cup", "art of the cup"]
    logits, boxes = tiny_reference(make_random_image(), texts)
    cat, dog, cup = logits.reshape(-1, 3, 2).mean(2).T
    detections = tiny_detector.detect(make_random_image(), vocabulary=vocabulary, **NO_FILTERS)
    assert_matches_reference(detections, np.stack([np.maximum(cat, dog), cup], 1), boxes)


def test_background_suppresses_regions_where_it_outscores_the_class(tiny_detector, tiny_reference):
    logits, boxes = tiny_reference(make_random_image(), ["a photo of a cat", "a photo of a car"])
    outscores_background = logits[:, 0] >= logits[:, 1]
    assert 0 < outscores_background.sum() < len(outscores_background)
    detections = tiny_detector.detect(
        make_random_image(), vocabulary=Vocabulary("cat", background="car"), **NO_FILTERS
    )
    assert_matches_reference(detections, logits[outscores_background, :1], boxes[outscores_background])


def test_special_tokens_are_tokenized_as_plain_text(tiny_detector, tiny_reference):
    texts = ["cat!", "cat <|endoftext|> dog", "{cat}, café", "cat"]
    for text, embedding in zip(texts, tiny_detector.embed_texts(texts), strict=True):
        token_ids = tiny_reference.processor.tokenizer(
            [text], split_special_tokens=True, return_tensors="pt"
        ).input_ids
        assert (token_ids == token_ids.max()).sum() == 1
        expected = tiny_reference.model.owlvit.get_text_features(input_ids=token_ids).pooler_output[0]
        assert embedding == pytest.approx(
            torch.nn.functional.normalize(expected, dim=0).detach().numpy(), abs=1e-5
        )
