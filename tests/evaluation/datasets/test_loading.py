import subprocess
import sys

import numpy as np
import pytest

from owlbench.errors import InvalidInputError
from owlbench.images import read_header
from owlbench_eval.datasets import ImagesNotFoundError, load_dataset
from owlbench_server import SAMPLES

NAMES = ("a.jpg", "b.jpg", "empty.jpg")


def make_image_specs(directory, names=NAMES):
    return {f"{directory}/{name}": (200, 100) for name in names}


@pytest.mark.parametrize("other", ["voc", "yolo"])
def test_coco_voc_and_yolo_exports_have_equal_boxes(data_directory, list_boxes, other):
    coco, rows = (
        list_boxes(load_dataset(data_directory / "three-formats" / name)) for name in ("coco", other)
    )
    assert len(rows) == 273
    coco, rows = (sorted(r, key=lambda row: (row[:2], np.round(row[2:]).tolist())) for r in (coco, rows))
    assert [row[:2] for row in rows] == [row[:2] for row in coco]
    np.testing.assert_allclose([row[2:] for row in rows], [row[2:] for row in coco], atol=0.001)


def test_demo_boxes_are_within_the_stated_image_sizes():
    dataset = load_dataset(SAMPLES)
    headers = [read_header(dataset.image_path(index)) for index in range(10)]
    assert dataset.sizes.tolist() == [[header.width, header.height] for header in headers]
    boxes = dataset.truth.boxes_xywh
    assert (boxes[:, :2] + boxes[:, 2:] <= dataset.sizes[dataset.truth.images]).all()


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("valid/_annotations.coco.json", "valid"),
        ("result.json", "images"),
        ("labels.json", "data"),
    ],
)
def test_images_are_located_in_conventional_layouts(write_files, coco, labels, images):
    root = write_files(
        {labels: coco, "results.json": [], "notes.json": {}}
        | make_image_specs(images)
        | make_image_specs("train2017")
    )
    for source in root, root / labels:
        assert load_dataset(source).image_folder == root / images


@pytest.mark.parametrize("absolute", [False, True])
def test_info_image_folder_sets_the_image_directory(write_files, coco, tmp_path, absolute):
    coco["info"] = {"image_folder": str(tmp_path / "trip") if absolute else "../trip"}
    root = write_files({"out/instances.json": coco} | make_image_specs("trip"))
    assert load_dataset(root / "out").image_path(0).samefile(root / "trip/a.jpg")


@pytest.mark.parametrize(
    ("stated", "file"),
    [
        ("sub\\b.jpg", "sub/b.jpg"),
        ("b.jpg", "B.JPG"),
        ("b", "b.png"),
        ("caf\u00e9.jpg", "cafe\u0301.jpg"),
        ("C:\\photos\\b.jpg", "b.jpg"),
        ("../../label-studio/media/upload/1/b.jpg", "b.jpg"),
    ],
)
def test_file_lookup_ignores_separators_case_normalization_and_prefix(
    write_files, coco, load_coco, stated, file
):
    coco["images"][0]["file_name"] = stated
    root = write_files(make_image_specs("images", ["a.jpg", file, "empty.jpg"]))
    assert load_coco(coco, need_images=True).image_path(1) == root / "images" / file


@pytest.mark.parametrize("stated", ["other/a.jpg", "a.png"])
def test_two_images_never_resolve_to_one_file(write_files, coco, load_coco, stated):
    coco["images"][0]["file_name"] = stated
    write_files(make_image_specs("images"))
    with pytest.raises(InvalidInputError, match=f"1 image .*: {stated}"):
        load_coco(coco, need_images=True)


def test_missing_images_are_listed_only_if_required(write_files, coco, load_coco):
    assert load_coco(coco).image_folder is None
    with pytest.raises(ImagesNotFoundError, match=r"a\.jpg, b\.jpg, empty\.jpg.*`images`"):
        load_coco(coco, need_images=True)
    root = write_files(make_image_specs("images", ["b.jpg"]) | make_image_specs("elsewhere"))
    with pytest.raises(ImagesNotFoundError, match=r"2 images .*a\.jpg, empty\.jpg"):
        load_coco(coco, need_images=True)
    assert load_coco(coco).image_folder == root / "images"
    assert load_coco(coco, need_images=True, images=root / "elsewhere").image_folder == root / "elsewhere"


