import pytest

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import load_dataset

DOTA_ROW = "10 10 50 10 50 40 10 40 ship 0\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("annotations.xml", '<?xml version="1.0"?>\n<annotations><version>1.1</version>', "CVAT.*COCO 1.0"),
        ("project-1.json", [{"annotations": [{"result": [{"original_width": 9}]}]}], "Label Studio.*COCO"),
        ("valid/_annotations.createml.json", [{"annotations": [{"coordinates": {"x": 1}}]}], "CreateML"),
        ("a.json", {"version": "5.4", "flags": {}, "shapes": []}, "LabelMe"),
        ("via.json", {"a.jpg": {"filename": "a.jpg", "regions": {}}}, "VGG"),
        ("annotations/default.json", {"info": {}, "categories": {"label": {}}, "items": []}, "Datumaro"),
        ("labels.json", {"classes": None, "labels": {"a": [{"bounding_box": []}]}}, "FiftyOne"),
        ("dicts.json", [{"image_id": 1, "annotations": [{"bbox": [], "bbox_mode": 0}]}], "detectron2"),
        ("train.json", {"metainfo": {}, "data_list": []}, "OpenMMLab"),
        ("valid/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "CSV.*COCO JSON"),
        ("valid/_annotations.txt", "a.jpg 1,2,30,40,0 5,6,70,80,1\n", "Keras"),
        ("valid/labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n" + DOTA_ROW, "DOTA"),
        ("label_2/a.txt", "Car 0.0 0 -1.5 5 6 70 80 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n", "KITTI"),
        ("export.zip", b"PK\x03\x04", "unpack it"),
    ],
)
def test_unsupported_format_is_named_for_a_file_and_its_directory(write_files, name, content, message):
    root = write_files({name: content})
    for source in root, root / name:
        with pytest.raises(InvalidInputError, match=message):
            load_dataset(source)


def test_dota_labels_are_named_beside_a_data_yaml(write_files):
    files = {"data.yaml": "names: [ship]\nval: valid/images", "valid/images/a.jpg": (60, 60)}
    with pytest.raises(InvalidInputError, match="DOTA"):
        load_dataset(write_files(files | {"valid/labelTxt/a.txt": DOTA_ROW}))


def test_results_file_given_as_labels_is_named(write_files):
    root = write_files({"run.json": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1}]})
    with pytest.raises(InvalidInputError, match="is a results file"):
        load_dataset(root / "run.json")


def test_unsupported_files_beside_labels_are_ignored(write_files, coco):
    root = write_files({"labels.json": coco, "a.csv": "a,b", "export.zip": b"PK"})
    assert load_dataset(root, need_images=False).image_ids == (3, 7, 42)
