import pickle

import pytest

from owlbench import errors
from owlbench.errors import InvalidInputError, Parameter


def format_flag(name):
    return "--" + name.replace("_", "-")


def test_only_parameter_parts_are_spelled_by_the_interface():
    error = InvalidInputError(Parameter("top_k"), " is ", 0, "; ", "top_k", " {} needs ", Parameter("nms"))
    assert str(error) == "`top_k` is 0; top_k {} needs `nms`"
    assert error.format_message(format_flag) == "--top-k is 0; top_k {} needs --nms"


def test_re_raising_with_args_preserves_parameters():
    cause = InvalidInputError(Parameter("group_by"), " is invalid")
    error = InvalidInputError("a.yaml: ", *cause.args)
    assert error.format_message(format_flag) == "a.yaml: --group-by is invalid"


@pytest.mark.parametrize(
    "error_type",
    [
        errors.OwlbenchError,
        errors.InvalidInputError,
        errors.InvalidImageError,
        errors.ServerError,
        errors.UnavailableError,
        errors.OverloadedError,
        errors.DeadlineError,  # an OSError, which treats two arguments as errno and strerror
        errors.AuthError,
    ],
)
def test_pickling_preserves_the_type_and_parameters(error_type):
    error = pickle.loads(pickle.dumps(error_type(Parameter("top_k"), " is invalid")))
    assert type(error) is error_type
    assert (str(error), error.format_message(format_flag)) == ("`top_k` is invalid", "--top-k is invalid")
