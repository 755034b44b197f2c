import json

import pytest
from PIL import Image


@pytest.fixture
def write_files(tmp_path):
    """Return a function that writes files below `tmp_path`: (width, height) as an image, a dict as JSON."""

    def write_tree(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, tuple):
                Image.new("RGB", content).save(path)
            elif isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return tmp_path

    return write_tree


@pytest.fixture
def coco():
    """Return a small, mutable COCO document."""
    return {
        "images": [
            {"id": 7, "file_name": "b.jpg", "width": 200, "height": 100},
            {"id": 3, "file_name": "a.jpg", "width": 200, "height": 100},
            {"id": 42, "file_name": "empty.jpg", "width": 200, "height": 100},
        ],
        "categories": [{"id": 9, "name": "café"}, {"id": 1, "name": "cat"}, {"id": 5, "name": "dog"}],
        "annotations": [
            {"id": 0, "image_id": 7, "category_id": 9, "bbox": [1.5, 2, 30, 40], "area": 900, "iscrowd": 0},
            {"id": 1, "image_id": 3, "category_id": 1, "bbox": [5, 6, 10, 20], "area": 150, "iscrowd": 1},
        ],
    }


@pytest.fixture
def load_coco(write_files):
    from owlbench_eval.datasets import load_dataset

    def load_document(document, **options):
        directory = write_files({"instances.json": document})
        return load_dataset(directory / "instances.json", **{"need_images": False, **options})

    return load_document


@pytest.fixture
def list_boxes():
    """Return a function that lists a data set's boxes as sorted (file name, class name, x, y, w, h)."""

    def list_rows(dataset):
        truth = dataset.truth
        return sorted(
            (dataset.file_names[image], dataset.class_names[label], *box.round(6).tolist())
            for image, label, box in zip(truth.images, truth.classes, truth.boxes_xywh, strict=True)
        )

    return list_rows
