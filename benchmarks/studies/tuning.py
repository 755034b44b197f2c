"""Held-out AP gains of `tune` with `effort="quick"`. Run `python -m benchmarks.studies.tuning [STUDY...]`.

The studies are `domains`, `coco`, `few`, `everyday` and `words`. Each prints rows of a table, and the exit
status says whether all met their targets. The first run encodes the images into the default cache.
"""

import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import DATA_DIRECTORY
from owlbench import Vocabulary
from owlbench_eval import Report, tune

COCO = DATA_DIRECTORY / "coco-500"

StudyRow = tuple[str, str, bool]  # the description, the outcome, and whether it meets the target


def study_domains(temporary_directory: Path) -> Iterator[StudyRow]:
    for name, min_ap in ("chess", 0.57), ("blood-cells", 0.35):
        report = tune(
            DATA_DIRECTORY / name / "train",
            holdout=DATA_DIRECTORY / name / "test",
            out=temporary_directory / "tuned.yaml",
            effort="quick",
        )
        yield (
            f"{name}, at least {min_ap}",
            _format_outcome(report),
            (report.runs[1].metrics["AP"] or 0) >= min_ap,
        )


def study_coco(temporary_directory: Path) -> Iterator[StudyRow]:
    gains = []
    for seed in range(5):
        report = tune(COCO, holdout=0.5, seed=seed, out=temporary_directory / "tuned.yaml", effort="quick")
        gains.append(_get_ap_gain(report))
        yield (
            f"coco-500 in half, seed {seed}, no loss beyond 0.003",
            _format_outcome(report),
            gains[-1] >= -0.003,
        )
    yield "their mean gain, at least 0.01", f"{statistics.mean(gains):+.4f}", statistics.mean(gains) >= 0.01


def study_few_images(temporary_directory: Path) -> Iterator[StudyRow]:
    for name in "chess", "blood-cells":
        for seed in range(3):
            directory = DATA_DIRECTORY / name
            report = tune(
                directory / "train",
                limit=5,
                seed=seed,
                holdout=directory / "test",
                out=temporary_directory / "tuned.yaml",
                effort="quick",
            )
            yield (
                f"{name}, 5 images, seed {seed}, no loss",
                _format_outcome(report),
                _get_ap_gain(report) >= 0,
            )


def study_common_objects(temporary_directory: Path) -> Iterator[StudyRow]:
    """Tune on few images of classes that the model already detects well, where overfitting is most likely."""
    voc, out = DATA_DIRECTORY / "three-formats", temporary_directory / "tuned.yaml"
    for seed in range(2):
        report = tune(voc / "coco", images=voc / "images", holdout=0.5, seed=seed, out=out, effort="quick")
        yield f"three-formats in half, seed {seed}, not worse", _format_outcome(report), _is_not_worse(report)
    for fraction in 0.99, 0.94:
        for seed in range(2):
            report = tune(COCO, holdout=fraction, seed=seed, out=out, effort="quick")
            yield (
                f"coco-500, {fraction:.0%} held out, seed {seed}, not worse",
                _format_outcome(report),
                _is_not_worse(report),
            )


def study_prompts(temporary_directory: Path) -> Iterator[StudyRow]:
    out, synonyms = temporary_directory / "words.yaml", _load_lvis_synonyms()
    shared_options: dict[str, Any] = {"holdout": 0.5, "words_only": True, "out": out}
    report = tune(COCO, candidates=synonyms, **shared_options)
    yield (
        "coco-500, LVIS synonyms, no loss beyond 0.003",
        _format_outcome(report),
        _get_ap_gain(report) >= -0.003,
    )
    report = tune(COCO, "bare", **shared_options)
    yield "coco-500, from bare names, a gain", _format_outcome(report), report.comparisons[0].call == "better"
    report = tune(COCO, Vocabulary({"car": "shadow"}), candidates={"car": ["wheel", "car"]}, **shared_options)
    chosen = Vocabulary.load(out).classes["car"]
    yield "coco-500, car prompted as shadow, corrected", _format_outcome(report), chosen == ("car",)
    pieces = {
        f"{side}-{piece}": [f"{side} chess {piece}", f"{side} chess piece", "chess piece"]
        for side in ("black", "white")
        for piece in ("bishop", "king", "knight", "pawn", "queen", "rook")
    }
    for source, candidates in (
        (COCO / "instances.json", synonyms),
        (DATA_DIRECTORY / "chess/train/_annotations.coco.json", pieces),
    ):
        for seed in range(3):
            images = source.parent / "images" if source.parent == COCO else source.parent
            shuffled = _write_shuffled_labels(source, temporary_directory, seed)
            report = tune(shuffled, images=images, candidates=candidates, seed=seed, **shared_options)
            is_stage_kept = bool(report.tuning and report.tuning["stages"][1]["kept"])
            yield (
                f"{source.relative_to(DATA_DIRECTORY).parts[0]}, classes shuffled, seed {seed}, no change",
                _format_outcome(report),
                not is_stage_kept,
            )


def _load_lvis_synonyms() -> dict[str, list[str]]:
    directory = DATA_DIRECTORY / "lvis-names"
    by_synset = {
        entry["synset"]: entry["synonyms"]
        for entry in json.loads((directory / "lvis_v1_train_cat_info.json").read_text())
    }
    synsets = json.loads((directory / "coco_to_synset.json").read_text())
    names = {
        entry["id"]: entry["name"]
        for entry in json.loads((COCO / "instances.json").read_text())["categories"]
    }
    return {
        names[entry["coco_cat_id"]]: [text.replace("_", " ") for text in by_synset.get(entry["synset"], [])]
        for entry in synsets.values()
    }


def _write_shuffled_labels(source: Path, temporary_directory: Path, seed: int) -> Path:
    content = json.loads(source.read_text())
    classes = [box["category_id"] for box in content["annotations"]]
    random.Random(seed).shuffle(classes)
    for box, class_id in zip(content["annotations"], classes, strict=True):
        box["category_id"] = class_id
    (temporary_directory / "shuffled.json").write_text(json.dumps(content))
    return temporary_directory / "shuffled.json"


def _get_ap_gain(report: Report) -> float:
    return report.comparisons[0].AP.delta or 0


def _is_not_worse(report: Report) -> bool:
    return report.comparisons[0].call != "worse"


def _format_outcome(report: Report) -> str:
    before, after = (run.metrics["AP"] for run in report.runs)
    change, stages = report.comparisons[0].AP, report.tuning["stages"][1:] if report.tuning else []
    kept = ", ".join(f"{stage['name']} ({stage['setting']})" for stage in stages if stage["kept"])
    return f"{before:.3f} to {after:.3f} ({change.low:+.3f} to {change.high:+.3f}); kept {kept or 'nothing'}"


STUDIES: dict[str, Callable[[Path], Iterator[StudyRow]]] = {
    "domains": study_domains,
    "coco": study_coco,
    "few": study_few_images,
    "everyday": study_common_objects,
    "words": study_prompts,
}


def main(names: list[str]) -> int:
    failure_count = 0
    print("| Study and target | Held-out AP (95% interval of the change) | Met |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in names or STUDIES:
            for description, outcome, passed in STUDIES[name](Path(temporary_directory)):
                print(f"| {description} | {outcome} | {'yes' if passed else 'NO'} |", flush=True)
                failure_count += not passed
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
