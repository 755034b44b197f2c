"""COCO JSON as labelling tools and training frameworks write it."""

import json

import numpy as np
import pytest
from pycocotools import mask as mask_utils

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import load_dataset
from owlbench_eval.datasets.formats.coco import write_coco
from owlbench_eval.metrics import compute_error_costs, diagnose_errors, match, summarize
from tests.evaluation.metrics.scenes import make_results


@pytest.fixture
def load_rows(coco, load_coco):
    """Return a function that loads the given annotation fields, all on image 3 with class 1."""

    def load(*rows, **document):
        return load_coco(
            coco | document | {"annotations": [{"image_id": 3, "category_id": 1} | row for row in rows]}
        )

    return load


@pytest.mark.parametrize("bbox", [{}, {"bbox": []}, {"bbox": None}, {"bbox": [0, 0, 0, 0]}])
@pytest.mark.parametrize(
    "segmentation",
    [
        [[10, 20, 40, 25, 30, 60]],
        [10, 20, 40, 25, 30, 60],
        [[10, 20, 15, 20, 15, 30], [30, 50, 40, 50, 40, 60]],
        [[[10, 20], [40, 25], [30, 60]]],
    ],
)
def test_a_missing_box_is_the_bound_of_its_polygons(load_rows, bbox, segmentation):
    dataset = load_rows(
        {"bbox": [1, 2, 3, 4], "segmentation": "unused"}, {"segmentation": segmentation} | bbox
    )
    assert dataset.truth.boxes_xywh.tolist() == [[1, 2, 3, 4], [10, 20, 30, 40]]
    assert dataset.truth.areas.tolist() == [12, 1200]
    assert "1 box with no `bbox`" in dataset.notices[0]


def test_the_box_of_an_rle_equals_that_of_pycocotools(load_rows):
    rng, rows, expected = np.random.default_rng(0), [], []
    for _ in range(40):
        mask = np.zeros((100, 200), np.uint8, order="F")
        for x, y, width, height in rng.integers([0, -50, 1, 51], [200, 100, 60, 150], (2, 4)):
            mask[max(y, 0) : y + height, x : x + width] = 1
        rle = mask_utils.encode(mask)
        boundaries = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
        for counts in rle["counts"].decode(), np.diff(boundaries, prepend=0).tolist():
            rows.append(
                {"segmentation": {"size": [100, 200], "counts": counts}, "category_id": 1 + len(rows) % 2 * 4}
            )
            expected.append(mask_utils.toBbox(rle).tolist())
    assert load_rows(*rows).truth.boxes_xywh.tolist() == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"segmentation": [[]]}, r"annotations\[0\].bbox is missing"),
        ({"segmentation": {"size": [2, 2], "counts": [4]}}, r"annotations\[0\].bbox is missing"),
        ({"segmentation": [[1, 2, 3]]}, r"annotations\[0\].segmentation.*odd number"),
        ({"segmentation": {"size": [2, 2], "counts": [1, 9]}}, "do not add up"),
        ({"segmentation": {"size": [2, 2], "counts": "é" * 1000}}, "do not add up"),
        ({"segmentation": "mask.png"}, "not COCO's polygons or RLE"),
        ({"bbox": [1, 2, 3, 4, 0.5]}, r"annotations\[0\].*is not \[x, y, width, height\]"),
    ],
)
def test_a_row_without_a_usable_box_is_refused(load_rows, row, message):
    with pytest.raises(InvalidInputError, match=message):
        load_rows(row)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"attributes": {"rotation": 90.0}, "segmentation": []}, [60, 30, 20, 40]),
        ({"attributes": {"rotation": "330"}}, [47.679, 31.340, 44.641, 37.321]),
        ({"rotation": -90}, [60, 30, 20, 40]),
        ({"bbox": [70, 50, 40, 20, 90]}, [60, 30, 20, 40]),
        ({"attributes": {"rotation": 180}}, None),
        ({"attributes": {"rotation": "left"}}, None),
        ({"attributes": ["rotation"], "rotation": [0, 1]}, None),
        ({"attributes": {"rotation": 30}, "segmentation": [[50, 40, 90, 40, 90, 60]]}, None),
    ],
)
def test_a_rotated_box_becomes_the_box_that_encloses_it(load_rows, row, expected):
    info = {"description": "Automatically generated COCO json file for Detectron2."}
    dataset = load_rows({"bbox": [50, 40, 40, 20]} | row, info=info)
    assert dataset.truth.boxes_xywh[0] == pytest.approx(expected or [50, 40, 40, 20], abs=1e-3)
    assert ["1 box with a rotation" in notice for notice in dataset.notices] == ([True] if expected else [])


