from dataclasses import replace

import pytest

from owlbench.errors import InvalidInputError


def test_select_images_preserves_boxes_and_id_order(coco, load_coco, list_boxes):
    dataset = load_coco(coco).select_images([2, 1])
    assert (dataset.image_ids, dataset.excluded_image_ids) == ((7, 42), (3,))
    assert list_boxes(dataset) == [("b.jpg", "café", 1.5, 2, 30, 40)]
    assert dataset.truth.areas.tolist() == [900]


def test_select_classes_reorders_and_adds_classes(coco, load_coco, list_boxes):
    dataset = load_coco(coco).select_classes(["bird", "dog", "Cat"])
    assert dataset.class_names == ("bird", "dog", "Cat")
    assert dataset.class_ids[1:] == (5, 1)
    assert dataset.class_ids[0] not in (1, 5, 9)
    assert list_boxes(dataset) == [("a.jpg", "Cat", 5, 6, 10, 20)]


@pytest.fixture
def video_dataset(coco, load_coco):
    return replace(load_coco(coco), file_names=("x/cam1_0.jpg", "x/cam2_0.jpg", "y/cam1_1.jpg"))


@pytest.mark.parametrize(
    ("group_by", "groups"),
    [(None, [0, 1, 2]), ("folder", [0, 0, 1]), (r"^cam\d", [0, 1, 0]), (r"cam\d_(\d)", [0, 0, 1])],
)
def test_images_are_grouped_by_directory_or_regex(video_dataset, group_by, groups):
    assert video_dataset.group_images(group_by).tolist() == groups


@pytest.mark.parametrize(
    ("group_by", "message"),
    [("(", "regular expression"), ("cam1", "does not match x/cam2_0.jpg"), ("cam", "one group")],
)
def test_invalid_group_by_is_rejected(video_dataset, group_by, message):
    with pytest.raises(InvalidInputError, match=message):
        video_dataset.group_images(group_by)
