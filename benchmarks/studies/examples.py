"""AP with example boxes against class names alone. Run `python -m benchmarks.studies.examples [SET...]`.

Examples are drawn at random from each set's `train` half, and scored on its `test` half. The exit status says
whether the targets were met. The first run encodes the images into the default cache.
"""

import statistics
import sys
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import DATA_DIRECTORY
from owlbench import Vocabulary
from owlbench.boxes import convert_xywh_to_xyxy
from owlbench.images import read_header
from owlbench.options import WHOLE_FRAME
from owlbench.vocabulary.example import Example
from owlbench_eval.datasets import Dataset, load_dataset, to_upright
from owlbench_eval.inference import DatasetRunner, convert_to_results
from owlbench_eval.metrics import match, summarize
from owlbench_eval.session import EncoderConfig, Session
from owlbench_server.examples import resolve_examples

DOMAIN_SETS = (
    *(f"domains/{name}" for name in ("aquarium", "cards", "potholes", "thermal")),
    "chess",
    "blood-cells",
)
COCO = "coco-500"
MIN_MEAN_AP = {1: 14.0, 5: 24.0}  # over DOMAIN_SETS, by boxes per class
MAX_AP_LOSS = 1.0
DRAW_COUNT = 3


def load_halves(name: str) -> tuple[Dataset, Dataset]:
    if name != COCO:
        return load_dataset(DATA_DIRECTORY / name / "train"), load_dataset(DATA_DIRECTORY / name / "test")
    dataset = load_dataset(DATA_DIRECTORY / name)
    return dataset.select_images(range(250)), dataset.select_images(range(250, 500))


def draw_examples(dataset: Dataset, class_index: int, count: int, seed: int) -> Iterator[Example]:
    truth = dataset.truth
    rows = np.flatnonzero((truth.classes == class_index) & ~truth.crowd)
    for row in np.random.default_rng([seed, class_index]).permutation(rows)[:count]:
        path, size = dataset.image_path(truth.images[row]), dataset.sizes[truth.images[row]]
        yield Example(
            path, to_upright(convert_xywh_to_xyxy(truth.boxes_xywh[[row]]), size, read_header(path))[0]
        )


def draw_vocabulary(dataset: Dataset, count: int, seed: int) -> Vocabulary:
    examples = {
        name: drawn
        for index, name in enumerate(dataset.class_names)
        if (drawn := list(draw_examples(dataset, index, count, seed)))
    }
    return Vocabulary(dataset.class_names, examples=examples)


def measure_set(name: str, session: Session) -> tuple[list[float], float]:
    """Return the AP × 100 of names and of each box count, and the longest resolution in seconds."""
    train, test = load_halves(name)
    vocabularies, seconds = [Vocabulary(train.class_names)], []
    for count in MIN_MEAN_AP:
        for seed in range(DRAW_COUNT):
            vocabulary, start = draw_vocabulary(train, count, seed), time.perf_counter()
            vocabularies.append(resolve_examples(vocabulary, session.cache))
            seconds.append(time.perf_counter() - start)
    runner = DatasetRunner.from_dataset(session, test, WHOLE_FRAME)
    runs = runner.predict([vocabulary.resolve(test.class_names) for vocabulary in vocabularies])
    aps = [100 * summarize(match(test, convert_to_results(run))).metrics["AP"] for run in runs]
    return [aps[0], *np.reshape(aps[1:], (-1, DRAW_COUNT)).mean(1)], max(seconds)


def main(names: list[str]) -> int:
    print("| Set | Names | 1 box a class | 5 boxes | Longest resolution |\n| --- | --- | --- | --- | --- |")
    rows = {}
    with Session(EncoderConfig()) as session:
        for name in names or (*DOMAIN_SETS, COCO):
            rows[name], seconds = measure_set(name, session)
            print(
                f"| {name} | {' | '.join(f'{ap:.1f}' for ap in rows[name])} | {seconds:.2f} s |", flush=True
            )
    passed = all(min(aps[1:]) >= aps[0] - MAX_AP_LOSS for aps in rows.values())
    if rows.keys() >= set(DOMAIN_SETS):
        means = [statistics.mean(column) for column in zip(*map(rows.get, DOMAIN_SETS), strict=True)]
        print(f"| Mean of the six | {' | '.join(f'{ap:.1f}' for ap in means)} | |")
        passed &= all(ap >= target for ap, target in zip(means[1:], MIN_MEAN_AP.values(), strict=True))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
