"""`read_results`: parse a results file, select its reading, and convert it for a data set."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.files import StrPath
from owlbench._internal.text import format_list, format_suggestion, quote_value
from owlbench_eval.datasets.formats.boxes import validate_rows
from owlbench_eval.datasets.ids import UNKNOWN
from owlbench_eval.datasets.model import Dataset, Results
from owlbench_eval.datasets.results.box_formats import get_label_format
from owlbench_eval.datasets.results.keys import OFFSETS
from owlbench_eval.datasets.results.parsing import parse_results
from owlbench_eval.datasets.results.reading import AUTO, Binding, Reading
from owlbench_eval.datasets.results.selection import select_reading
from owlbench_eval.datasets.results.table import ResultsTable
from owlbench_eval.progress import logger


@dataclass(frozen=True, eq=False)
class LoadedResults:
    results: Results
    row_counts: NDArray[np.int64]  # (I,) including the rows of classes that the data set excludes
    is_listed: NDArray[np.bool_] | None  # (I,) the processed images, where the file lists them
    notices: list[str]

    def select_images(self, indices: NDArray[np.intp]) -> LoadedResults:
        """Return the results for `Dataset.select_images(indices)`. `indices` must be sorted."""
        new_indices = np.full(len(self.row_counts), -1, np.int32)
        new_indices[indices] = np.arange(len(indices))
        results = replace(self.results, images=new_indices[self.results.images])
        is_listed = None if self.is_listed is None else self.is_listed[indices]
        results = results.select_rows(np.flatnonzero(results.images >= 0))
        return LoadedResults(results, self.row_counts[indices], is_listed, self.notices)


def read_results(
    path: StrPath,
    dataset: Dataset,
    *,
    box_format: str = AUTO,
    class_ids: str = AUTO,
    image_ids: str = AUTO,
    max_detections: int | None = None,
) -> Results:
    """Read a results file or directory, dropping the detections on images or classes that `dataset` excludes.

    Raises `InvalidInputError` for malformed content, an unknown id, an invalid box or score, or if another
    value of a keyword that is left `auto` fits the labels far better. `max_detections` is LVIS's limit
    per image, which applies before classes are dropped.
    """
    label_box_format = AUTO if box_format == AUTO else get_label_format(dataset)
    reading = Reading(box_format, class_ids, image_ids, label_box_format).validate_fields()
    loaded = bind_results(parse_results(path), dataset, reading, max_detections)
    for notice in loaded.notices:
        logger.warning("%s", notice)
    return loaded.results


def bind_results(
    table: ResultsTable, dataset: Dataset, requested: Reading, max_detections: int | None = None
) -> LoadedResults:
    """Return `table` converted for `dataset`, in the reading that `select_reading` accepts."""

    def describe_row(index: int) -> str:
        return f"detection {index}, {table.boxes[index].tolist()}"

    validate_rows(
        ~np.isfinite(table.scores), "whose score is not a finite number", table.source, describe_row
    )
    with np.errstate(all="ignore"):  # a box that is not finite is reported after the conversion
        binding, reading, notices = select_reading(Binding(table, dataset), requested)
        results, row_counts = binding.convert_to_results(reading, max_detections)
    is_listed = None
    if table.lists_images and reading.image_ids not in OFFSETS:
        is_listed = np.isin(np.arange(len(dataset.image_ids)), binding.map_images(reading.image_ids))
    return LoadedResults(results, row_counts, is_listed, [*notices, *table.notices])


def add_detected_classes(dataset: Dataset, table: ResultsTable, requested: Reading) -> Dataset:
    """Add the classes that only `table` names to Pascal VOC labels, which have no list of classes."""
    if dataset.format != "voc" or dataset.excluded_class_ids:
        return dataset
    binding = Binding(table, dataset)
    is_unknown = binding.map_classes("name") == UNKNOWN
    if binding.get_literal_reading(requested).class_ids != "name" or is_unknown.all():
        return dataset
    keys = table.class_names or table.class_keys
    names = sorted({str(keys[index]).strip() for index in np.flatnonzero(is_unknown).tolist()} - {""})
    if not names:
        return dataset
    listed = format_list(
        quote_value(name) + format_suggestion(name, dataset.class_names, 0.6) for name in names
    )
    return replace(
        dataset, class_ids=(*dataset.class_ids, *names), class_names=(*dataset.class_names, *names)
    ).add_notices(f"{table.source} has classes without a labelled box, whose detections are false: {listed}.")
