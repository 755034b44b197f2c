import json

import pytest

from owlbench.errors import InvalidInputError
from owlbench_eval import score
from owlbench_eval.datasets import load_dataset

BOX = (50, 25, 50, 50)
VOC_SIZE = "<size><width>200</width><height>100</height></size>"


@pytest.fixture(params=["coco", "voc", "yolo"])
def write_labels(request, write_files):
    """Return a function that writes (class name, xywh box) rows on a 200 × 100 image, in each format."""

    def write_rows(rows):
        names = list(dict.fromkeys(name for name, _ in rows))
        document = {
            "images": [{"id": "a", "file_name": "a.jpg", "width": 200, "height": 100}],
            "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
            "annotations": [
                {"image_id": "a", "category_id": names.index(name), "bbox": box} for name, box in rows
            ],
        }
        objects = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for name, (x, y, w, h) in rows
        )
        lines = (
            f"{names.index(name)} {(x + w / 2) / 200} {(y + h / 2) / 100} {w / 200} {h / 100}\n"
            for name, (x, y, w, h) in rows
        )
        files = {
            "coco": {"labels.json": document},
            "voc": {"a.xml": f"<annotation><filename>a.jpg</filename>{VOC_SIZE}{objects}</annotation>"},
            "yolo": {"data.yaml": f"names: {json.dumps(names)}", "a.txt": "".join(lines)},
        }
        return write_files(files[request.param] | {"a.jpg": (200, 100)})

    return write_rows


@pytest.mark.parametrize(
    ("boxes", "notice"),
    [
        ([(5, 5, 0, 0), (5, 5, 9, 0), (5, 5, 0, 9)], "3 labelled boxes with a width or height of 0"),
        ([BOX, BOX], "2 labelled boxes identical to an earlier one"),
        ([(200, 25, 50, 50)], "1 labelled box wholly outside the image"),
        ([(50, -75, 50, 50)], "1 labelled box wholly outside the image"),
    ],
)
def test_unmatchable_boxes_are_dropped_and_counted(write_labels, list_boxes, boxes, notice):
    dataset = load_dataset(write_labels([("cat", box) for box in (BOX, *boxes)]))
    assert list_boxes(dataset) == [("a.jpg", "cat", *BOX)]
    assert dataset.notices == (f"Dropped {notice}, in 'a.jpg'.",)


def test_similar_and_overhanging_boxes_are_kept_as_written(write_labels, list_boxes):
    rows = [("cat", BOX), ("cat", (50, 25, 50, 51)), ("cat", (175, 25, 50, 50)), ("dog", BOX)]
    dataset = load_dataset(write_labels(rows))
    assert list_boxes(dataset) == [("a.jpg", name, *box) for name, box in rows]
    assert [notice[:40] for notice in dataset.notices] == ["Kept 1 labelled box extending beyond the"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Cat", "cat"], ["cat", "cat"]),
        (["Cat", "cat", "Cat", "CAT "], ["Cat"] * 4),
        (["hot dog", "Hot_Dog", "hotdog", "hot dog"], ["hot dog"] * 4),
        (["K", "k", "A-", "A", "1-2", "12"], ["K", "k", "A-", "A", "1-2", "12"]),
    ],
)
def test_names_that_differ_in_case_or_spacing_are_merged(write_labels, names, expected):
    dataset = load_dataset(write_labels([(name, (x, 0, 9, 9)) for x, name in enumerate(names)]))
    assert [dataset.class_names[index] for index in dataset.truth.classes] == expected
    assert sorted(dataset.class_names) == sorted(set(expected))
    assert any(notice.startswith("Merged") for notice in dataset.notices) == (names != expected)


def test_notices_reach_the_report(write_labels, tmp_path_factory):
    root = write_labels([("cat", BOX), ("cat", BOX)])
    path = tmp_path_factory.mktemp("results") / "results.json"
    row = {"image_id": "a", "category_id": load_dataset(root).class_ids[0], "bbox": BOX, "score": 1}
    path.write_text(json.dumps([row]))
    report = score(root, path)
    assert report.runs[0].metrics["AP"] == pytest.approx(1)
    assert "Dropped 1 labelled box identical to an earlier one, in 'a.jpg'." in report.notices


def test_equal_names_stay_apart_by_id(coco, load_coco):
    coco["categories"][0]["name"] = "cat "
    dataset = load_coco(coco)
    assert (dataset.class_ids, dataset.class_names) == ((1, 5, 9), ("cat (1)", "dog", "cat (9)"))
    assert dataset.notices[0].startswith("2 classes share their names")


def test_blank_name_is_replaced_by_the_id(coco, load_coco):
    coco["categories"][0]["name"] = " "
    assert load_coco(coco).class_names == ("cat", "dog", "unnamed_9")


def test_generic_name_is_not_a_placeholder(coco, load_coco):
    coco["categories"][0]["name"] = "class_9"
    assert load_coco(coco).notices == ()


def test_official_coco_labels_keep_every_box(coco, load_coco):
    coco["annotations"] += [coco["annotations"][0], {"image_id": 3, "category_id": 1, "bbox": [5, 5, 1, 0]}]
    assert len(load_coco(coco).truth.areas) == 2
    assert len(load_coco(coco | {"info": {"contributor": "COCO Consortium"}}).truth.areas) == 4


def test_no_box_is_dropped_if_the_stated_sizes_exclude_most(coco, load_coco):
    for image in coco["images"]:
        image.update(width=1, height=1)
    dataset = load_coco(coco)
    assert len(dataset.truth.areas) == 2
    assert dataset.notices[0].startswith("Kept 2 labelled boxes")


@pytest.mark.filterwarnings("error")
def test_huge_coordinate_is_outside_the_image(coco, load_coco):
    coco["annotations"][0]["bbox"][0] = 1e308
    assert load_coco(coco).notices == ("Dropped 1 labelled box wholly outside the image, in 'b.jpg'.",)


def test_fractions_in_a_pixel_format_are_rejected(coco, load_coco):
    for annotation in coco["annotations"]:
        annotation["bbox"] = [0.1, 0.2, 0.3, 0.4]
    with pytest.raises(InvalidInputError, match="fractions; COCO boxes are in pixels"):
        load_coco(coco)
