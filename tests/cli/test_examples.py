"""Example boxes in `detect`, `evaluate` and `tune`, in process and on the tiny model."""

import json
import shutil
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from owlbench import Example, InvalidInputError, Vocabulary
from owlbench_cli.example_flags import parse_examples
from owlbench_cli.main import build_app
from owlbench_eval import evaluate, tune
from owlbench_eval.session import EncoderConfig
from owlbench_server.rpc import serving
from tests.samples import write_dataset, write_photos

BOX = (20, 10, 90, 80)


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", 3)


@pytest.fixture
def run_detect(tiny_detector, monkeypatch):
    """A function that runs `detect --json`, and returns each image's labels and scores."""
    open_model = EncoderConfig.open_model
    monkeypatch.setattr(
        EncoderConfig,
        "open_model",
        lambda self: open_model(self) if self.server else nullcontext(tiny_detector),
    )

    def run_command(*arguments):
        result = CliRunner().invoke(
            build_app(("detect",)), ["detect", *map(str, arguments), "--json"], catch_exceptions=False
        )
        images = json.loads(result.stdout)["images"]
        return [[(entry["label"], entry["score"]) for entry in image["detections"]] for image in images]

    return run_command


def format_example(name, path, box=BOX):
    return f"{name}={path}:{','.join(map(str, box))}"


@pytest.mark.parametrize(
    ("name", "file_name"), [("cat", "a=1,2:3.png"), ("x=y: z", "a.png"), ("=1", "b=c.png")]
)
def test_names_and_paths_may_contain_the_separators(photos, name, file_name):
    path = photos[0].rename(photos[0].with_name(file_name))
    text = format_example(name, path)
    assert parse_examples([text], [], []) == {name: [Example(path, BOX)]}
    assert parse_examples([], [text], [name.upper()]) == {name.upper(): [Example(path, BOX, negative=True)]}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{}:1,2,30,40", "must be CLASS=IMAGE:LEFT"),
        ("cat={}", "must be CLASS=IMAGE:LEFT"),
        ("={}:1,2,30,40", "must be CLASS=IMAGE:LEFT"),
        ("cat={}:1,2,30", "not four numbers"),
        ("cat={}:1,2,300,40", "not inside its 120 × 90"),
        ("cat={}x:1,2,30,40", r"000\.pngx"),
    ],
)
def test_an_invalid_example_is_refused(photos, template, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_examples([template.format(photos[0])], [], [])


def test_a_negative_of_an_unknown_class_is_refused(photos):
    with pytest.raises(InvalidInputError, match=r"'cta' \(nearest: 'cat'\)"):
        parse_examples([], [format_example("cta", photos[0])], ["cat"])


def test_flags_equal_the_python_api_locally_from_the_cache_and_on_a_server(
    run_detect, photos, tiny_detector, tmp_path
):
    examples = {"cat": [Example(photos[1], BOX, negative=True)], "part": [Example(photos[0], BOX)]}
    expected = tiny_detector.detect(
        photos[2], ["cat"], examples=examples, tiles="2x1", threshold=0, top_k=200
    )
    assert set(expected.labels) == {"cat", "part"}
    flags = ["-e", format_example("part", photos[0]), "--negative", format_example("cat", photos[1])]
    flags += ["--tiles", "2x1", "--threshold", 0, "--top-k", 200]
    with serving(tiny_detector, vocabularies=[Vocabulary(["cat"], name="pets")]) as address:
        for variant in ["-p", "cat"], ["-p", "cat", "--cache", tmp_path], ["-v", "pets", "--server", address]:
            [detections] = run_detect(photos[2], *flags, *variant)
            assert [label for label, _ in detections] == expected.labels
            assert [score for _, score in detections] == pytest.approx(expected.scores, abs=1e-4)


def test_the_saved_vocabulary_needs_no_example_image(run_detect, photos, tmp_path):
    flags = ["-e", format_example("part", photos[0]), "--threshold", 0.02, "--top-k", 5]
    with pytest.raises(InvalidInputError, match=r"must name a \.yaml file"):
        run_detect(photos[1], *flags, "--save-vocabulary", photos[0], "--overwrite")
    expected = run_detect(photos[1], *flags, "--save-vocabulary", tmp_path / "parts.yaml")
    photos[0].unlink()
    assert len(expected[0]) == 5
    assert run_detect(photos[1], "-v", tmp_path / "parts.yaml") == expected
    assert Vocabulary.load(tmp_path / "parts.yaml").name == "parts"
    with pytest.raises(InvalidInputError, match="would replace its input"):
        run_detect(photos[1], "-v", tmp_path / "parts.yaml", "--save-vocabulary", tmp_path / "parts.yaml")


def test_a_run_resumes_only_with_the_same_examples(run_detect, photos, tmp_path):
    flags = [photos[1], "--out", tmp_path / "out", "--top", 1, "-e"]
    first = run_detect(*flags, format_example("part", photos[0]))
    assert run_detect(*flags, format_example("part", shutil.copy(photos[0], tmp_path))) == first
    assert not (tmp_path / "out" / "previous").exists()
    assert run_detect(*flags, format_example("part", photos[2])) != first
    assert (tmp_path / "out" / "previous" / "1" / "detections.jsonl").exists()


@pytest.fixture
def dataset(tiny_detector, tmp_path):
    """A data set, and beside it `boxes.yaml`, whose example image is a copy of the first of its images."""
    path = write_dataset(tmp_path, tiny_detector)
    shutil.copy(tmp_path / "images" / "000.png", tmp_path / "example.png")
    (tmp_path / "boxes.yaml").write_text(
        f"examples:\n  Cat:\n    - {{image: example.png, box: {list(BOX)}}}\n"
    )
    return path


def test_evaluate_reports_the_leak_and_saves_a_self_contained_file(dataset, tiny_detector, tmp_path):
    report = evaluate(dataset, "photo", tmp_path / "boxes.yaml", model=tiny_detector, out=tmp_path / "out")
    assert any("'boxes' was fitted on 1 of these 6" in notice for notice in report.notices)
    assert report.runs[1].metrics != report.runs[0].metrics
    expected = tiny_detector.resolve_examples(tmp_path / "boxes.yaml").learned
    (tmp_path / "example.png").unlink()
    saved = Vocabulary.load(tmp_path / "out" / "vocabularies" / "boxes.yaml")
    assert saved.learned.vectors == pytest.approx(expected.vectors, abs=1e-4)
    assert evaluate(dataset, saved, model=tiny_detector).runs[0].metrics == report.runs[1].metrics


def test_tune_starts_from_examples_and_protects_their_images(dataset, tiny_detector, tmp_path):
    options = {"model": tiny_detector, "effort": "quick", "holdout": 0.5, "overwrite": True}
    with pytest.raises(InvalidInputError, match="would replace its input"):
        tune(dataset, tmp_path / "boxes.yaml", out=tmp_path / "example.png", **options)
    report = tune(dataset, tmp_path / "boxes.yaml", out=tmp_path / "tuned.yaml", **options)
    is_leak_reported = any("NOT A HELD-OUT FIGURE" in notice for notice in report.notices)
    assert is_leak_reported == ("000.png" in report.tuning["held_out"])
    tuned = Vocabulary.load(tmp_path / "tuned.yaml")
    assert not tuned.examples
    assert set(tiny_detector.resolve_examples(tmp_path / "boxes.yaml").fitted_on) < set(tuned.fitted_on)
