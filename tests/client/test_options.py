"""Option values in the forms that flags, files and Python callers supply, as release 0.2 handled them."""

import numpy as np
import pytest

from owlbench import DecodeOptions, InvalidInputError
from owlbench.errors import Parameter
from owlbench.options import TileGrid, validate_options

# The option, its parsed value, and the inputs that parse to it.
VALID_VALUES = [
    ("threshold", 0.5, [".5", "+.5", " 0.5 ", "5E-1", np.float32(0.5), np.float16(0.5), np.array(0.5)]),
    ("threshold", 0.05, ["5e-2"]),
    ("threshold", 1.0, [1, "1", "1.", np.int64(1), np.True_]),
    ("class_thresholds", {"10": 0.5}, [{"10": ".5"}, {10: np.float32(0.5)}]),
    ("top_k", 300, [300, 300.0, "300", "300.0", "3e2", np.int64(300), np.float32(300)]),
    ("nms", None, [None, "None", "none", "NONE"]),
    ("nms", 0.0, [0, "0"]),
    ("nms_mode", "soft", ["soft", np.str_("soft")]),
    ("soft_sigma", 1000.0, [1000, "1e3"]),
    ("one_label", True, [True, "True", "true", np.True_]),
    ("one_label", False, [False, "FALSE", np.False_]),
    ("tiles", TileGrid(2, 3), ["2X3", "2x3", "2×3", " 2 x 3 ", (2, 3), (np.int64(2), 3), TileGrid(2, 3)]),
]
INVALID_VALUES = {
    "threshold": [True, "True", "None", "", "0,5", "nan", float("inf"), -0.1, 1.5, 10**400, [0.5]],
    "class_thresholds": [0.5, "cat=0.5", [("cat", 0.5)], {"cat": None}, {"cat": True}, {"cat": 2}],
    "top_k": [0, 2.5, "2.5", 50_001, True, "None", "inf"],
    "nms": [False, "false", "null", 1.5],
    "nms_mode": ["SOFT", "None", 1],
    "soft_sigma": [0, 1001, True],
    "one_label": [1, 0, "1", "yes", "None"],
    "tiles": [2, "2", "2x", "0x1", "-1x-1", "9x8", "2x2x2", "2.0x2", [2, 2]],
}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [(name, value, expected) for name, expected, values in VALID_VALUES for value in values],
    ids=repr,
)
def test_valid_value_is_converted_to_the_field_type(name, value, expected):
    # repr distinguishes 1 from 1.0 and True, and NumPy scalars from built-in types.
    assert repr(validate_options({name: value})) == repr({name: expected})


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in INVALID_VALUES.items() for value in values],
    ids=lambda value: repr(value)[:20],
)
def test_invalid_value_error_names_the_parameter(name, value):
    with pytest.raises(InvalidInputError, match=f"^`{name}` must be ") as error_info:
        validate_options({name: value})
    assert isinstance(error_info.value.args[0], Parameter)


def test_none_leaves_every_option_unset_except_nms():
    assert validate_options(dict.fromkeys(DecodeOptions.__annotations__)) == {"nms": None}
