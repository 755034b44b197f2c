import codecs
import json
from dataclasses import replace
from math import nan

import numpy as np
import pytest

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import Results, load_dataset, read_results, write_results

ROW = {"image_id": 7, "category_id": 9, "bbox": [1, 2, 3, 4.5], "score": 0.5}


@pytest.fixture
def read_rows(write_files, coco, load_coco):
    return lambda rows, **options: read_results(
        write_files({"r.json": rows}) / "r.json", load_coco(coco, **options)
    )


def make_random_results(count):
    generator = np.random.default_rng(0)
    images, classes = generator.integers(0, 3, (2, count), np.int32)
    return Results(images, classes, generator.random((count, 4)) * 500, generator.random(count) ** 40)


@pytest.mark.parametrize("count", [0, 1, 15, 16, 512, 5_000])
@pytest.mark.parametrize("image_ids", [(3, 7, 2**62 + 1), ("007", "7", 'é"},{')])
def test_written_results_round_trip_exactly(coco, load_coco, tmp_path, count, image_ids):
    dataset, results = replace(load_coco(coco), image_ids=image_ids), make_random_results(count)
    write_results(tmp_path / "r.json", dataset, results)
    rows = json.loads((tmp_path / "r.json").read_bytes())
    assert [row["image_id"] for row in rows] == [image_ids[i] for i in results.images]
    assert [row["category_id"] for row in rows] == [(1, 5, 9)[i] for i in results.classes]
    for name, column in vars(read_results(tmp_path / "r.json", dataset)).items():
        np.testing.assert_array_equal(column, getattr(results, name), strict=True)


def test_failed_write_preserves_the_existing_file(coco, load_coco, write_files):
    dataset, results = load_coco(coco), make_random_results(5_000)
    directory = write_files({"out/r.json": "earlier"}) / "out"
    results.images[-1] = 99
    with pytest.raises(IndexError):
        write_results(directory / "r.json", dataset, results)
    assert [path.read_text() for path in directory.iterdir()] == ["earlier"]


def test_rows_with_nested_objects_are_read_across_batches(read_rows):
    plain = [ROW | {"score": index} for index in range(4_000)]
    nested = [ROW | {"score": index, "parts": [{}] * 200} for index in range(4_000, 5_000)]
    assert read_rows(plain + nested).scores.tolist() == list(range(5_000))


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + json.dumps([ROW], indent=1).replace("\n", "\r\n").encode(),
        json.dumps([ROW]).encode("utf-16"),
        [{"image_id": "000007", "category_id": "9", "bbox": ["1", "2", "3", "4.5"], "score": "0.5"}],
        [ROW | {"image_id": 7.0, "category_id": 9.0, "segmentation": {"counts": "x"}, "area": None}],
    ],
)
def test_serialization_variants_give_the_same_detection(read_rows, content):
    assert [column.tolist() for column in vars(read_rows(content)).values()] == [
        [1],
        [2],
        [[1, 2, 3, 4.5]],
        [0.5],
    ]


def test_detections_on_excluded_images_and_classes_are_dropped(read_rows):
    rows = [ROW | {"image_id": i, "category_id": c, "score": c} for i in (3, 7, 42) for c in (1, 5, 9)]
    results = read_rows(rows, limit=2, classes=["dog"])
    assert (results.images.tolist(), results.classes.tolist()) == ([0, 1], [0, 0])
    assert results.scores.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 8}, "images that .* lacks: 8"),
        ({"category_id": 77}, "classes that .* lacks: 77.*1, 5, 9"),
        ({"area": nan}, "NaN and Infinity are not JSON.*area"),
        ({"score": "NaN"}, "score is not a finite number: detection 3000"),
        ({"bbox": [0, 0, -1, 1]}, "negative size.*detection 3000"),
        ({"score": None}, r"\[3000\].score"),
    ],
)
def test_invalid_detection_error_names_the_row(read_rows, change, message):
    with pytest.raises(InvalidInputError, match=message):
        read_rows([ROW] * 3_000 + [ROW | change], limit=2)


def test_truncated_file_is_rejected(read_rows):
    with pytest.raises(InvalidInputError, match="not valid JSON"):
        read_rows(json.dumps([ROW] * 3_000)[:-1])


def test_class_indices_used_as_ids_are_reported_as_the_likely_cause(data_directory, write_files):
    dataset = load_dataset(data_directory / "coco-500", classes=["cat"])
    rows = [ROW | {"image_id": dataset.image_ids[0], "category_id": index} for index in range(80)]
    with pytest.raises(InvalidInputError, match=r"likely cause.* 0 to 79 .* 1 to 90"):
        read_results(write_files({"r.json": rows}) / "r.json", dataset)
