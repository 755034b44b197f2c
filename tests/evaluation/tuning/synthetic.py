"""A fake encoder and synthetic data sets with known ground truth.

Each class has an embedding axis. An object's region lies along it, with a box scaled by `BOX_SCALE`. A text
lies along a class's axis if it contains that class's word in `CLASS_BY_WORD`, and is otherwise orthogonal to
all class axes, so the class names detect nothing.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image

from owlbench.encoder import EncoderInfo
from owlbench.errors import InvalidInputError
from owlbench.images import open_image
from owlbench.regions import Regions

CLASS_NAMES = ("aa", "bb", "cc")
CLASS_BY_WORD = {"apple": 0, "boat": 1, "crow": 2}
IMAGE_SIDE, DIMENSION, REGION_COUNT, MAX_WORD_COUNT = 100, 24, 40, 8
BOX_SCALE = 0.84  # of a region's sides: an IoU of 0.71 with the labelled box


def _make_rng(content):
    return np.random.default_rng(list(hashlib.sha256(content).digest()))


def _normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def generate_objects(image):
    """Return (3,) classes and (3, 4) xywh boxes as fractions, seeded by the pixels of `image`."""
    rng = _make_rng(image.tobytes())
    corners = np.array([[0.02, 0.1], [0.35, 0.1], [0.68, 0.1]]) + rng.random((3, 2)) * [0.05, 0.5]
    return rng.integers(3, size=3), np.hstack([corners, rng.uniform(0.15, 0.25, (3, 2))])


class FakeEncoder:
    info = EncoderInfo("fake", "0", "f" * 32, "fake0", "float32", "cpu", "none", REGION_COUNT, DIMENSION)

    def __init__(self):
        self.encoded_image_count = 0

    def embed_images(self, images, tiles=None):
        for source in images:
            self.encoded_image_count += 1
            image_file = open_image(source)
            image = image_file.decode_pixels()
            classes, boxes = generate_objects(image)
            rng = _make_rng(b"regions" + image.tobytes())
            embeddings = rng.normal(size=(REGION_COUNT, DIMENSION))
            embeddings[:, :3] *= 0.2
            embeddings[np.arange(3), classes] = 8
            centres, sizes = rng.uniform(0.1, 0.9, (REGION_COUNT, 2)), np.full((REGION_COUNT, 2), 0.08)
            centres[:3], sizes[:3] = boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:] * BOX_SCALE
            yield Regions(
                np.hstack([centres - sizes / 2, centres + sizes / 2]).astype(np.float32),
                _normalize_vectors(embeddings).astype(np.float16),
                np.full(REGION_COUNT, -0.6, np.float32),
                np.full(REGION_COUNT, 8, np.float32),
                *image.size,
                image_file.header.orientation,
            )

    def embed_texts(self, texts):
        vectors = np.array([_make_rng(text.encode()).normal(size=DIMENSION) for text in texts])
        vectors[:, :3] = 0
        for vector, text in zip(vectors, texts, strict=True):
            if len(text.split()) > MAX_WORD_COUNT:
                raise InvalidInputError(f"the prompt {text!r} is too long")
            if class_indices := [CLASS_BY_WORD[word] for word in text.split() if word in CLASS_BY_WORD]:
                vector[:] = np.eye(DIMENSION)[class_indices[0]]
        return _normalize_vectors(vectors).astype(np.float32)


def make_noise_image(seed, size=(IMAGE_SIDE, IMAGE_SIDE)):
    pixels = np.random.default_rng(seed).integers(256, size=(10, 10, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size)


def write_dataset(directory: Path, seeds, *, ids=None, name="{seed}.png", edit=None):
    """Write a COCO data set and return its path. `ids` maps class names to ids; `edit` mutates the JSON."""
    ids = ids or {"aa": 1, "bb": 2, "cc": 3}
    content = {"categories": [{"id": i, "name": n} for n, i in ids.items()], "images": [], "annotations": []}
    for seed in seeds:
        file_name, image = name.format(seed=seed, group=seed // 4), make_noise_image(seed)
        (directory / file_name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / file_name)
        content["images"].append(
            {"id": seed, "file_name": file_name, "width": IMAGE_SIDE, "height": IMAGE_SIDE}
        )
        content["annotations"] += [
            {
                "id": seed * 3 + n,
                "image_id": seed,
                "category_id": ids[CLASS_NAMES[c]],
                "bbox": (box * IMAGE_SIDE).tolist(),
            }
            for n, (c, box) in enumerate(zip(*generate_objects(image), strict=True))
            if CLASS_NAMES[c] in ids
        ]
    if edit:
        edit(content)
    (directory / "instances.json").write_text(json.dumps(content))
    return directory / "instances.json"
