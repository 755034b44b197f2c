import hashlib
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from owlbench import InvalidImageError, InvalidInputError, Vocabulary
from owlbench.images import open_image
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.request import make_request
from owlbench.vocabulary.second_stage import NetworkWeights, SecondStageSettings
from owlbench_server import Detector
from owlbench_server.region_predictor import RegionPredictor
from owlbench_server.second_stage.candidates import select_candidates
from owlbench_server.second_stage.crops import CROP_SIDE, ImagePyramid, decode_crop_source
from owlbench_server.second_stage.fusion import ClassMapping, fuse_stages
from owlbench_server.second_stage.inference import CropPredictions
from owlbench_server.second_stage.weights import load_network
from tests.server.second_stage.networks import make_random_network, make_second_stage

CPU = torch.device("cpu")
CLASSES = ["cat", "dog", "bird"]


@pytest.fixture(scope="module")
def stage():
    return make_second_stage(["dog", "", "cat"])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("photos") / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        pixels = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((160 + 30 * seed, 120)).save(path)
    return paths


@pytest.mark.parametrize("side", [120, 1200, 4800])
def test_a_crop_shows_its_box_in_the_central_two_thirds(side):
    pixels = np.zeros((side // 2, side, 3), np.uint8)
    pixels[side // 8 : side // 4, side // 2 : side * 3 // 4, 0] = 255
    source = decode_crop_source(open_image(pixels), WHOLE_FRAME)
    assert source.shape[3] == {120: 120, 1200: 1200, 4800: 1200}[side]
    [crop] = ImagePyramid(source, CPU).crop_boxes(torch.tensor([[0.5, 0.25, 0.75, 0.5]]))
    is_inside = (np.abs(np.arange(CROP_SIDE) + 0.5 - CROP_SIDE / 2) < CROP_SIDE / 3 - 0.2).astype(float)
    red = (crop[0].numpy() * 58.395 + 123.675) / 255
    assert red.sum() == pytest.approx((CROP_SIDE / 1.5) ** 2, rel=0.01)
    assert np.abs(red - np.outer(is_inside, is_inside)).mean() < 0.04


def test_stored_weights_give_the_outputs_of_the_trained_network(stage):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, 3, 64, 64, generator=generator), torch.ones(4, 2), torch.tensor([0, 1, 0, 7])
    with torch.no_grad():
        expected = make_random_network(3)(*inputs, torch.float32)
    for dtype, tolerance in (torch.float32, 0.01), (torch.bfloat16, 0.15):
        for actual_part, expected_part in zip(
            load_network(stage, CPU)(*inputs, dtype), expected, strict=True
        ):
            torch.testing.assert_close(actual_part, expected_part, atol=tolerance, rtol=0)


def test_the_tensor_names_and_shapes_of_format_2_do_not_change(stage):
    shapes = sorted(
        (name, [*each.shape]) for name, each in safetensors.torch.load(stage.weights.data).items()
    )
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == "bafffcdad8ffe0c4"


def test_invalid_weights_are_refused(stage, tiny_detector, photos):
    tensors = safetensors.torch.load(stage.weights.data)
    tensors["scores.bias"] = tensors["scores.bias"] * torch.nan
    for changes, message in [
        ({"weights": NetworkWeights(stage.weights.data[:-9])}, "corrupt"),
        ({"weights": NetworkWeights(safetensors.torch.save(tensors))}, "not finite"),
        ({"classes": ("dog", "cat")}, "with 2 classes"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            tiny_detector.detect(
                photos[0], vocabulary=Vocabulary(CLASSES, second_stage=replace(stage, **changes))
            )


def test_fusion_takes_the_stated_shares():
    boxes = torch.tensor([[0.1, 0.1, 0.3, 0.3], [0.1, 0.1, 0.3, 0.31], [0.6, 0.6, 0.9, 0.9]])
    logits = torch.tensor([[0.6, 0.1, 0.7], [0.3, 0.2, 0.1], [0.08, 0.01, 0.9]]).logit()
    mapping = ClassMapping.from_names(CLASSES, ["dog", "", "cat"], CPU)
    candidates = select_candidates(boxes, logits[:, mapping.class_indices], 1)
    predictions = CropPredictions(
        torch.tensor([[0.2, 0.1, 0.3, 0.3]]),
        torch.tensor([0.2]).logit(),
        torch.tensor([[0.7, 0.2, 0.1]]).log(),
    )
    settings = SecondStageSettings(1, box_share=0.5, quality_share=0.5, class_share=1)
    fused_boxes, fused = fuse_stages(boxes, logits, candidates, predictions, mapping, settings)
    # The candidate has cat 0.6 and dog 0.2, so sqrt(0.8 × 0.2) = 0.4 for any object. Bird has no output.
    expected = [[0.04, 0.28, 0], [0, 0, 0.7], [0, 0, 0.1], [0.04, 0.01, 0.9]]
    np.testing.assert_allclose(fused.sigmoid(), expected, atol=1e-6)
    np.testing.assert_allclose(
        fused_boxes[0], [0.1 + 0.1 * 0.5 * (0.2 * 1.3 / 0.5), 0.1, 0.3, 0.3], atol=1e-6
    )
    assert torch.equal(fused_boxes[1:], boxes)


@pytest.mark.parametrize("tiles", [WHOLE_FRAME, TileGrid(2, 1)])
def test_detections_from_regions_equal_those_of_the_pipeline(stage, tiny_detector, photos, tiles):
    vocabulary = Vocabulary(CLASSES, second_stage=stage, options={"threshold": 0, "tiles": tiles})
    request = make_request(None, vocabulary, None, {})
    images = iter([photos[0], b"not an image", *photos[1:]])
    first, error, *others = RegionPredictor(tiny_detector).predict(images, [request])
    assert isinstance(error, InvalidImageError)
    served = tiny_detector.detect_many(photos, vocabulary=vocabulary)
    plain = tiny_detector.detect_many(photos, vocabulary=replace(vocabulary, second_stage=None))
    for [batch], detections, plain_detections in zip([first, *others], served, plain, strict=True):
        np.testing.assert_allclose(batch.scores, detections.scores, atol=1e-4)
        np.testing.assert_allclose(batch.boxes, detections.boxes, atol=0.02)
        is_bird, is_plain_bird = (each.class_ids == 2 for each in (detections, plain_detections))
        assert is_bird.any()
        np.testing.assert_array_equal(detections.boxes[is_bird], plain_detections.boxes[is_plain_bird])
        assert detections.scores[~is_bird][0] != plain_detections.scores[~is_plain_bird][0]


def test_a_vocabulary_without_the_networks_classes_keeps_its_first_stage(stage, tiny_detector, photos):
    vocabulary = Vocabulary(CLASSES, second_stage=stage).resolve(["bird"], threshold=0)
    actual = tiny_detector.detect(photos[0], vocabulary=vocabulary)
    expected = tiny_detector.detect(photos[0], ["bird"], threshold=0)
    assert len(expected) > 0
    np.testing.assert_array_equal(actual.scores, expected.scores)


@pytest.mark.gpu
def test_a_gpu_gives_the_detections_of_the_cpu(stage, tiny_model, tiny_detector, photos):
    vocabulary = Vocabulary(CLASSES, second_stage=stage, options={"threshold": 0, "top_k": 5})
    with Detector(tiny_model, device="cuda", precision="float32") as detector:
        actual = detector.detect(photos[0], vocabulary=vocabulary)
    expected = tiny_detector.detect(photos[0], vocabulary=vocabulary)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
