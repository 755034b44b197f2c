import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from owlbench import OwlbenchError, Vocabulary
from owlbench.images import open_image
from owlbench.options import WHOLE_FRAME
from owlbench.regions import Regions
from owlbench_eval import evaluate, tune
from owlbench_eval.progress import hide_progress
from owlbench_eval.tuning.second_stage import backbone, sampling, training
from owlbench_eval.tuning.second_stage.images import TrainingImage, make_source_loader
from owlbench_eval.tuning.second_stage.sampling import CropSampler
from owlbench_eval.tuning.second_stage.validation import average_best_rows
from owlbench_eval.tuning.stages import second_stage
from owlbench_server.second_stage.candidates import Candidates
from owlbench_server.second_stage.crops import CONTEXT_SCALE, CROP_SIDE, ImagePyramid
from owlbench_server.second_stage.inference import predict_crops
from tests.evaluation.tuning.synthetic import DIMENSION, REGION_COUNT

CPU = torch.device("cpu")
SIDE = 100
COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    """Train briefly, on small batches, from random weights."""
    monkeypatch.setattr(second_stage, "load_backbone", dict)
    monkeypatch.setattr(second_stage, "STEP_COUNTS", {"normal": (40, 10)})
    monkeypatch.setattr(second_stage, "_MIN_CANDIDATE_COUNT", 4)
    monkeypatch.setattr(training, "_BATCH_SIZE", 8)


def write_squares(directory, seeds):
    """Write a COCO data set of noisy images with one red and one blue square each."""
    directory.mkdir()
    categories = [{"id": index, "name": name} for index, name in enumerate(COLOURS)]
    content = {"categories": categories, "images": [], "annotations": []}
    for seed in seeds:
        rng = np.random.default_rng(seed)
        image = Image.fromarray(rng.integers(60, 200, (12, 12), np.uint8)).resize((SIDE, SIDE)).convert("RGB")
        for class_id, column in enumerate(rng.permutation(2).tolist()):
            left, top, side = 50 * column + int(rng.integers(5, 15)), int(rng.integers(5, 60)), 30
            fill = [*COLOURS.values()][class_id]
            ImageDraw.Draw(image).rectangle((left, top, left + side - 1, top + side - 1), fill)
            annotation = {"image_id": seed, "category_id": class_id, "bbox": [left, top, side, side]}
            content["annotations"].append({"id": 2 * seed + class_id, **annotation})
        image.save(directory / f"{seed}.png")
        content["images"].append({"id": seed, "file_name": f"{seed}.png", "width": SIDE, "height": SIDE})
    (directory / "instances.json").write_text(json.dumps(content))
    return directory


def find_square(image, colour):
    rows, columns = (np.asarray(image) == colour).all(-1).nonzero()
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / SIDE


def embed_without_colour(images, tiles=None):
    """Yield regions that locate both squares and carry no information about their class."""
    for source in images:
        image = open_image(source).decode_pixels()
        boxes = np.zeros((REGION_COUNT, 4), np.float32)
        boxes[:2] = sorted(find_square(image, colour).tolist() for colour in COLOURS.values())
        embeddings = np.eye(DIMENSION, dtype=np.float16)[np.zeros(REGION_COUNT, int)]
        scalars = (np.full(REGION_COUNT, value, np.float32) for value in (0, 1))
        yield Regions(boxes, embeddings, *scalars, SIDE, SIDE)


def test_the_second_stage_learns_what_the_regions_lack(encoder, tmp_path, out):
    encoder.embed_images = embed_without_colour
    train, holdout = write_squares(tmp_path / "a", range(16)), write_squares(tmp_path / "b", range(50, 60))
    quick = tune(train, holdout=holdout, out=tmp_path / "quick.yaml", effort="quick")
    report = tune(train, holdout=holdout, out=out)
    assert quick.runs[1].metrics["AP50"] < 0.75
    assert report.runs[1].metrics["AP50"] > 0.95
    assert Vocabulary.load(out).second_stage.classes == ("red", "blue", "")
    assert evaluate(holdout, [out]).runs[0].metrics == report.runs[1].metrics


def test_the_second_stage_is_left_out_if_it_does_not_gain(encoder, train, holdout, out, monkeypatch):
    monkeypatch.setattr(second_stage, "STEP_COUNTS", {"normal": (10, 10)})
    report = tune(train, holdout=holdout, out=out, templates="a {} apple boat")
    assert [stage["kept"] for stage in report.tuning["stages"] if stage["name"] == "second stage"] == [False]
    assert Vocabulary.load(out).second_stage is None


@pytest.fixture
def training_images(tmp_path):
    directory = write_squares(tmp_path / "squares", range(3))
    images = []
    for path in sorted(directory.glob("*.png")):
        boxes = torch.tensor(np.array([find_square(Image.open(path), each) for each in COLOURS.values()]))
        images.append(
            TrainingImage(path, path.name, boxes.float(), torch.arange(2), boxes.float(), torch.ones(2))
        )
    return images


