"""Chart geometry for report.html, and the data for its script."""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, product, zip_longest

import numpy as np

from owlbench._internal.text import format_list
from owlbench_eval.report.render.formatting import format_points, format_score
from owlbench_eval.report.schema import (
    ClassDifference,
    ClassReport,
    Difference,
    Interval,
    MetricValue,
    RunReport,
)

_MAX_MATRIX_CLASSES = 12
_MAX_PROMPTS = 21  # per class; report.json has all


@dataclass(frozen=True)
class Axis:
    """A horizontal scale of fractions that includes 0, and ends on round numbers."""

    first: int  # in steps
    last: int
    step: float

    @classmethod
    def from_values(cls, values: Iterable[MetricValue]) -> Axis:
        defined = [0.0, *(value for value in values if value is not None)]
        min_step = max(max(defined) - min(defined), 0.004) / 4
        step = next(s for s in (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5) if s >= min_step)
        first = math.floor(min(defined) / step)
        return cls(first, max(math.ceil(max(defined) / step), first + 1), step)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [
            (self.to_percent(n * self.step), f"{n * self.step * 100:g}")
            for n in range(self.first, self.last + 1)
        ]

    def to_percent(self, value: float) -> float:
        """Return the offset of `value` from the left end, in percent, clamped to [0, 100]."""
        fraction = (value / self.step - self.first) / (self.last - self.first)
        return round(min(max(fraction, 0), 1) * 100, 2)


def make_ap_axis(runs: Sequence[RunReport], metric_names: Iterable[str]) -> Axis:
    values: list[MetricValue] = []
    for name, run in product(metric_names, runs):
        values += run.metrics.get(name, run.weighted_AP), run.intervals.get(name, Interval()).high
    return Axis.from_values(values)


def make_difference_axis(entries: Iterable[Difference]) -> Axis:
    """Return an axis for `entries`. Rare classes' intervals are excluded, since they would dominate it."""
    values: list[MetricValue] = []
    for entry in entries:
        is_rare = isinstance(entry, ClassDifference) and entry.is_rare
        values += [entry.delta] if is_rare else [entry.delta, entry.low, entry.high]
    return Axis.from_values(values)


@dataclass(frozen=True)
class ConfusionMatrix:
    """A confusion matrix restricted to the classes with the most misclassifications."""

    names: list[str]
    rows: list[list[int]]  # rows: `names`, no class; columns: `names`, other classes, no class


def make_confusion_matrix(run: RunReport) -> ConfusionMatrix:
    confused = (name for cell in run.misclassifications for name in (cell.labelled, cell.detected) if name)
    by_frequency = (
        entry.name for entry in sorted(run.classes, key=lambda entry: -entry.objects) if entry.objects
    )
    names = list(dict.fromkeys(chain(confused, by_frequency)))[:_MAX_MATRIX_CLASSES]
    columns = {name: index for index, name in enumerate([*names, "", None])}
    counts = Counter[tuple[str | None, int]]()
    for cell in run.confusions:
        counts[cell.labelled, columns.get(cell.detected, len(names))] += cell.count
    return ConfusionMatrix(
        names, [[counts[name, index] for index in columns.values()] for name in [*names, None]]
    )


def format_curve_points(curve: Sequence[float]) -> str:
    """Return the SVG polyline points of `curve` in a 100 × 100 view box, with y pointing down."""
    return " ".join(f"{x},{100 - precision * 100:.1f}" for x, precision in enumerate(curve))


def format_prompts(entries: Sequence[ClassReport]) -> str:
    """Return one class's distinct prompts, interleaved over the runs in `entries`."""
    texts = chain.from_iterable(zip_longest(*(entry.prompts for entry in entries)))
    return format_list(dict.fromkeys(filter(None, texts)), _MAX_PROMPTS, " · ")


def serialize_class_details(entries: Sequence[ClassReport]) -> list[list[str]]:
    """Return a row per run: the class's curve (base64, one byte per point), metrics and prompts."""
    return [
        [
            base64.b64encode((np.array(entry.curve) * 255).round().astype(np.uint8).tobytes()).decode(),
            format_score(entry.threshold),
            *map(format_points, (entry.precision, entry.recall, entry.F1, entry.best_F1)),
            format_score(entry.best_threshold),
            format_list(entry.prompts, _MAX_PROMPTS, " · "),
        ]
        for entry in entries
    ]
