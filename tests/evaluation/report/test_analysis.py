import pytest

from owlbench import InvalidInputError
from owlbench_eval import score
from owlbench_eval.report import AnalysisOptions


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", -1),
        ("seed", 1.5),
        ("resamples", 5),
        ("resamples", 10**6),
        ("max_detections", 0),
        ("max_detections", True),
        ("voc_iou", 0),
        ("voc_iou", 50),
        ("voc_iou", float("nan")),
        ("threshold", float("nan")),
        ("threshold", 1.5),
        ("group_by", 3),
        ("resample", 1000),
    ],
)
def test_invalid_option_is_rejected_by_name(name, value):
    with pytest.raises(InvalidInputError, match=name):
        score("labels.json", "results.json", **{name: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("catt: 2", r"unknown class 'catt' \(nearest: 'cat'\)"),
        ("cat: -1", "weight of 'cat' must be a number"),
        ("cat: .nan", "weight of 'cat' must be a number"),
        ("cat: 1,5", "weight of 'cat' must be a number"),
        ("cat:", "weight of 'cat' must be a number"),
        ("cat: 1\ncat: 2", "line 2"),
        ("{cat: 0, dog: 0, bird: 0, yak: 0}", "every class that has boxes"),
        ("- cat", "weights.yaml"),
        ("", "is empty"),
    ],
)
def test_invalid_weights_file_fails_dataset_validation(make_labelled_dataset, tmp_path, content, message):
    (tmp_path / "weights.yaml").write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        AnalysisOptions(class_weights=tmp_path / "weights.yaml").validate_dataset(make_labelled_dataset())


def test_weights_file_applies_to_a_class_subset_and_keys_stay_strings(make_labelled_dataset, tmp_path):
    (tmp_path / "weights.yaml").write_bytes(b"\xef\xbb\xbfno: 2\r\n10: '0.5'\r\nbird: 7\r\n")
    dataset = make_labelled_dataset(["no", "10", "bird", "yak", "unicorn"]).select_classes(
        ["10", "no", "yak"]
    )
    assert AnalysisOptions(class_weights=tmp_path / "weights.yaml").read_class_weights(dataset).tolist() == [
        0.5,
        2,
        1,
    ]


def test_invalid_group_by_fails_dataset_validation(make_labelled_dataset):
    with pytest.raises(InvalidInputError, match="regular expression"):
        AnalysisOptions(group_by="(").validate_dataset(make_labelled_dataset())