@pytest.mark.parametrize("repeat_count", [1, 20])
def test_each_crop_shows_its_class_within_its_target_edges(training_images, repeat_count, monkeypatch):
    monkeypatch.setattr(sampling, "_SEAM_PROBABILITY", 0)
    unlabelled = replace(
        training_images[0], boxes=torch.zeros(0, 4), outputs=torch.zeros(0, dtype=torch.int64)
    )
    sampler = CropSampler([*training_images * repeat_count, unlabelled], make_source_loader(WHOLE_FRAME), CPU)
    crops = sampler.draw_crops(160, torch.Generator().manual_seed(0))
    rows = (crops.target_edges.abs().amax(1) < 0.7) & (crops.ious > 0.5)
    assert crops.transforms[rows].unique().tolist() == [*range(8)]
    for pixels, edges, output in zip(
        crops.pixels[rows], crops.target_edges[rows], crops.target_outputs[rows], strict=True
    ):
        redness = (pixels[0] - pixels[2]) * (1 if output == 0 else -1)
        is_inside = redness > (redness.max() + redness[0].median()) / 2
        y, x = is_inside.nonzero().T
        actual = (torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]) / CROP_SIDE - 0.5) * CONTEXT_SCALE
        torch.testing.assert_close(actual, edges, atol=0.03, rtol=0)


def test_mosaics_replace_context_and_never_the_label(training_images, monkeypatch):
    sampler = CropSampler(training_images, make_source_loader(WHOLE_FRAME), CPU)
    mosaics = sampler.draw_crops(64, torch.Generator().manual_seed(0))
    monkeypatch.setattr(sampling, "_SEAM_PROBABILITY", 0)
    is_changed = (sampler.draw_crops(64, torch.Generator().manual_seed(0)).pixels != mosaics.pixels).any(1)
    assert 20 < is_changed.any((1, 2)).sum() < 60
    label_boxes = ((mosaics.target_edges / CONTEXT_SCALE + 0.5) * CROP_SIDE).round().clamp(min=0).long()
    for changed_pixels, (left, top, right, bottom) in zip(is_changed, label_boxes.tolist(), strict=True):
        assert not changed_pixels[top:bottom, left:right].any()


def test_interrupted_training_resumes_to_the_same_weights(training_images, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(training, "_STEPS_PER_DRAW", 2)
    draw_counts = []

    def train_network(cache_name, interrupt=False):
        def track(items, total, description):
            draw_counts.append(total)
            for index, item in enumerate(hide_progress(items, total, description)):
                if interrupt and index == 1:
                    raise KeyboardInterrupt
                yield item

        trainer = training.Trainer(
            make_source_loader(WHOLE_FRAME), CPU, torch.float32, 0, tmp_path / cache_name, track
        )
        network = backbone.make_initial_network({}, 2, seed=0)
        trainer.train_network(network, training_images, 6, "")
        return network.state_dict()

    expected = train_network("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_network("cache", interrupt=True)
    torch.testing.assert_close(train_network("cache"), expected, atol=0, rtol=0)
    torch.testing.assert_close(train_network("cache"), expected, atol=0, rtol=0)
    assert draw_counts == [3, 3, 2, 0]


def test_shares_are_averaged_over_the_resamples_that_prefer_them():
    ap_samples = np.array([[0.5, 0.5, 0.5, 0.1], [0.1, 0.1, 0.5, 0.5]])
    np.testing.assert_allclose(average_best_rows(np.array([[0.0], [1.0]]), ap_samples), [1.5 / 4])


def test_a_failed_download_names_the_model_and_the_alternative(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(OwlbenchError, match=r"resnet18.*no route.*`effort` to quick"):
        backbone.load_backbone()


@pytest.mark.real_model
def test_the_trunk_equals_timms_resnet():
    import timm

    pixels = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    network = backbone.make_initial_network(backbone.load_backbone(), 1, seed=0).eval()
    with torch.no_grad():
        actual = torch.nn.Sequential(network.stem, *network.stages)(pixels)
        torch.testing.assert_close(actual, reference(pixels)[3], atol=1e-3, rtol=1e-3)


def test_classes_that_are_mirror_images_stay_apart(tmp_path):
    boxes, images = torch.tensor([[0.1, 0.3, 0.4, 0.6], [0.6, 0.3, 0.9, 0.6]]), []
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(100, 150, (SIDE, SIDE, 3), np.uint8)
        pixels[30:60, 10:25] = pixels[30:60, 75:90] = 255
        pixels[30:60, 25:40] = pixels[30:60, 60:75] = 0
        Image.fromarray(pixels).save(path := tmp_path / f"{seed}.png")
        images.append(TrainingImage(path, path.name, boxes, torch.arange(2), boxes, torch.ones(2)))
    trainer = training.Trainer(
        make_source_loader(WHOLE_FRAME), CPU, torch.float32, 0, tmp_path, hide_progress
    )
    trainer.train_network(network := backbone.make_initial_network({}, 2, seed=0), images[:2], 80, "")
    pyramid = ImagePyramid(trainer.load_source(images[2].path), CPU)
    for rows in [0, 1], [1, 0]:  # the first also gets the mirrored pass
        candidates = Candidates(boxes[rows], torch.tensor([[5.0, 5.0], [-5.0, -5.0]]), torch.zeros(0))
        probabilities = predict_crops(network, pyramid, candidates, torch.float32).class_logits.softmax(1)
        assert (probabilities[[0, 1], rows] > 0.8).all(), probabilities
