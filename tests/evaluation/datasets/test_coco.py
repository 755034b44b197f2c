import codecs
import hashlib
import json
from math import nan

import pytest
from pycocotools.coco import COCO

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import load_dataset
from owlbench_eval.datasets.formats.coco import write_coco

BOXES = [("a.jpg", "cat", 5, 6, 10, 20), ("b.jpg", "café", 1.5, 2, 30, 40)]


def test_annotations_match_pycocotools(data_directory):
    path = data_directory / "coco-500/instances.json"
    dataset, oracle = load_dataset(path), COCO(path)
    rows, truth = oracle.dataset["annotations"], dataset.truth
    assert list(dataset.image_ids) == sorted(oracle.getImgIds())
    assert [dataset.image_ids[i] for i in truth.images] == [row["image_id"] for row in rows]
    assert [dataset.class_ids[i] for i in truth.classes] == [row["category_id"] for row in rows]
    assert truth.boxes_xywh.tolist() == [row["bbox"] for row in rows]
    assert truth.areas.tolist() == [row["area"] for row in rows]
    assert truth.crowd.tolist() == [row["iscrowd"] for row in rows]
    assert dataset.digest == hashlib.sha256(path.read_bytes()).hexdigest()


def test_ids_are_preserved_and_sorted_including_empty_images_and_classes(coco, load_coco, list_boxes):
    dataset = load_coco(coco)
    assert (dataset.image_ids, dataset.class_ids) == ((3, 7, 42), (1, 5, 9))
    assert list_boxes(dataset) == BOXES


def stringify_values(value):
    if isinstance(value, dict):
        return {key: stringify_values(item) for key, item in value.items()}
    return [stringify_values(item) for item in value] if isinstance(value, list) else str(value)


@pytest.mark.parametrize(
    "serialize",
    [
        lambda document: codecs.BOM_UTF8 + json.dumps(document, ensure_ascii=False).encode(),
        lambda document: json.dumps(document).encode("utf-16"),
        lambda document: "\n\n" + json.dumps(document, indent=2).replace("\n", "\r\n"),
        lambda document: json.loads(json.dumps(document), parse_int=float),
        lambda document: document | {"info": [None], "licenses": 3},
        lambda document: document | {"annotations": stringify_values(document["annotations"])},
        stringify_values,
    ],
    ids=["bom", "utf-16", "crlf", "floats", "mistyped-unused-fields", "text-in-annotations", "all-text"],
)
def test_serialization_variants_give_the_same_boxes(coco, load_coco, list_boxes, serialize):
    dataset = load_coco(serialize(coco))
    assert list_boxes(dataset) == BOXES
    assert dataset.truth.crowd.tolist() == [False, True]
    assert dataset.sizes.tolist() == [[200, 100]] * 3


def test_area_crowd_and_size_are_optional(coco, load_coco):
    for row in coco["annotations"]:
        del row["area"], row["iscrowd"], row["id"]
    coco["images"] = [{"id": 3}, {"id": 7, "width": -1, "height": -1}, {"id": 9, "width": None, "height": 0}]
    dataset = load_coco(coco)
    assert dataset.truth.areas.tolist() == [1200, 200]
    assert not dataset.truth.crowd.any()
    assert not dataset.sizes.any()


def test_empty_annotations_give_an_empty_box_array(coco, load_coco):
    assert load_coco(coco | {"annotations": []}).truth.boxes_xywh.shape == (0, 4)


def test_a_dummy_parent_is_dropped_even_if_a_class_has_its_name(coco, load_coco, list_boxes):
    real = [category | {"supercategory": "cat"} for category in coco["categories"]]
    dataset = load_coco(coco | {"categories": [{"id": 0, "name": "cat", "supercategory": "none"}, *real]})
    assert dataset.class_ids == (1, 5, 9)
    assert list_boxes(dataset) == BOXES


def test_a_roboflow_export_keeps_its_unused_class(data_directory):
    dataset = load_dataset(data_directory / "chess", split="test")
    assert dataset.class_ids == tuple(range(1, 14))
    assert dataset.class_names[0] == "bishop"


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("images", {"id": 3}, "repeated image ids: 3"),
        ("categories", {"id": 1}, "repeated category ids: 1"),
        ("annotations", {"image_id": 99}, "image_id is unknown: 99"),
        ("annotations", {"category_id": 0}, "category_id is unknown: 0"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, r"negative size.*annotations\[0\] on image 7"),
        ("annotations", {"bbox": ["NaN", 2, 3, 4]}, r"finite.*annotations\[0\] on image 7"),
        ("annotations", {"area": -1}, "area is negative"),
        ("annotations", {"bbox": None}, r"annotations\[0\].bbox"),
    ],
)
def test_invalid_row_error_names_the_row(coco, load_coco, table, change, message):
    coco[table][0] |= change
    with pytest.raises(InvalidInputError, match=message):
        load_coco(coco)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"images": [,]}', "not valid JSON.*line 2"),
        ({"info": [nan]}, "NaN and Infinity are not JSON.*line 1.*info"),
        ("[]", "should be COCO annotations"),
        (b'{"categories": [{"id": 1, "name": "caf\xe9"}]}', "not UTF-8"),
        ({"images": [], "annotations": [], "categories": []}, "no images"),
    ],
)
def test_invalid_document_is_rejected(load_coco, content, message):
    with pytest.raises(InvalidInputError, match=message):
        load_coco(content)


def test_discovery_ignores_json_files_that_are_not_annotations(coco, write_files):
    others = {
        "instances_results.json": [{}],
        "captions.json": {"images": [], "annotations": []},
        "a.json": "",
    }
    root = write_files({"labels.json": codecs.BOM_UTF8 + json.dumps(coco).encode()} | others)
    assert load_dataset(root, need_images=False).description_file == root / "labels.json"


def test_discovery_reports_a_malformed_json_file(coco, write_files, caplog):
    with pytest.raises(InvalidInputError, match=r"val\.json is not valid JSON: NaN"):
        load_dataset(write_files({"val.json": coco | {"info": nan}}))
    assert load_dataset(write_files({"train.json": coco}), need_images=False).image_ids == (3, 7, 42)
    assert "val.json is not valid JSON: NaN" in caplog.text


def test_written_annotations_round_trip(tmp_path, list_boxes):
    images = [("a.jpg", 200, 100), ("empty.jpg", 200, 100), ("b.jpg", 200, 100)]
    detections = [[(0, [5, 6, 15, 26], 0.5)], [], [(1, [1.5, 2, 31.5, 42], 0.25)]]
    write_coco(tmp_path / "out.json", ["cat", "café"], iter(images), iter(detections), tmp_path)
    assert list_boxes(load_dataset(tmp_path / "out.json", need_images=False)) == BOXES