def test_multiple_splits_require_the_split_parameter(write_files, coco):
    root = write_files(
        {f"{name}/_annotations.coco.json": coco for name in ("train", "valid")} | make_image_specs("valid")
    )
    with pytest.raises(InvalidInputError, match=r"'train', 'valid'.*`split`"):
        load_dataset(root)
    with pytest.raises(InvalidInputError, match="no split 'test'"):
        load_dataset(root, split="test")
    assert load_dataset(root, split="val").split == "valid"


def test_samples_depend_on_the_seed_and_are_nested(coco, load_coco):
    coco["images"] = [{"id": index} for index in range(100)]
    small, large, other, full = (
        set(load_coco(coco, limit=limit, seed=seed).image_ids)
        for limit, seed in [(10, 0), (30, 0), (10, 1), (500, 0)]
    )
    assert (len(small), len(large), len(full)) == (10, 30, 100)
    assert small < large
    assert small != other


def test_class_subset_keeps_all_images_and_the_source_spelling(coco, load_coco):
    dataset = load_coco(coco, classes=["CAFÉ", "Dog"])
    assert (dataset.class_names, len(dataset.image_ids)) == (("dog", "café"), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "`limit`"),
        ({"seed": -1}, "`seed`"),
        ({"classes": ["dgo"]}, "nearest: 'dog'"),
        ({"classes": []}, "no class"),
        ({"images": "nowhere"}, "not a directory"),
    ],
)
def test_invalid_option_is_rejected(coco, load_coco, options, message):
    with pytest.raises(InvalidInputError, match=message):
        load_coco(coco, **options)


def test_source_without_labels_is_rejected(tmp_path):
    with pytest.raises(InvalidInputError, match="found no labels"):
        load_dataset(tmp_path)
    with pytest.raises(InvalidInputError, match="nearest: 'coco-val2017'"):
        load_dataset("coco-val")


def test_importing_datasets_does_not_import_torch():
    script = "import sys, owlbench_eval.datasets; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_loaded_dataset_gives_the_same_subset_as_its_path(write_files, coco, load_coco, list_boxes):
    root = write_files(make_image_specs("elsewhere"))
    options = {"classes": ["cat", "café"], "limit": 2, "seed": 3, "images": root / "elsewhere"}
    expected, dataset = load_coco(coco, **options), load_dataset(load_coco(coco), **options)
    assert (dataset.image_ids, dataset.class_ids) == (expected.image_ids, (1, 9))
    assert list_boxes(dataset) == list_boxes(expected)
    assert load_dataset(dataset).get_image_paths() == expected.get_image_paths()


def test_loaded_dataset_rejects_a_split_and_missing_images(coco, load_coco):
    with pytest.raises(InvalidInputError, match="`split` 'val' cannot apply"):
        load_dataset(load_coco(coco), split="val")
    with pytest.raises(ImagesNotFoundError, match="`images`"):
        load_dataset(load_coco(coco))


def test_backslash_in_a_file_name_is_not_a_separator(write_files, coco, load_coco):
    coco["images"][0]["file_name"], coco["images"][1]["file_name"] = "s/x\\b.jpg", "s\\a.jpg"
    write_files(make_image_specs("images", ["s/x\\b.jpg", "s/a.jpg", "empty.jpg"]))
    assert load_coco(coco, need_images=True).file_names == ("s/a.jpg", "s/x\\b.jpg", "empty.jpg")


def test_lvis_files_are_splits_with_images_in_the_coco_directory(write_files, coco):
    for image in coco["images"]:
        image["file_name"] = f"val2017/{image['file_name']}"
    files = {f"lvis/lvis_v1_{name}.json": coco for name in ("train", "val", "image_info_test_dev")}
    root = write_files(files | make_image_specs("coco/val2017"))
    dataset = load_dataset(root / "lvis", split="val")
    assert (dataset.split, dataset.image_folder) == ("lvis_v1_val", root / "coco")
