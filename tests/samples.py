"""Small inputs that several test files share."""

import io
import json
import struct
import zlib

import numpy as np
from PIL import Image

from owlbench_server import SAMPLES

PHOTOS = sorted((SAMPLES / "images").glob("*.jpg"))


def make_random_image(width=120, height=90, seed=0):
    """Return a smooth random RGB image with no rotational symmetry."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encode_with_orientation(image, orientation, format="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(image, format, exif=exif)


def make_png_with_header_size(width, height):
    """Return a 4 × 4 PNG whose header declares `width` × `height`."""
    data = encode_image(make_random_image(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def write_photos(directory, count, size=(120, 90)):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:03}.png" for index in range(count)]
    for index, path in enumerate(paths):
        make_random_image(*size, seed=index).save(path)
    return paths


def write_dataset(directory, detector, count=6, names=("cat", "dog", "cup")):
    """Write a COCO data set, and return the path of its annotations.

    The boxes are every second detection of `detector`, narrowed so that AP is strictly between 0 and 1.
    """
    images, boxes = [], []
    for image_id, path in enumerate(write_photos(directory / "images", count), 1):
        images.append({"id": image_id, "file_name": path.name, "width": 120, "height": 90})
        detections = detector.detect(path, names, threshold=0, top_k=12)
        for (left, top, right, bottom), class_id in zip(
            detections.boxes[::2].tolist(), detections.class_ids[::2], strict=True
        ):
            width, height = (right - left) * 0.87, bottom - top
            box = {"bbox": [left, top, width, height], "area": width * height, "iscrowd": 0}
            boxes.append(
                {"id": len(boxes) + 1, "image_id": image_id, "category_id": 10 * int(class_id) + 3, **box}
            )
    categories = [{"id": 10 * index + 3, "name": name} for index, name in enumerate(names)]
    path = directory / "instances.json"
    path.write_text(
        json.dumps({"info": {}, "images": images, "annotations": boxes, "categories": categories})
    )
    return path


def fetch_served_results(client, dataset, vocabulary):
    """Return a COCO results list of `client`'s detections on the images of `dataset`."""
    content = json.loads(dataset.read_text())
    category_ids = {category["name"]: category["id"] for category in content["categories"]}
    paths = [dataset.parent / "images" / image["file_name"] for image in content["images"]]
    results = client.detect_many(paths, vocabulary=vocabulary, threshold=0)
    rows = []
    for image, detections in zip(content["images"], results, strict=True):
        for detection in detections.to_dict()["detections"]:
            left, top, right, bottom = detection["box"]
            box = {"bbox": [left, top, right - left, bottom - top], "score": detection["score"]}
            rows.append({"image_id": image["id"], "category_id": category_ids[detection["label"]], **box})
    return rows
