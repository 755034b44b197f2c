"""Grounding DINO and closed-set models, against transformers as the reference implementation."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from owlbench import Client, InvalidImageError, InvalidInputError, Vocabulary
from owlbench_eval import evaluate, tune
from owlbench_server import SAMPLES, Detector
from owlbench_server.rpc import serving
from tests.samples import make_random_image, write_dataset

NO_FILTERS = {"threshold": 0, "nms": None, "top_k": 10_000}
WORDS = ["cat", "dog", "cup", "car", "red", "person", "a", "photo", "of"]
LABELS = ["cat", "dog", "cup", "Dining Table"]
IMAGE_SIZE = {"shortest_edge": 64, "longest_edge": 96}
DECODER_CONFIG = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 12,
}


def randomize_weights(model):
    """Reinitialise `model`: by default, every query has nearly the same box and score."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, 0.7 * module.in_features**-0.5)
            elif isinstance(module, torch.nn.Embedding):
                module.weight.normal_()
    return model


@pytest.fixture(scope="module")
def grounding_model(tmp_path_factory):
    """Save a tiny Grounding DINO with 16-token captions. The model hard-codes BERT's special token ids."""
    directory = tmp_path_factory.mktemp("grounding-dino")
    special_tokens = {
        0: "[PAD]",
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
        1029: "?",
    }
    tokens = [special_tokens.get(index, f"[unused{index}]") for index in range(1030)] + WORDS
    torch.manual_seed(0)
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(embed_dim=8, depths=[1, 1], num_heads=[1, 1], out_indices=[1, 2]),
        text_config=hf.BertConfig(
            vocab_size=len(tokens),
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
        ),
        num_feature_levels=2,
        max_text_len=16,
        **DECODER_CONFIG,
    )
    model = randomize_weights(hf.GroundingDinoForObjectDetection(config))
    model.model.decoder.layer_norm.weight.data.mul_(0.2)  # keeps the sigmoids from saturating
    model.save_pretrained(directory)
    tokenizer = hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    hf.GroundingDinoProcessor(hf.GroundingDinoImageProcessorPil(size=IMAGE_SIZE), tokenizer).save_pretrained(
        directory
    )
    return directory


@pytest.fixture(scope="module")
def closed_set_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("detr")
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_indices=[2])
    config = hf.DetrConfig(backbone_config=backbone, id2label=dict(enumerate(LABELS)), **DECODER_CONFIG)
    randomize_weights(hf.DetrForObjectDetection(config)).save_pretrained(directory)
    hf.DetrImageProcessorPil(size=IMAGE_SIZE).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def grounding_detector(grounding_model):
    with Detector(grounding_model, device="cpu") as detector:
        yield detector


@pytest.fixture(scope="module")
def closed_set_detector(closed_set_model):
    with Detector(closed_set_model, device="cpu") as detector:
        yield detector


@torch.inference_mode()
def run_grounding_model(directory, image, prompts):
    """Return the (R, 4) pixel boxes and the (R, tokens) logits that transformers computes."""
    processor = hf.AutoProcessor.from_pretrained(directory)
    model = hf.AutoModelForZeroShotObjectDetection.from_pretrained(directory)
    outputs = model(**processor(images=image, text=[prompts], return_tensors="pt"))
    [result] = processor.post_process_grounded_object_detection(
        outputs, threshold=0, target_sizes=[image.size[::-1]]
    )
    return result["boxes"].numpy().clip(0, image.size * 2), outputs.logits[0]


@torch.inference_mode()
def run_closed_set_model(name, image):
    """Return the detections of transformers as (label, score, box) rows."""
    processor = hf.AutoImageProcessor.from_pretrained(name)
    model = hf.AutoModelForObjectDetection.from_pretrained(name)
    outputs = model(**processor(images=image, return_tensors="pt"))
    [result] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[image.size[::-1]])
    labels = [model.config.id2label[label] for label in result["labels"].tolist()]
    return list(
        zip(labels, result["scores"].tolist(), result["boxes"].numpy().clip(0, image.size * 2), strict=True)
    )


def make_rows(label, logits, boxes):
    return [(label, score, box) for score, box in zip(logits.sigmoid().tolist(), boxes, strict=True)]


def assert_detections_equal(detections, expected_rows):
    expected_rows = sorted(expected_rows, key=lambda row: -row[1])
    labels, scores, boxes = zip(*expected_rows, strict=True)
    assert len(set(scores)) > 1
    assert detections.labels == list(labels)
    assert detections.scores == pytest.approx(scores, abs=1e-5)
    assert detections.boxes == pytest.approx(np.array(boxes), abs=0.01)


def test_grounding_dino_prompt_logit_is_the_maximum_over_its_tokens(grounding_model, grounding_detector):
    image = make_random_image()
    boxes, logits = run_grounding_model(grounding_model, image, ["cat", "red car"])  # [CLS] cat . red car .
    detections = grounding_detector.detect(image, ["Cat", "red car"], templates="{}", **NO_FILTERS)
    expected = make_rows("Cat", logits[:, 1], boxes) + make_rows("red car", logits[:, 3:5].amax(1), boxes)
    assert_detections_equal(detections, expected)


