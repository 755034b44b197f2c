"""Selection of a table's reading: the literal one, its tool's convention, or an error with the cause."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from owlbench._internal.text import format_count, format_list, format_suggestion, quote_value
from owlbench.errors import InvalidInputError, Parameter
from owlbench_eval.datasets.ids import UNKNOWN
from owlbench_eval.datasets.model import Dataset, Id, Results
from owlbench_eval.datasets.results.box_formats import get_label_format
from owlbench_eval.datasets.results.keys import (
    IMAGE_SCHEMES,
    OFFSETS,
    KeyMap,
    find_ambiguous_names,
    list_class_ids,
)
from owlbench_eval.datasets.results.plausibility import Fit, FitSample
from owlbench_eval.datasets.results.reading import AUTO, CHOICES, Binding, Reading
from owlbench_eval.datasets.results.table import ResultsTable

_SUBJECTS = {
    "box_format": "its boxes are",
    "class_ids": "its class ids are",
    "image_ids": "its image ids are",
    "label_box_format": "the labels' boxes are",
}
_LOW_SHARE = 0.02  # of the possible fit, below which the report has a notice
_MIN_CONFUSED_SHARE = 0.25
_MAX_FRACTION = 1.5


def select_reading(binding: Binding, requested: Reading) -> tuple[Binding, Reading, list[str]]:
    """Return the binding and the reading to score, and notices for the report.

    Raises `InvalidInputError` for unknown ids, or if another reading fits far better in a field that
    `requested` leaves `auto`.
    """
    table, notices = binding.table, []
    reading = binding.get_literal_reading(requested)
    sample = FitSample(binding, reading, requested)
    if table.polygon_boxes is not None:
        polygons = Binding(replace(table, boxes=table.polygon_boxes), binding.dataset)
        polygon_sample = FitSample(polygons, reading, requested)
        if _get_best_total(polygon_sample) > _get_best_total(sample):
            binding, sample = polygons, polygon_sample
    if (fit := _find_conventional_fit(binding, sample)) is not None:
        notices.append(
            f"{table.source} is read as it fits the labels: {_describe_changes(reading, fit.reading)}."
        )
        reading = fit.reading
        sample = FitSample(binding, reading, requested)
    notices += _validate_image_keys(binding, sample) + _validate_class_keys(binding, sample)
    fit = sample.find_far_better_fit()
    if not fit and requested.box_format == AUTO and _has_fractions(binding):
        fit = max(
            (each for each in sample.alternatives if each.reading.box_format.endswith("n")),
            key=lambda each: each.total,
            default=None,
        )
    if fit:
        raise _make_misfit_error(table.source, binding.dataset.source, sample, fit)
    return binding, reading, notices + _list_low_fit_notices(table.source, sample.literal)


def validate_labels_fit(
    dataset: Dataset, results: Results, run_name: str, label_box_format: str | None
) -> list[str]:
    """Compare `dataset` with a run of our own, whose reading is certain, and return notices.

    Raises `InvalidInputError` if another box format fits the labels far better, unless `label_box_format` is
    None: the caller has no such option to override the check, so it gets a notice. Ids that seem off by one
    always get a notice, because a prompt may well find another class.
    """
    table = ResultsTable(
        run_name,
        dataset.image_ids,
        dataset.class_ids,
        results.images,
        results.classes,
        results.boxes_xywh,
        results.scores,
        "xywh",
    )
    binding, requested = Binding(table, dataset), Reading(label_box_format=label_box_format or AUTO)
    sample = FitSample(binding, binding.get_literal_reading(requested), requested)
    if not (fit := sample.find_far_better_fit()):
        return []
    advice = "Label files may be misnamed, or classes misnumbered."
    if sample.literal.reading.list_changes(fit.reading) == ["label_box_format"]:
        if label_box_format:
            raise _make_misfit_error(f"the run {quote_value(run_name)}", dataset.source, sample, fit)
        advice = f"If so, convert them to {CHOICES['label_box_format'][get_label_format(dataset)]}."
    return [
        f"CHECK THE LABELS: the run {quote_value(run_name)} fits them far better if "
        f"{_describe_changes(sample.literal.reading, fit.reading)}. {advice}"
    ]


def _describe_changes(literal: Reading, other: Reading) -> str:
    return ", and ".join(
        f"{_SUBJECTS[field]} {CHOICES[field][getattr(other, field)]}" for field in literal.list_changes(other)
    )


def _make_misfit_error(subject: str, labels: str, sample: FitSample, fit: Fit) -> InvalidInputError:
    literal, changes = sample.literal.reading, sample.literal.reading.list_changes(fit.reading)
    box_count, better_fits = len(fit.qualities), [fit, *filter(sample.is_far_better, sample.alternatives)]
    changed_fields = list(
        dict.fromkeys(field for other in better_fits for field in literal.list_changes(other.reading))
    )
    evidence = ""
    if fit.total:
        evidence = (
            f" Read so, it finds {np.count_nonzero(fit.qualities)} of {box_count} sampled boxes (average "
            f"recall {fit.total / box_count:.0%}, against {sample.literal.total / box_count:.0%} as written)."
        )
    return InvalidInputError(
        f"{subject} does not fit {labels} as written. The likely cause: "
        f"{_describe_changes(literal, fit.reading)}.{evidence} Correct whichever is at fault, or give ",
        *_format_options(fit.reading, changes),
        "; to score it as written, give ",
        *_format_options(literal, changed_fields),
    )


def _format_options(reading: Reading, fields: Sequence[str]) -> list[str]:
    return [part for field in fields for part in (" ", Parameter(field), f" {getattr(reading, field)}")][1:]


def _get_best_total(sample: FitSample) -> float:
    return max(fit.total for fit in (sample.literal, *sample.alternatives))


def _find_conventional_fit(binding: Binding, sample: FitSample) -> Fit | None:
    """Return a better fit that differs only where the file's format is ambiguous.

    A numeric image id may be a file's stem, and a file with names has ids too. Ultralytics, which is
    recognised by its stems, numbers classes from 0, from 1 or as COCO does, by version and data set.
    """
    literal = sample.literal
    is_valid = UNKNOWN not in binding.map_classes(literal.reading.class_ids)
    fits = []
    for fit in sample.alternatives:
        changes, reading = set(literal.reading.list_changes(fit.reading)), fit.reading
        has_stems = reading.image_ids == "name" or binding.dataset.format in ("yolo", "voc")
        is_numbering = has_stems and not binding.table.class_names and not binding.table.has_class_indices
        allowed = {"image_ids"} if reading.image_ids in ("exact", "name") else set()
        if is_numbering and reading.class_ids in ("index0", "index1", "coco"):
            allowed.add("class_ids")
        # From 1 is certain, even for a poor detector, if the ids are impossible as written and possible so.
        is_forced = not is_valid and changes == {"class_ids"} and reading.class_ids == "index1"
        is_forced = is_forced and binding.dataset.format == "yolo" and fit.total >= literal.total
        if changes <= allowed and (is_forced or sample.is_far_better(fit)):
            fits.append(fit)
    best = max(fits, key=lambda fit: fit.total, default=None)
    overall_best = sample.find_far_better_fit()
    return None if best and overall_best and overall_best.total > best.total else best


def _validate_image_keys(binding: Binding, sample: FitSample) -> list[str]:
    """Return a notice for unknown images that can be dropped. Raise `InvalidInputError` for others."""
    table, dataset, scheme = binding.table, binding.dataset, sample.literal.reading.image_ids
    key_map, is_named = binding.map_images(scheme), scheme == "name"
    if not (
        unknown := _list_unknown(
            table.file_names if is_named and table.file_names else table.image_keys, key_map
        )
    ):
        return []
    listed = format_list(map(quote_value, unknown))
    covers_labels = len(np.unique(key_map[key_map >= 0])) == len(dataset.image_ids)
    is_superset = is_named and covers_labels and not sample.find_far_better_fit()
    if is_superset or (scheme in OFFSETS and len(unknown) < len(key_map)):
        return [
            f"{table.source} has results for {format_count(len(unknown), 'image')} that the labels lack, "
            f"which are not scored: {listed}."
        ]
    if ambiguous := find_ambiguous_names(unknown, dataset):
        raise InvalidInputError(
            f"{table.source} names images by stems that several images of {dataset.source} share: "
            f"{format_list(map(quote_value, ambiguous))}. Write the path or the id of each as `image_id`"
        )
    example = dataset.file_names[0] if is_named else dataset.image_ids[0]
    fit = sample.get_best_alternative("image_ids")
    is_likely = fit and (sample.is_far_better(fit) or fit.reading.image_ids == "exact")
    advice = [
        f"Its {'names' if is_named else 'ids'} look like {quote_value(example)}; "
        "are the results for another data set or split?"
    ]
    if fit and is_likely:
        advice = _format_cause(sample, fit)
    elif offsets := [name for name in OFFSETS if UNKNOWN not in binding.map_images(name)]:
        advice += [
            f" If its ids are {IMAGE_SCHEMES[offsets[0]]}, give ",
            Parameter("image_ids"),
            f" {offsets[0]}",
        ]
    raise InvalidInputError(
        f"{table.source} has detections on images that {dataset.source} lacks: {listed}. ", *advice
    )


def _validate_class_keys(binding: Binding, sample: FitSample) -> list[str]:
    """Return a notice for class names that the labels lack. Raise `InvalidInputError` for unknown ids."""
    table, dataset, scheme = binding.table, binding.dataset, sample.literal.reading.class_ids
    key_map, is_named = binding.map_classes(scheme), scheme == "name"
    if not (
        unknown := _list_unknown(
            table.class_names if is_named and table.class_names else table.class_keys, key_map
        )
    ):
        return []
    if is_named and len(unknown) < len(key_map):
        names = (
            quote_value(name) + format_suggestion(str(name), dataset.class_names, 0.6) for name in unknown
        )
        return [
            f"{table.source} has classes that the labels lack, which are not scored: {format_list(names)}."
        ]
    ids, fit = list_class_ids(dataset), sample.get_best_alternative("class_ids")
    if fit and not sample.is_far_better(fit):  # the ids alone suggest a numbering, but no other change
        changes = sample.literal.reading.list_changes
        fits = (each for each in sample.alternatives if changes(each.reading) == ["class_ids"])
        fit = max(fits, key=lambda each: each.total)
    if not fit or fit.total < sample.literal.total:
        known = format_list(map(quote_value, dataset.class_names if is_named else ids))
        advice = [f"Use the data set's {'class names' if is_named else 'ids as `category_id`'}: {known}"]
    else:
        advice = _format_cause(sample, fit)
        if fit.reading.class_ids.startswith("index"):
            start = int(fit.reading.class_ids[-1])
            span = (
                f"{start} to {start + len(ids) - 1} against {quote_value(ids[0])} to {quote_value(ids[-1])}"
            )
            advice[0] += f" (ids {span})"
    raise InvalidInputError(
        f"{table.source} has detections of classes that {dataset.source} lacks: "
        f"{format_list(map(quote_value, unknown))}. ",
        *advice,
    )


def _list_unknown(keys: Sequence[Id], key_map: KeyMap) -> list[Id]:
    return [keys[index] for index in np.flatnonzero(key_map == UNKNOWN).tolist()]


def _format_cause(sample: FitSample, fit: Fit) -> list[str]:
    literal = sample.literal.reading
    options = _format_options(fit.reading, literal.list_changes(fit.reading))
    return [f"The likely cause: {_describe_changes(literal, fit.reading)}", ". If so, give ", *options]


def _has_fractions(binding: Binding) -> bool:
    """Return whether every `bbox` lies within a pixel of the origin, unlike the labels."""
    values, label_boxes = binding.table.boxes, binding.dataset.truth.boxes_xywh
    if binding.table.box_format or values[:1].max(initial=0) > _MAX_FRACTION:
        return False
    return bool(values.max(initial=0) <= _MAX_FRACTION < label_boxes.max(initial=0) and (values % 1).any())


def _list_low_fit_notices(source: str, fit: Fit) -> list[str]:
    if fit.any_class_total > max(2 * fit.total, _MIN_CONFUSED_SHARE * fit.capacity):
        return [
            f"Most objects that {source} finds have another class in the labels. If the detector is better "
            "than that, check that both number the classes in the same order."
        ]
    if fit.total < _LOW_SHARE * fit.capacity:
        return [
            f"Almost no detection in {source} matches a labelled box. If the detector is better than that, "
            "check that both are for the same images, in pixels of the original size."
        ]
    return []