def test_an_area_of_0_is_replaced_and_counted(load_rows):
    dataset = load_rows({"bbox": [0, 0, 60, 40], "area": 0}, {"bbox": [0, 0, 5, 5], "area": 9})
    assert dataset.truth.areas.tolist() == [2400, 9]
    assert "1 box with an `area` of 0" in dataset.notices[0]


@pytest.mark.parametrize("flag", [1, True, "1", "true"])
def test_an_ignored_box_excuses_one_matching_detection_and_none_inside_it(load_rows, flag):
    dataset = load_rows({"bbox": [0, 0, 50, 50], "ignore": "0"}, {"bbox": [100, 0, 90, 90], "ignore": flag})
    assert "1 box with `ignore`" in dataset.notices[0]
    results = make_results(
        [(0, 0, 100, 0, 90, 90, 0.9), (0, 0, 110, 10, 9, 9, 0.8), (0, 0, 0, 0, 50, 50, 0.7)]
    )
    assert summarize(match(dataset, results)).metrics["AP"] == pytest.approx(0.5)
    assert compute_error_costs(dataset, diagnose_errors(dataset, results))[1].sum() == pytest.approx(0.5)


def test_crowds_have_a_notice_only_where_the_exporter_marks_every_mask_as_one(load_rows):
    row = {"bbox": [0, 0, 50, 50], "iscrowd": 1}
    assert not load_rows(row).notices
    assert "1 box with `iscrowd`" in load_rows(row | {"attributes": {"occluded": False}}).notices[0]
    categories = [{"id": 1, "name": "cat", "supercategory": "common-objects"}]
    assert "1 box with `iscrowd`" in load_rows(row, categories=categories).notices[0]


def test_an_image_that_is_listed_twice_is_counted(load_rows):
    dataset = load_rows({"bbox": [0, 0, 5, 5]}, images=[{"id": i, "file_name": "a.jpg"} for i in (1, 2, 3)])
    assert "2 images with the `file_name` of another" in dataset.notices[0]


@pytest.mark.parametrize(
    ("row", "expected_ids"),
    [({"category_id": 0}, (0, 1)), ({"category_id": 1}, (1,)), ({"category_id": 0, "score": 0.5}, (1,))],
)
def test_a_parent_category_is_a_class_if_another_split_labels_it(coco, write_files, row, expected_ids):
    coco["categories"] = [
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": "pets"},
    ]
    box = {"image_id": 3, "category_id": 1, "bbox": [0, 0, 5, 5]}
    splits = {
        "valid": coco | {"annotations": [box]},
        "train": coco | {"annotations": [box | row]},
        "test": "",
    }
    root = write_files({f"{name}/_annotations.coco.json": content for name, content in splits.items()})
    assert load_dataset(root / "valid", need_images=False).class_ids == expected_ids


def test_an_export_has_segmentation_and_keeps_a_backslash_in_a_name(write_files):
    root = write_files({"a\\b.png": (20, 10)})
    write_coco(root / "out.json", ["cat"], [("a\\b.png", 20, 10)], [[(0, [1, 2, 3, 4], 0.5)]], root)
    assert json.loads((root / "out.json").read_text())["annotations"][0]["segmentation"] == []
    assert load_dataset(root / "out.json").get_image_paths() == [root / "a\\b.png"]


def test_an_empty_bbox_among_others_is_dropped_with_a_notice(load_rows):
    with pytest.raises(InvalidInputError, match="missing or empty"):
        load_rows({"bbox": []})
    dataset = load_rows({"bbox": [], "segmentation": []}, {"bbox": [1, 2, 3, 4]})
    assert dataset.truth.boxes_xywh.tolist() == [[1, 2, 3, 4]]
    assert dataset.notices[0].startswith("Dropped 1 labelled box with a width or height of 0")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rotation", [0, 45])
def test_a_box_whose_area_overflows_is_refused_without_a_warning(load_rows, rotation):
    with pytest.raises(InvalidInputError, match="area is negative or not finite"):
        load_rows({"bbox": [0, 0, 1.7e308, 1.7e308], "rotation": rotation})


def test_a_file_name_that_is_not_utf8_is_found(write_files, coco):
    names = ["caf\udce9.jpg", "\U0001f408.jpg", "udce9.jpg"]
    for image, name in zip(coco["images"], names, strict=True):
        image["file_name"] = name
    directory = write_files({"labels.json": coco} | dict.fromkeys(names, (200, 100)))
    assert sorted(load_dataset(directory).file_names) == sorted(names)
