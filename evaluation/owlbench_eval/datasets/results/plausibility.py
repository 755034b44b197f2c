"""Comparison of a reading with its likely alternatives, on a sample of the labelled boxes.

A reading's fit gives each sampled box the best overlap with a detection of its class, scaled from 0 at IoU
0.45 to 1 at 0.95: about COCO's average recall. A poor detector fits poorly under every reading.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from owlbench_eval.datasets.ids import UNKNOWN
from owlbench_eval.datasets.results.box_formats import Boxes, list_possible_formats, restore_label_values
from owlbench_eval.datasets.results.keys import CLASS_SCHEMES, IMAGE_SCHEMES, OFFSETS, KeyMap
from owlbench_eval.datasets.results.reading import AUTO, Binding, Reading

_SAMPLE_BOX_COUNT = 600
_MAX_BOXES_PER_IMAGE = 50
_ROWS_PER_BOX = 3  # the best-scoring detections that are compared
_MIN_ROW_COUNT, _MAX_ROW_COUNT = 100, 4_000
_CHANGE_DISCOUNT = 0.9  # of two readings that fit alike, the one with fewer changes is named
# An alternative fits far better if it is several times as good, even on a few boxes ...
_DECISIVE_RATIO = 2
_MIN_GOOD_SHARE, _MIN_FAIR_SHARE = 0.5, 0.1  # of the capacity; a fair fit needs twice the ratio
_MIN_BOX_GAIN, _MIN_ID_GAIN = 1.2, 2.2  # in boxes: a wrong id fits by chance more often than a wrong format
# ... or if it is clearly better, and consistently so over many.
_MIN_SHARE, _MIN_RATIO, _MIN_Z = 0.03, 1.2, 3.3
_MIN_CLASS_ACCURACY = 0.5  # of an alternative numbering; a poor classifier's errors are systematic too


@dataclass(frozen=True, eq=False)
class Fit:
    reading: Reading
    qualities: NDArray[np.float64]  # (S,) from 0 to 1, for each sampled box
    any_class_total: float  # their sum if the classes are ignored
    capacity: float  # the highest total that this many detections could reach

    @property
    def total(self) -> float:
        return float(self.qualities.sum())


class FitSample:
    """S labelled boxes of some images, and the fit of each candidate reading on them."""

    def __init__(self, binding: Binding, literal: Reading, requested: Reading) -> None:
        """Measure `literal`, and every alternative in the fields that `requested` leaves `auto`."""
        self._binding, self._literal, self._requested = binding, literal, requested
        self._image_maps = self._list_maps("image_ids", IMAGE_SCHEMES)
        self._class_maps = self._list_maps("class_ids", CLASS_SCHEMES)
        self._sample_boxes()
        self.literal, *self.alternatives = self._measure_fits()

    def get_best_alternative(self, changed_field: str | None = None) -> Fit | None:
        """Return the best alternative. With `changed_field`, the best of those that change that field."""
        fits = [
            fit
            for fit in self.alternatives
            if not changed_field or changed_field in self._literal.list_changes(fit.reading)
        ]
        return max(fits, key=self._get_discounted_total, default=None)

    def find_far_better_fit(self) -> Fit | None:
        fits = list(filter(self.is_far_better, self.alternatives))
        if any(fit.reading.box_format != self._literal.box_format for fit in fits):
            # Misreading the labels as the results are misread fits too, and better if it enlarges both.
            fits = [fit for fit in fits if fit.reading.label_box_format == self._literal.label_box_format]
        return max(fits, key=self._get_discounted_total, default=None)

    def is_far_better(self, fit: Fit) -> bool:
        total, literal_total = fit.total, self.literal.total
        if total <= max(_MIN_RATIO * literal_total, _MIN_SHARE * fit.capacity):
            return False
        changes, gains = self._literal.list_changes(fit.reading), fit.qualities - self.literal.qualities
        if "class_ids" in changes:
            if total < _MIN_CLASS_ACCURACY * fit.any_class_total:
                return False
            # A detector's errors on one image's boxes of a class are correlated.
            gains = np.bincount(self._clusters, gains)
        min_gain = _MIN_ID_GAIN if {"class_ids", "image_ids"} & set(changes) else _MIN_BOX_GAIN
        is_decisive = total >= max(_MIN_GOOD_SHARE * fit.capacity, _DECISIVE_RATIO * literal_total) or (
            "class_ids" not in changes
            and total >= max(_MIN_FAIR_SHARE * fit.capacity, 2 * _DECISIVE_RATIO * literal_total)
        )
        return bool(
            (is_decisive and gains.sum() >= min_gain) or gains.sum() >= _MIN_Z * np.linalg.norm(gains)
        )

    def _get_discounted_total(self, fit: Fit) -> float:
        return (fit.total + 1e-9) * _CHANGE_DISCOUNT ** len(self._literal.list_changes(fit.reading))

    def _list_maps(self, field: str, schemes: Iterable[str]) -> dict[str, KeyMap]:
        """Return the distinct key maps that leave no key unknown, by scheme. The literal one is first."""
        map_keys = self._binding.map_images if field == "image_ids" else self._binding.map_classes
        literal = getattr(self._literal, field)
        maps = {literal: map_keys(literal)}
        for scheme in schemes if getattr(self._requested, field) == AUTO else ():
            key_map = map_keys(scheme)
            # A shift moves the first or last image of a sequence out of the labels.
            tolerance = max(1, len(key_map) // 4) if field == "image_ids" and scheme in OFFSETS else 0
            is_new = not any(np.array_equal(key_map, other) for other in maps.values())
            if is_new and (key_map == UNKNOWN).sum() <= min(tolerance, len(key_map) - 1):
                maps[scheme] = key_map
        return maps

    def _sample_boxes(self) -> None:
        """Sample random images that have results under some reading, and up to 50 boxes of each."""
        truth, image_count = self._binding.dataset.truth, len(self._binding.dataset.image_ids)
        has_results = np.zeros(image_count, bool)
        for key_map in self._image_maps.values():
            has_results[key_map[key_map >= 0]] = True
        rows = np.flatnonzero(has_results[truth.images] & ~truth.crowd)
        box_counts = np.bincount(truth.images[rows], minlength=image_count)
        order = np.random.default_rng(0).permutation(np.flatnonzero(box_counts))
        totals = box_counts[order].clip(max=_MAX_BOXES_PER_IMAGE).cumsum()
        box_counts[order[np.searchsorted(totals, _SAMPLE_BOX_COUNT) + 1 :]] = 0
        rows = rows[box_counts[truth.images[rows]] > 0]
        rows = rows[np.argsort(truth.images[rows], kind="stable")]
        ranks = np.arange(len(rows)) - np.searchsorted(truth.images[rows], truth.images[rows])
        self._rows, self._box_count = rows[ranks < _MAX_BOXES_PER_IMAGE], len(rows)
        self._images, self._classes = truth.images[self._rows], truth.classes[self._rows]
        pairs = self._images.astype(np.int64) * len(self._binding.dataset.class_ids) + self._classes
        self._clusters = np.unique(pairs, return_inverse=True)[1]

    def _select_detections(self) -> Iterator[tuple[str, NDArray[np.intp]]]:
        """Yield each image scheme, and the rows with the best scores on the sampled images under it."""
        table = self._binding.table
        masks = {scheme: np.isin(key_map, self._images) for scheme, key_map in self._image_maps.items()}
        rows = np.flatnonzero(np.any(list(masks.values()), axis=0).take(table.images))
        has_class = np.any([key_map >= 0 for key_map in self._class_maps.values()], axis=0)
        rows = rows[has_class[table.classes[rows]]]
        limit = min(max(_ROWS_PER_BOX * self._box_count, _MIN_ROW_COUNT), _MAX_ROW_COUNT)
        for scheme, mask in masks.items():
            selected = rows[mask[table.images[rows]]]
            if len(selected) > limit:
                selected = selected[np.argpartition(-table.scores[selected], limit)[:limit]]
            yield scheme, selected

    def _list_formats(self, field: str, values: Boxes) -> list[str]:
        is_fixed = getattr(self._requested, field) != AUTO or (
            field == "box_format" and self._binding.table.box_format
        )
        return list(
            dict.fromkeys(
                [getattr(self._literal, field), *([] if is_fixed else list_possible_formats(values))]
            )
        )

    def _measure_fits(self) -> Iterator[Fit]:
        """Yield the fit of the literal reading, then those of the alternatives."""
        binding, table, literal = self._binding, self._binding.table, self._literal
        label_values = restore_label_values(binding.dataset, self._rows)
        label_boxes = {
            name: binding.convert_boxes(label_values, self._images, name)
            for name in self._list_formats("label_box_format", label_values)
        }
        label_boxes[literal.label_box_format] = binding.dataset.truth.boxes_xywh[self._rows]
        for image_ids, rows in self._select_detections():
            images, values = self._image_maps[image_ids][table.images[rows]], table.boxes[rows]
            starts = np.searchsorted(self._images, images)
            counts = np.searchsorted(self._images, images, "right") - starts
            pair_rows = np.arange(len(rows)).repeat(counts)  # (P,) each detection with each box of its image
            pair_boxes = np.arange(len(pair_rows)) + (starts - counts.cumsum() + counts).repeat(counts)
            capacity = len(self._rows) * min(len(rows) / max(self._box_count, 1), 1)
            for box_format, label_format in product(self._list_formats("box_format", values), label_boxes):
                if box_format != literal.box_format and label_format != literal.label_box_format:
                    continue
                boxes = binding.convert_boxes(values, images, box_format)
                qualities = _measure_qualities(
                    boxes.T[:, pair_rows], label_boxes[label_format].T[:, pair_boxes]
                )
                hits = np.flatnonzero(qualities > 0)
                hit_boxes, hit_keys, qualities = (
                    pair_boxes[hits],
                    table.classes[rows[pair_rows[hits]]],
                    qualities[hits],
                )
                any_class_total = self._reduce_qualities(hit_boxes, qualities).sum()
                for class_ids, key_map in self._class_maps.items():
                    is_same_class = key_map[hit_keys] == self._classes[hit_boxes]
                    reading = Reading(box_format, class_ids, image_ids, label_format)
                    best = self._reduce_qualities(hit_boxes, qualities * is_same_class)
                    yield Fit(reading, best, any_class_total, capacity)

    def _reduce_qualities(
        self, boxes: NDArray[np.intp], qualities: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        best = np.zeros(len(self._rows))
        np.maximum.at(best, boxes, qualities)
        return best


def _measure_qualities(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (P,) scaled IoU of the (4, P) xywh boxes, up to 1; negative or NaN for no match."""
    with np.errstate(all="ignore"):
        sides = (np.minimum(a[:2] + a[2:], b[:2] + b[2:]) - np.maximum(a[:2], b[:2])).clip(0)
        intersection = sides[0] * sides[1]
        ious: NDArray[np.float64] = intersection / (a[2] * a[3] + b[2] * b[3] - intersection)
        return np.minimum((ious - 0.45) * 2, 1)
