"""End-to-end tests of the commands, each in a subprocess."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

from owlbench_server.rpc import serving
from tests.isolation import run_isolated
from tests.samples import PHOTOS, write_dataset, write_photos


@pytest.fixture
def model_flags(tiny_model, tiny_detector):
    tiny_detector.warm_up()
    return ["--model", tiny_model, "--precision", "float32"]


def get_imported_modules(*arguments):
    """Return the names in `sys.modules` when the command exits."""
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "from owlbench_cli.main import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return set(result.stderr.splitlines()[-1].split())


def test_detect_prints_json_and_writes_annotated_images(run_cli, model_flags, tiny_detector, tmp_path):
    flags = [
        "-p",
        "cat",
        "-p",
        "dog",
        "--threshold",
        0,
        "--top-k",
        4,
        "--nms",
        "none",
        "--template",
        "art of {}",
    ]
    result = run_cli("detect", PHOTOS[0], *flags, *model_flags, "--json", "--draw", tmp_path)
    [image] = json.loads(result.stdout)["images"]
    expected = tiny_detector.detect(
        PHOTOS[0], ["cat", "dog"], threshold=0, top_k=4, nms=None, templates="art of {}"
    )
    assert [detection["score"] for detection in image["detections"]] == pytest.approx(
        expected.scores, abs=1e-5
    )
    assert Image.open(tmp_path / PHOTOS[0].name).size == (image["width"], image["height"])


def test_detect_escapes_user_text_and_reports_unreadable_files(run_cli, model_flags, tmp_path):
    write_photos(tmp_path, 2)[0].write_bytes(b"")
    result = run_cli("detect", tmp_path, "-p", "[red]x\x1b[2J", "--threshold", 0, *model_flags)
    assert result.returncode == 2
    assert "[red]x\\x1b[2J" in result.stdout
    assert "000.png: it is empty" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["detect", "absent.jpg", "-p", "cat"], "absent.jpg"),
        (["detect", PHOTOS[0]], "either -p PROMPT"),
        (["detect", PHOTOS[0], "-p", " "], "blank"),
        (["detect", PHOTOS[0], "-v", "photo"], "lists no classes"),
        (["detect", PHOTOS[0], "-p", "cat", "--threshold", "nan"], "threshold must be"),
        (["detect", PHOTOS[0], "-p", "cat", "--class-thresholds", "0.5"], "CLASS=SCORE"),
        (["detect", PHOTOS[0], "-p", "cat", "--format", "coco"], "needs --out"),
        (["evaluate", "absent.json"], "absent.json"),
        (["evaluate", "absent.json", "-v", "phot"], "neither a file nor one of photo"),
    ],
    ids=range(9),
)
def test_invalid_input_exits_2_with_a_message(run_cli, arguments, message):
    result = run_cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_evaluate_prints_the_saved_report_and_cache_clear_keeps_user_files(
    run_cli, model_flags, tiny_detector, tmp_path
):
    cache_flags = ["--cache", tmp_path]
    dataset = write_dataset(tmp_path / "regions" / "mine", tiny_detector)
    result = run_cli(
        "evaluate",
        dataset,
        "-v",
        "photo",
        "-v",
        "bare",
        "--json",
        "--out",
        tmp_path / "out",
        *cache_flags,
        *model_flags,
    )
    assert json.loads(result.stdout) == json.loads((tmp_path / "out" / "report.json").read_text())
    lines = run_cli("cache", "list", *cache_flags).stdout.splitlines()
    assert "6" in next(line for line in lines if "regions" in line).split()
    assert run_cli("cache", "clear", "--all", *cache_flags).returncode == 0
    assert list((tmp_path / "regions").iterdir()) == [dataset.parent]
    assert not list((tmp_path / "prompts").iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_killed_detect_resumes(run_cli, model_flags, tmp_path, signal_number):
    image_paths = write_photos(tmp_path / "photos", 600, size=(16, 16))
    arguments = [
        "detect",
        tmp_path / "photos",
        "-p",
        "cat",
        "--out",
        tmp_path / "out",
        "--format",
        "coco",
        *model_flags,
    ]
    journal = tmp_path / "out" / "detections.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "owlbench_cli", *map(str, arguments)],
        stderr=subprocess.PIPE,
        # A background job ignores SIGINT, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") > 2):
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert not (tmp_path / "out" / "instances.json").exists()
    assert "Resuming" in run_cli(*arguments).stderr
    images = json.loads((tmp_path / "out" / "instances.json").read_text())["images"]
    assert [image["file_name"] for image in images] == [path.name for path in image_paths]


def test_help_and_remote_detect_import_no_model_library(tiny_detector):
    assert not get_imported_modules("--help") & {"numpy", "grpc", "torch"}
    with serving(tiny_detector) as address:
        assert not get_imported_modules("detect", PHOTOS[0], "-p", "cat", "--server", address) & {
            "torch",
            "numba",
        }


def test_cached_evaluate_imports_neither_transformers_nor_openvino(model_flags, tiny_detector, tmp_path):
    arguments = [
        "evaluate",
        write_dataset(tmp_path, tiny_detector),
        "--cache",
        tmp_path / "cache",
        *model_flags,
    ]
    assert "openvino" in get_imported_modules(*arguments)
    assert not get_imported_modules(*arguments) & {"transformers", "openvino"}


@pytest.mark.real_model
def test_with_the_model_cached_no_command_opens_a_connection(real_detector, tmp_path):
    """Trace each command in a loopback-only namespace, so that even a suppressed failure is detected."""
    if not shutil.which("strace") and os.environ.get("CI") != "true":
        pytest.skip("needs strace")
    real_detector.warm_up()
    demo_directory, model_flags = tmp_path / "tour", ["--precision", "float32"]
    labels = demo_directory / "data" / "instances.json"
    for command in (
        ["demo", "--out", demo_directory, *model_flags],  # serves, detects and evaluates
        ["detect", PHOTOS[0], "-p", "cat", *model_flags],
        ["tune", labels, "--words-only", "--out", tmp_path / "tuned.yaml", *model_flags],
        ["score", labels, demo_directory / "detections" / "photo.json"],
        ["cache", "list"],
    ):
        strace_command = [
            "strace",
            "--seccomp-bpf",
            "-f",
            "-e",
            "trace=connect,sendto,sendmmsg",
            "-o",
            tmp_path / "trace",
        ]
        result = run_isolated(*strace_command, sys.executable, "-m", "owlbench_cli", *command)
        assert result.returncode == 0, result.stderr
        socket_calls = [
            line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line
        ]
        demo_port = result.stdout.partition(" on 127.0.0.1:")[2].partition(" ")[0]
        assert [line for line in socket_calls if f"htons({demo_port})" not in line] == []
        assert bool(socket_calls) == (command[0] == "demo")