def test_long_vocabulary_is_split_across_forward_passes(grounding_model, grounding_detector):
    image, names, expected = make_random_image(), ["cat", "dog", "cup"], []
    for caption_names in names[:2], names[2:]:  # 6 tokens each, and 14 fit
        boxes, logits = run_grounding_model(
            grounding_model, image, [f"a photo of a {n}" for n in caption_names]
        )
        for index, name in enumerate(caption_names):
            expected += make_rows(name, logits[:, 1 + 6 * index : 6 + 6 * index].amax(1), boxes)
    assert_detections_equal(grounding_detector.detect(image, names, **NO_FILTERS), expected)


def test_templates_are_averaged_and_background_suppresses_boxes(grounding_model, grounding_detector):
    image = make_random_image()
    boxes, logits = run_grounding_model(grounding_model, image, ["dog", "a dog", "cat", "a cat"])
    dog, cat = ((logits[:, start] + logits[:, start + 2 : start + 4].amax(1)) / 2 for start in (1, 6))
    mask = (cat >= dog).numpy()
    assert 1 < mask.sum() < len(mask)
    vocabulary = Vocabulary("cat", templates=["{}", "a {}"], background="dog")
    detections = grounding_detector.detect(image, vocabulary=vocabulary, **NO_FILTERS)
    assert_detections_equal(detections, make_rows("cat", cat[mask], boxes[mask]))


def test_prompt_longer_than_a_caption_is_rejected(grounding_detector):
    with pytest.raises(InvalidInputError, match="too long: 15 tokens"):
        grounding_detector.detect(make_random_image(), "cat " * 14, templates="{}")


def test_closed_set_classes_match_labels_by_name_or_phrase(closed_set_model, closed_set_detector):
    image, class_names = make_random_image(), {"cat": "pet", "dog": "pet", "Dining Table": "dining_table"}
    rows = run_closed_set_model(closed_set_model, image)
    expected = [(class_names[label], score, box) for label, score, box in rows if label in class_names]
    vocabulary = Vocabulary({"pet": ["cat", "dog"], "dining_table": None})
    assert_detections_equal(closed_set_detector.detect(image, vocabulary=vocabulary, **NO_FILTERS), expected)
    with pytest.raises(InvalidInputError, match=r"no label for 'cats' \(nearest: 'cat'\)"):
        closed_set_detector.detect(image, ["dog", "cats"])


@pytest.mark.parametrize("fixture", ["grounding_detector", "closed_set_detector"])
def test_server_matches_local_detections_and_rejects_region_operations(fixture, request):
    detector, names = request.getfixturevalue(fixture), LABELS[:3]
    with serving(detector, [Vocabulary(names, name="mine")]) as address, Client(address) as client:
        images = [make_random_image(), b"not an image", make_random_image(1, 1), make_random_image(3000, 2)]
        first, error, _, wide = client.detect_many(
            images, vocabulary="mine", return_errors=True, **NO_FILTERS
        )
        assert first.to_dict() == detector.detect(images[0], names, **NO_FILTERS).to_dict()
        assert (len(first) > 0, type(error), wide.width) == (True, InvalidImageError, 3000)
        assert len(client.detect(images[0], names, threshold=0, nms=0, nms_mode="across")) < len(first)
        for call in (
            lambda: client.embed_texts(["cat"]),
            lambda: list(client.embed_images(images[:1])),
            lambda: client.detect(images[0], names, tiles="2x2"),
        ):
            with pytest.raises(InvalidInputError, match="has no region embeddings"):
                call()


def test_evaluate_accepts_a_closed_set_model_and_tune_rejects_it(
    closed_set_model, closed_set_detector, tmp_path
):
    dataset = write_dataset(tmp_path / "data", closed_set_detector)
    report = evaluate(dataset, model=closed_set_model, device="cpu", out=tmp_path / "local")
    assert 0 < report.runs[0].metrics["AP"] < 1
    results = json.loads((tmp_path / "local/detections/photo.json").read_text())
    expected = closed_set_detector.detect(dataset.parent / "images/000.png", LABELS[:3], threshold=0)
    assert [row["score"] for row in results if row["image_id"] == 1] == pytest.approx(expected.scores)
    with serving(closed_set_detector) as address:
        assert evaluate(dataset, server=address).runs[0].metrics == report.runs[0].metrics
    with pytest.raises(InvalidInputError, match="has no region embeddings, which tuning"):
        tune(dataset, model=closed_set_model, out=tmp_path / "tuned.yaml")


@pytest.mark.real_model
def test_detr_equals_transformers_on_a_photo():
    name, image = "facebook/detr-resnet-50", Image.open(SAMPLES / "images" / "coffee.jpg").convert("RGB")
    with Detector(name, device="cpu") as detector:
        detections = detector.detect(image, ["cup", "spoon"], threshold=0.05, nms=None)
    rows = run_closed_set_model(name, image)
    assert_detections_equal(
        detections, [row for row in rows if row[0] in ("cup", "spoon") and row[1] >= 0.05]
    )
    assert set(detections.labels[:2]) == {"cup", "spoon"}


@pytest.mark.real_model
def test_detect_with_detr_prints_no_library_diagnostics(run_cli):
    image = SAMPLES / "images" / "coffee.jpg"
    process = run_cli("detect", image, "-p", "cup", "--model", "facebook/detr-resnet-50")
    assert "cup" in process.stdout
    assert "LOAD REPORT" not in process.stderr
    assert "leaked" not in process.stderr
