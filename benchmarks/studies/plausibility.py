"""How often the plausibility check refuses results that are right, and corrects those that are misread.

Run: python -m benchmarks.studies.plausibility [TRIALS]
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness import DATA_DIRECTORY
from owlbench.boxes import convert_xywh_to_xyxy, convert_xyxy_to_cxcywh
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import Dataset, GroundTruth, Results, load_dataset, read_results
from owlbench_eval.datasets.results.loading import bind_results
from owlbench_eval.datasets.results.reading import Reading
from owlbench_eval.datasets.results.table import ResultsTable

IMAGE_SIDE = 640
SCENES = {  # images, classes, mean boxes per image, median box side
    "3 images, 3 classes": (3, 3, 2, 100),
    "10 images, 2 classes": (10, 2, 2, 100),
    "100 images, 1 large object": (100, 5, 1, 400),
    "200 images, 80 classes": (200, 80, 7, 60),
    "200 images, 1,000 classes": (200, 1_000, 10, 50),
    "20 crowded images, 1 class": (20, 1, 150, 30),
}
DETECTORS = {  # recall, box noise as a share of the size, share of random classes, false boxes per object
    "good": (0.9, 0.04, 0.05, 1),
    "noisy": (0.6, 0.12, 0.3, 3),
    "poor": (0.3, 0.3, 0.6, 5),
    "random classes": (0.9, 0.04, 1, 1),
    "random boxes": (0, 0, 1, 10),
}
Case = tuple[Dataset, ResultsTable]


def generate_dataset(
    rng: np.random.Generator, image_count: int, class_count: int, density: int, side: int
) -> Dataset:
    images = np.arange(image_count, dtype=np.int32).repeat(1 + rng.poisson(density - 1, image_count))
    boxes, flags = _generate_boxes(rng, len(images), side), np.zeros(len(images), bool)
    truth = GroundTruth(
        images, _draw_classes(rng, class_count, len(images)), boxes, boxes[:, 2] * boxes[:, 3], flags, flags
    )
    image_ids, class_ids = tuple(range(1, image_count + 1)), tuple(range(1, class_count + 1))
    file_names, class_names = (
        tuple(f"p{i}.jpg" for i in image_ids),
        tuple(f"c{rank}" for rank in rng.permutation(class_count)),
    )
    sizes = np.full((image_count, 2), IMAGE_SIDE)
    return Dataset("labels", "coco", "", image_ids, file_names, None, sizes, class_ids, class_names, truth)


def simulate_detector(
    rng: np.random.Generator, dataset: Dataset, recall: float, noise: float, confusion: float, false_rate: int
) -> Results:
    truth, class_count = dataset.truth, len(dataset.class_ids)
    found = truth.select_rows(rng.random(len(truth.images)) < recall)
    count, false_count = len(found.images), false_rate * len(truth.images)
    errors, sides = rng.normal(0, noise, (count, 4)), found.boxes_xywh[:, 2:]
    boxes = np.hstack([found.boxes_xywh[:, :2] + errors[:, :2] * sides, sides * np.exp(errors[:, 2:])])
    classes = np.where(rng.random(count) < confusion, _draw_classes(rng, class_count, count), found.classes)
    return Results(
        np.append(found.images, rng.integers(len(dataset.image_ids), size=false_count, dtype=np.int32)),
        np.append(classes, _draw_classes(rng, class_count, false_count)),
        np.vstack([boxes, _generate_boxes(rng, false_count, np.median(truth.boxes_xywh[:, 2:]))]),
        np.append(rng.uniform(0.2, 1, count), rng.uniform(0, 0.6, false_count)),
    )


def build_table(dataset: Dataset, results: Results) -> ResultsTable:
    (images, image_codes), (classes, class_codes) = (
        np.unique(each, return_inverse=True) for each in (results.images, results.classes)
    )
    image_keys, class_keys = [dataset.image_ids[i] for i in images], [dataset.class_ids[i] for i in classes]
    return ResultsTable(
        "results", image_keys, class_keys, image_codes, class_codes, results.boxes_xywh, results.scores
    )


def _draw_classes(rng: np.random.Generator, class_count: int, count: int) -> np.ndarray:
    weights = 1 / np.arange(1, class_count + 1)
    return rng.choice(class_count, count, p=weights / weights.sum()).astype(np.int32)


def _generate_boxes(rng: np.random.Generator, count: int, side: float) -> np.ndarray:
    sides = (side * np.exp(rng.normal(0, 0.3, (count, 2)))).clip(2, IMAGE_SIDE)
    return np.hstack([rng.random((count, 2)) * (IMAGE_SIDE - sides), sides])


def _use_corner_labels(dataset: Dataset, table: ResultsTable) -> Case:
    return replace(
        dataset, truth=replace(dataset.truth, boxes_xywh=convert_xywh_to_xyxy(dataset.truth.boxes_xywh))
    ), table


def _change_table(
    **changes: Callable[[Dataset, ResultsTable], object],
) -> Callable[[Dataset, ResultsTable], Case]:
    return lambda dataset, table: (
        dataset,
        replace(table, **{key: change(dataset, table) for key, change in changes.items()}),
    )


FAULTS = {
    "corners": _change_table(boxes=lambda _, table: convert_xywh_to_xyxy(table.boxes)),
    "centres": _change_table(
        boxes=lambda _, table: convert_xyxy_to_cxcywh(convert_xywh_to_xyxy(table.boxes))
    ),
    "fractions": _change_table(boxes=lambda dataset, table: table.boxes / dataset.sizes.max()),
    "class + 1": _change_table(class_keys=lambda _, table: [key + 1 for key in table.class_keys]),
    "image + 1": _change_table(image_keys=lambda _, table: [key + 1 for key in table.image_keys]),
    "label corners": _use_corner_labels,
}


def is_refused(dataset: Dataset, table: ResultsTable, *, with_option: bool = False) -> bool:
    """Return whether `table` is refused; `with_option`, whether the message also names another reading."""
    try:
        bind_results(table, dataset, Reading())
    except InvalidInputError as error:
        return not with_option or "likely cause" in str(error)
    return False


def _iter_cases(rng: np.random.Generator) -> Iterator[tuple[str, str, Dataset, Results]]:
    for scene, shape in SCENES.items():
        dataset = generate_dataset(rng, *shape)
        for detector, skill in DETECTORS.items():
            yield scene, detector, dataset, simulate_detector(rng, dataset, *skill)


def _print_table(columns: list[str], rows: list[str], counts: Counter, totals: Counter) -> None:
    print("| |", " | ".join(columns), "|")
    for row in rows:
        print(
            "|", row, "|", " | ".join(f"{counts[row, each] / totals[row, each]:.1%}" for each in columns), "|"
        )


def main(trial_count: int) -> None:
    rng, counts, totals = np.random.default_rng(0), Counter(), Counter()

    def record_outcome(row: str, column: str, outcome: bool) -> None:
        counts[row, column] += outcome
        totals[row, column] += 1

    for trial in range(trial_count):
        for scene, detector, dataset, results in _iter_cases(rng):
            table = build_table(dataset, results)
            record_outcome(scene, detector, is_refused(dataset, table))
            if detector in ("good", "noisy") and trial % 4 == 0:
                for fault, apply_fault in FAULTS.items():
                    record_outcome(
                        f"{scene}, {detector}",
                        fault,
                        is_refused(*apply_fault(dataset, table), with_option=True),
                    )
    print("Right as written, but refused:")
    _print_table(list(DETECTORS), list(SCENES), counts, totals)
    print("Misread, and refused with another reading:")
    _print_table(
        list(FAULTS), [f"{scene}, {each}" for scene in SCENES for each in ("good", "noisy")], counts, totals
    )

    directory = DATA_DIRECTORY / "coco-api-results"
    dataset = load_dataset(directory / "instances_val2014_100.json", need_images=False)
    table = build_table(
        dataset, read_results(directory / "instances_val2014_fakebbox100_results.json", dataset)
    )
    outcomes = {
        fault: is_refused(*apply_fault(dataset, table), with_option=True)
        for fault, apply_fault in FAULTS.items()
    }
    print("The COCO API's sample results are refused: as written", is_refused(dataset, table), outcomes)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
