"""Checks that labels and results can give a meaningful score, shared by `evaluate`, `score` and `tune`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import fspath

import numpy as np

from owlbench._internal.files import StrPath
from owlbench._internal.text import format_count, format_list
from owlbench.errors import InvalidInputError, Parameter
from owlbench_eval.datasets import Dataset, Results
from owlbench_eval.datasets.coverage import measure_coverage
from owlbench_eval.datasets.model_labels import is_model_output
from owlbench_eval.datasets.results.box_formats import reinterpret_labels
from owlbench_eval.datasets.results.loading import LoadedResults, add_detected_classes, bind_results
from owlbench_eval.datasets.results.parsing import parse_results
from owlbench_eval.datasets.results.reading import AUTO, Reading
from owlbench_eval.datasets.results.selection import validate_labels_fit
from owlbench_eval.report import AnalysisOptions, Run

PerFileOption = str | Sequence[str] | None  # a value of a `Reading`'s field for each results file


@dataclass(frozen=True)
class IntegrityChecks:
    seed: int
    allow_model_labels: bool = False
    only_result_images: bool = False
    all_images: bool = False
    box_format: PerFileOption = None
    class_ids: PerFileOption = None
    image_ids: PerFileOption = None
    label_box_format: str | None = None
    notices: list[str] = field(default_factory=list)  # for the report; the checks append to it
    _loaded: dict[str, LoadedResults] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.only_result_images and self.all_images:
            raise InvalidInputError(
                "give ", Parameter("only_result_images"), " or ", Parameter("all_images"), ", not both"
            )

    def validate_labels(self, dataset: Dataset, results: Results | None = None) -> None:
        """Raise InvalidInputError if `dataset` is uncorrected output of `detect`, unless that is allowed.

        Call it before any model work, and again with each run's `results`.
        """
        if not is_model_output(dataset, results):
            return
        problem = (
            f"{dataset.source} is the model's own output, as `owlbench detect` wrote it, so a score on it "
            "measures agreement with the model, not accuracy."
        )
        if not self.allow_model_labels:
            raise InvalidInputError(
                f"{problem} Correct the labels first, or give ", Parameter("allow_model_labels")
            )
        if (notice := f"MODEL-LABELLED: {problem}") not in self.notices:
            self.notices.append(notice)

    def validate_run(self, dataset: Dataset, run: Run) -> None:
        """Raise InvalidInputError if the labels are `run` itself, or fit it far better in another format."""
        self.validate_labels(dataset, run.results)
        if run.vocabulary:
            self.notices.extend(
                validate_labels_fit(dataset, run.results, run.name, self.label_box_format or AUTO)
            )

    def select_scored_images(
        self, dataset: Dataset, paths: Sequence[StrPath], analysis: AnalysisOptions
    ) -> Dataset:
        """Read the results `paths`, and return the validated data set to score them on.

        With `only_result_images`, it has only the images that `paths` cover.
        """
        self.validate_labels(dataset)
        readings = self._list_readings(len(paths))
        if self.label_box_format not in (None, AUTO):
            dataset = reinterpret_labels(dataset, self.label_box_format)
        for path, reading in zip([fspath(each) for each in paths], readings, strict=True):
            table = parse_results(path)
            dataset = add_detected_classes(dataset, table, reading)  # appends, so class indices stay valid
            self._loaded[path] = bind_results(table, dataset, reading, analysis.max_detections)
            self.notices.extend(self._loaded[path].notices)
        dataset = self._select_covered_images(dataset) if self.only_result_images else dataset
        analysis.validate_dataset(dataset)
        return dataset

    def get_reading_options(self) -> dict[str, list[str]]:
        """Return the values of each per-file option that is set."""
        options = {name: getattr(self, name) for name in ("box_format", "class_ids", "image_ids")}
        return {
            name: [value] if isinstance(value, str) else list(value)
            for name, value in options.items()
            if value
        }

    def _list_readings(self, file_count: int) -> list[Reading]:
        options = self.get_reading_options()
        for name, values in options.items():
            if len(values) != file_count:
                raise InvalidInputError(
                    Parameter(name),
                    f" has {format_count(len(values), 'value')} for "
                    f"{format_count(file_count, 'results file')}; "
                    "give one for each file, in order, with `auto` for a file that needs none",
                )
        default = Reading(label_box_format=self.label_box_format or AUTO).validate_fields()
        return [
            default._replace(**{name: values[index] for name, values in options.items()}).validate_fields()
            for index in range(file_count)
        ]

    def _select_covered_images(self, dataset: Dataset) -> Dataset:
        """Return the images that have detections in every partial results file."""
        if not (paths := list(self._loaded)):
            raise InvalidInputError(
                Parameter("only_result_images"), " needs a results file; give ", Parameter("results")
            )
        coverages = [measure_coverage(dataset, loaded, self.seed) for loaded in self._loaded.values()]
        # A complete run's empty images are misses, so it does not narrow the selection of a partial run.
        partial = [coverage for coverage in coverages if coverage.evidence] or coverages
        indices = np.flatnonzero(np.all([coverage.has_detections for coverage in partial], axis=0))
        if not len(indices):
            raise InvalidInputError(
                Parameter("only_result_images"),
                f" leaves no image: none has detections in each of {format_list(paths)}; "
                "run the detectors on the same images",
            )
        self.notices.append(
            f"Every run is scored on only the {len(indices):,} of "
            f"{format_count(len(dataset.image_ids), 'image')} that the results cover (--only-result-images). "
            "An image on which that detector found nothing is left out too, which favours it."
        )
        self._loaded.update({path: self._loaded[path].select_images(indices) for path in paths})
        return dataset.select_images(indices)

    def read_results(self, path: StrPath, dataset: Dataset) -> Results:
        """Return, once, the detections that `select_scored_images` read from `path`.

        Raises InvalidInputError if they cover only a part of `dataset`.
        """
        loaded = self._loaded.pop(fspath(path))
        results, coverage = loaded.results, measure_coverage(dataset, loaded, self.seed)
        problem = (
            f"{path} has no detection on {coverage.empty_count:,} of the "
            f"{format_count(coverage.candidate_count, 'image')} with labelled objects of its classes"
        )
        if coverage.evidence and not (self.all_images or self.only_result_images):
            raise InvalidInputError(
                f"{problem}, although {coverage.evidence}. The likely cause: the detector ran on only "
                f"{coverage.has_detections.sum():,} of the {len(dataset.image_ids):,} images. Run it on all, "
                "or give ",
                Parameter("only_result_images"),
                " to score just those; if it did run on all, give ",
                Parameter("all_images"),
            )
        if coverage.evidence or 2 * coverage.empty_count > coverage.candidate_count:
            self.notices.append(
                f"{problem}, and those count as missed. If the detector did not run on them, give "
                "--only-result-images."
            )
        self.validate_labels(dataset, results)
        return results
