"""`decode_regions` against a reference loop over every (region, class) pair."""

import numpy as np
import pytest
import torch

from owlbench import DecodeOptions, InvalidInputError, Regions
from owlbench_server.postprocessing import decode, nms
from owlbench_server.postprocessing.decode import decode_regions
from owlbench_server.postprocessing.queries import Queries
from owlbench_server.postprocessing.region_batch import RegionBatch
from tests.oracles import compute_sigmoid

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def compute_reference_iou(a, b):
    intersection = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def decode_reference(regions, queries, options):
    """Return (region, class, score) tuples in descending score order, before top-k."""
    boxes = regions.boxes.clip(0, 1).tolist()
    class_count, synonyms = len(queries.class_names), queries.synonym_classes.tolist()
    logits = (
        regions.embeddings.astype(float) @ queries.vectors.cpu().numpy().T + regions.shift[:, None]
    ) * regions.scale[:, None]
    pairs = []
    for region, (row, box) in enumerate(zip(logits.tolist(), boxes, strict=True)):
        class_logits = row[:class_count]
        for index, class_index in enumerate(synonyms):
            class_logits[class_index] = max(class_logits[class_index], row[class_count + index])
        background = max(row[class_count + len(synonyms) :], default=-np.inf)
        classes = [int(np.argmax(class_logits))] if options.one_label else range(class_count)
        if box[2] > box[0] and box[3] > box[1]:
            pairs += [
                [region, c, float(compute_sigmoid(class_logits[c]))]
                for c in classes
                if class_logits[c] >= background
            ]
    kept = []
    while pairs:
        selected = max(pairs, key=lambda pair: pair[2])  # ties go to the lowest index
        pairs.remove(selected)
        kept.append(tuple(selected))
        if options.nms is not None:
            for pair in [p for p in pairs if options.nms_mode == "across" or p[1] == selected[1]]:
                overlap = compute_reference_iou(boxes[pair[0]], boxes[selected[0]])
                if options.nms_mode == "soft":
                    pair[2] *= np.exp(-(overlap**2) / options.soft_sigma)
                elif overlap > options.nms:
                    pairs.remove(pair)
    return [pair for pair in kept if pair[2] >= options.get_threshold(f"c{pair[1]}")]


def make_random_case(rng, tied):
    """Return three images' regions, class names, query vectors and the synonyms' classes.

    Boxes are clustered, and some lie outside the image. Dyadic values keep float32 and its ties exact.
    """
    region_count, class_count, synonym_count, background_count = (
        rng.integers(1, 50),
        rng.integers(1, 7),
        rng.integers(3),
        rng.integers(2),
    )
    steps = 2 if tied else 32

    def make_regions():
        centres = rng.integers(-8, 72, (5, 2))[rng.integers(5, size=region_count)] + rng.integers(
            -3, 4, (region_count, 2)
        )
        half = rng.integers(5, 12, (region_count, 2))
        return Regions(
            (np.hstack([centres - half, centres + half]) / 64).astype("f"),
            (rng.integers(-steps, steps + 1, (region_count, 4)) / steps).astype("e"),
            np.full(region_count, -0.5, "f")
            if tied
            else (rng.permutation(region_count) / 2**16 - 0.5).astype("f"),
            np.full(region_count, 2, "f"),
            640,
            480,
        )

    vectors = rng.integers(-steps, steps + 1, (class_count + synonym_count + background_count, 4)) / steps
    names = tuple(f"c{index}" for index in range(class_count))
    return [make_regions() for _ in range(3)], names, vectors, rng.integers(class_count, size=synonym_count)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["class", "across", "soft", "off"])
def test_decode_matches_the_reference_implementation(mode, device):
    rng = np.random.default_rng(0)
    for trial in range(60):
        images, names, vectors, synonyms = make_random_case(rng, tied=mode != "soft" and trial % 2)
        queries = Queries(
            names, torch.tensor(vectors, device=device).float(), torch.tensor(synonyms, device=device)
        )
        options = DecodeOptions(
            threshold=rng.choice([0, 0, 0.1, 0.6]),
            class_thresholds={"c0": 0.7} if trial % 3 == 0 else {},
            top_k=int(rng.choice([1, 3, 10, 300])),
            nms=None if mode == "off" else rng.choice([0, 0.25, 0.5, 0.75]),
            nms_mode="class" if mode == "off" else mode,
            one_label=trial % 5 == 0,
        )
        batch = decode_regions(RegionBatch.from_regions(images, device), queries, options)
        for image, rows, truncated in zip(images, batch.get_image_slices(), batch.truncated, strict=True):
            reference_rows = decode_reference(image, queries, options)
            expected = reference_rows[: options.top_k]
            assert truncated == (len(reference_rows) > options.top_k)
            assert list(zip(batch.region_indices[rows], batch.class_indices[rows], strict=True)) == [
                e[:2] for e in expected
            ]
            assert batch.scores[rows] == pytest.approx([e[2] for e in expected], abs=1e-5)
            assert np.array_equal(
                batch.boxes[rows], image.boxes[batch.region_indices[rows]].clip(0, 1) * ([640, 480] * 2)
            )


def test_chunk_size_does_not_change_detections(monkeypatch):
    images, names, vectors, synonyms = make_random_case(np.random.default_rng(5), tied=False)
    arguments = (
        RegionBatch.from_regions(images),
        Queries(names, torch.tensor(vectors).float(), torch.tensor(synonyms)),
    )
    unchunked = decode_regions(*arguments, DecodeOptions(threshold=0, nms=0.3))
    monkeypatch.setitem(decode._MAX_CHUNK_SCORES, "cpu", 1)
    monkeypatch.setattr(nms, "_MAX_CHUNK_PAIRS", 7)
    chunked = decode_regions(*arguments, DecodeOptions(threshold=0, nms=0.3))
    assert len(unchunked.scores)
    for name, values in vars(unchunked).items():
        assert getattr(chunked, name) == pytest.approx(values)


def test_greedy_nms_keeps_alternate_boxes_of_an_overlap_chain():
    left = torch.arange(41) / 64
    boxes = torch.stack([left, torch.zeros(41), left + 8 / 64, torch.ones(41)], 1)  # IoU 7/9, then 6/10
    logits = nms.apply_greedy_nms(boxes, -torch.arange(41.0), torch.zeros(41, dtype=torch.int64), 0.7)
    assert logits.isfinite().tolist() == [index % 2 == 0 for index in range(41)]


def test_box_regression_precedes_clipping_and_biases_offset_logits():
    image = Regions(
        np.array([[0.5, 0.25, 0.9, 0.75]], "f"),
        np.array([[1, 0]], "e"),
        np.zeros(1, "f"),
        np.full(1, 2, "f"),
        100,
        200,
    )
    regressor = torch.tensor([[0.25, 0, 0, 0], [9, 9, 9, 9], [0, -0.1, np.log(2), np.log(0.5)]]).float()
    queries = Queries(
        ("cat",), torch.tensor([[0.5, 0.0]]), torch.zeros(0).long(), torch.tensor([-1.0]), regressor
    )
    batch = decode_regions(RegionBatch.from_regions([image]), queries, DecodeOptions())
    assert batch.boxes[0] == pytest.approx([40, 65, 100, 115])  # centre (0.8, 0.45), size (0.8, 0.25)
    assert batch.scores[0] == pytest.approx(0.5)


def test_score_count_over_the_limit_is_rejected():
    with pytest.raises(InvalidInputError, match="fewer tiles or prompts"):
        decode.validate_score_count(65 * 576, 10_000)
