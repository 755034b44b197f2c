"""Input above each limit is rejected by a process with low memory and CPU time limits."""

import resource

import pytest

from tests.samples import PHOTOS, make_png_with_header_size


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)  # torch alone maps about half of this
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("limits")
    for name in ("terabyte.jpg", "terabyte.yaml"):
        with (input_directory / name).open("wb") as file:
            file.truncate(2**40)
    (input_directory / "bomb.png").write_bytes(make_png_with_header_size(60_000, 60_000))
    names = ", ".join(f"c{index}" for index in range(7_000))
    templates = ", ".join(["'a {}'"] * 7_000)
    (input_directory / "product.yaml").write_text(f"classes: [{names}]\ntemplates: [{templates}]")
    return input_directory


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["terabyte.jpg", "-p", "cat"], "limit of 64 MiB"),
        (["/dev/zero", "-p", "cat"], "limit of 64 MiB"),
        (["bomb.png", "-p", "cat"], "limit of 120 megapixels"),
        ([PHOTOS[0], "-v", "terabyte.yaml"], "limit of 32 MiB"),
        ([PHOTOS[0], "-v", "product.yaml"], "49,000,000 texts"),
        ([PHOTOS[0], "-p", "cat " * 20_000], "limit of 1,000"),
        ([PHOTOS[0], "-p", "cat " * 200], "204 tokens"),
        ([PHOTOS[0], "-p", "cat", "--tiles", "1000x1000"], "at most 64 tiles"),
        ([PHOTOS[0], "-p", "cat", "--top-k", 10**9], "from 1 to 50,000"),
    ],
    ids=range(9),
)
def test_input_above_a_limit_is_rejected_within_the_resource_limits(
    run_cli, tiny_detector, tiny_model, input_directory, arguments, message
):
    tiny_detector.warm_up()
    model_flags = ["--model", tiny_model, "--precision", "float32", "--device", "cpu"]
    result = run_cli("detect", *arguments, *model_flags, cwd=input_directory, preexec_fn=set_resource_limits)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr
