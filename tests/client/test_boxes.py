import numpy as np
import pytest
import torch

from owlbench.boxes import (
    convert_cxcywh_to_xyxy,
    convert_xywh_to_xyxy,
    convert_xyxy_to_cxcywh,
    convert_xyxy_to_xywh,
)

# An ordinary box, one with a negative corner and odd sides, and one with zero area.
XYXY = [[10, 20, 40, 100], [-3, 1, 2, 8], [5, 6, 5, 6]]
XYWH = [[10, 20, 30, 80], [-3, 1, 5, 7], [5, 6, 0, 0]]
CXCYWH = [[25, 60, 30, 80], [-0.5, 4.5, 5, 7], [5, 6, 0, 0]]

parametrize_array_types = pytest.mark.parametrize(
    "make_array", [np.array, torch.tensor], ids=["numpy", "torch"]
)


@parametrize_array_types
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("convert_boxes", "source", "expected"),
    [
        (convert_xyxy_to_xywh, XYXY, XYWH),
        (convert_xywh_to_xyxy, XYWH, XYXY),
        (convert_xyxy_to_cxcywh, XYXY, CXCYWH),
        (convert_cxcywh_to_xyxy, CXCYWH, XYXY),
    ],
)
def test_conversion_returns_expected_values_in_a_copy(make_array, dtype, convert_boxes, source, expected):
    boxes = make_array(np.array(source, dtype))
    converted = convert_boxes(boxes)
    assert converted.tolist() == expected
    assert (type(converted), converted.dtype) == (type(boxes), boxes.dtype)
    assert boxes.tolist() == source


@parametrize_array_types
@pytest.mark.parametrize("shape", [(4,), (0, 4), (7, 4), (2, 3, 4)], ids=str)
@pytest.mark.parametrize(
    ("convert_boxes", "invert_conversion"),
    [(convert_xyxy_to_xywh, convert_xywh_to_xyxy), (convert_xyxy_to_cxcywh, convert_cxcywh_to_xyxy)],
)
def test_conversion_round_trips_for_any_leading_shape(make_array, shape, convert_boxes, invert_conversion):
    expected = np.sort(np.random.default_rng(0).uniform(-50, 500, shape))
    actual = np.asarray(invert_conversion(convert_boxes(make_array(expected))))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12, strict=True)
