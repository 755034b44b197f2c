import numpy as np
import pytest

from owlbench import Vocabulary
from owlbench_eval.report import AnalysisOptions, Run, build_report
from tests.evaluation.metrics.scenes import make_dataset, make_noisy_results


@pytest.fixture(scope="session")
def make_labelled_dataset():
    """Return a factory of data sets with 40 images. The fourth class is in 3 images, the fifth in none."""

    def make_named_dataset(names=("cat", "dog", "bird", "yak", "unicorn")):
        sides = np.random.default_rng(0).uniform(15, 140, (40, 4))
        rows = [
            (i, c, 50 * c, 40 * c, sides[i, c], sides[i, c]) for i in range(40) for c in range(3 + (i < 3))
        ]
        return make_dataset(rows, 40, names)

    return make_named_dataset


@pytest.fixture(scope="session")
def report(make_labelled_dataset):
    """Return a report on a baseline, a worse run, and a copy of the baseline without a vocabulary."""
    dataset = make_labelled_dataset()
    good, bad = (
        make_noisy_results(dataset, 0, box_noise=0.03, miss_rate=0),
        make_noisy_results(dataset, 1, box_noise=0.2),
    )
    synonyms = Vocabulary(
        {"dog": ["dog", "puppy"]}, background="wall", options={"class_thresholds": {"cat": 0.6}}
    )
    runs = [
        Run("good", good, Vocabulary.load("photo").resolve(dataset.class_names)),
        Run("bad", bad, synonyms.resolve(dataset.class_names)),
        Run("same", good),
    ]
    return build_report(
        dataset, runs, AnalysisOptions(), {"model": "owl", "versions": {"torch": "2"}}, ["Example notice."]
    )
