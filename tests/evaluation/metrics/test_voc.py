import numpy as np
import pytest

from owlbench_eval.metrics import compute_voc_ap, match
from tests.evaluation.metrics.scenes import make_dataset, make_results


def compute_all_points_ap(boxes, detections, *, limit=100, **flags):
    """Return the AP of one class in one image. `detections` are in descending score order."""
    dataset = make_dataset([(0, 0, *box) for box in boxes], 1, "a", **flags)
    results = make_results([(0, 0, *box, -rank) for rank, box in enumerate(detections)])
    return compute_voc_ap(dataset, results, match(dataset, results, limit)).all_points[0]


def test_ap_equals_the_reference_values_of_the_toy_example(data_directory):
    def read_rows(directory_name):
        for image, file in enumerate(sorted((data_directory / "voc-toy" / directory_name).iterdir())):
            yield from (
                (image, 0, *map(float, line.split()[1:])) for line in file.read_text().strip().splitlines()
            )

    dataset = make_dataset(list(read_rows("groundtruths")), 7, ["person"])
    results = make_results(
        [(image, label, *box, score) for image, label, score, *box in read_rows("detections")]
    )
    ap = compute_voc_ap(dataset, results, match(dataset, results), 0.3)
    assert (ap.all_points[0], ap.eleven_points[0]) == pytest.approx((0.2457, 0.2684), abs=5e-5)


def test_pixels_are_inclusive():
    assert compute_all_points_ap([(0, 0, 9, 9)], [(0, 0, 9, 4)]) == 1  # 50 of 100 pixels; 36 of 81 otherwise


def test_detection_whose_best_box_is_matched_is_false():
    assert compute_all_points_ap([(0, 0, 99, 99), (10, 0, 99, 99)], [(0, 0, 99, 99), (1, 0, 99, 99)]) == 0.5


@pytest.mark.parametrize("flag", ["difficult", "crowd"])
def test_difficult_boxes_are_ignored(flag):
    difficult_box, regular_box = (0, 0, 9, 9), (50, 0, 9, 9)
    assert (
        compute_all_points_ap(
            [difficult_box, regular_box], [difficult_box, difficult_box, regular_box], **{flag: [0]}
        )
        == 1
    )
    assert np.isnan(compute_all_points_ap([difficult_box], [difficult_box], **{flag: [0]}))


def test_voc_ap_applies_max_detections():
    boxes = [(0, 0, 9, 9), (50, 0, 9, 9)]
    assert compute_all_points_ap(boxes, boxes, limit=1) == 0.5
