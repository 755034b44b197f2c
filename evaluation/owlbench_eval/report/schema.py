"""The parts of a report, named as in report.json. Metrics are fractions, and None where undefined.

Users keep these files. Within a format, keys are only ever added, each with a default.
"""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from owlbench_eval.report.tuning_schema import TuningSummary

MetricValue = float | None

REPORT_FILES = ("report.json", "report.html", "runs.csv", "classes.csv", "runs.tex")


class RunProtocol(TypedDict, total=False):
    """One entry of `protocol["runs"]`. A run from a results file has only the first four keys."""

    name: str
    detections: int
    detections_hash: str
    options: dict[str, Any]
    vocabulary_hash: str
    learned: list[str]  # the classes with learned queries
    prompts: dict[str, list[list[str]]]  # by class: for each phrase, one text per template
    background: list[list[str]]


class ReportProtocol(TypedDict, total=False):
    """The inputs and options that reproduce a report."""

    model: str | None
    revision: str | None
    weights: str
    fingerprint: str
    precision: str | None
    device: str
    backend: str
    nms: float | None
    dataset: str
    dataset_format: str
    split: str | None
    annotations_hash: str
    image_folder: str | None
    images: int
    image_ids_hash: str
    boxes: int
    classes: int
    limit: int | None
    class_subset: list[str] | None
    results: dict[str, str]  # results files by run name
    box_format: list[str]  # these three: one value per results file, and only if given
    class_ids: list[str]
    image_ids: list[str]
    label_box_format: str
    allow_model_labels: bool
    only_result_images: bool
    all_images: bool
    seed: int
    resamples: int
    group_by: str | None
    groups: int
    scoring: str  # COCO or LVIS; a file without the key is COCO
    max_detections: int
    max_diagnosed: int
    voc_iou: float
    class_weights: dict[str, float] | None
    versions: dict[str, str]
    runs: list[RunProtocol]


@dataclass(frozen=True)
class Interval:
    """A 95% confidence interval."""

    low: MetricValue = None
    high: MetricValue = None


@dataclass(frozen=True)
class ClassReport:
    name: str
    AP: MetricValue
    low: MetricValue = None  # AP's interval
    high: MetricValue = None
    AP50: MetricValue = None
    AP75: MetricValue = None
    APs: MetricValue = None
    APm: MetricValue = None
    APl: MetricValue = None
    AR100: MetricValue = None
    images: int = 0  # with a ground-truth box of this class
    objects: int = 0
    threshold: MetricValue = None  # for serving; the next three are measured at it, at IoU 0.5
    precision: MetricValue = None
    recall: MetricValue = None
    F1: MetricValue = None
    best_threshold: MetricValue = None
    best_F1: MetricValue = None  # noqa: N815
    VOC_AP: MetricValue = None
    VOC_AP11: MetricValue = None
    prompts: list[str] = field(default_factory=list)
    curve: list[float] = field(default_factory=list)  # precision at recall 0, 0.01, ..., 1 and IoU 0.5
    frequency: str | None = None  # LVIS's r, c or f


@dataclass(frozen=True)
class ErrorKind:
    kind: str
    count: int
    cost: MetricValue  # the AP50 gained by correcting only this kind


@dataclass(frozen=True)
class Confusion:
    """A cell of the confusion matrix, at the serving threshold."""

    labelled: str | None  # None: false detections with no assigned object
    detected: str | None  # None: objects with no assigned detection
    count: int


@dataclass(frozen=True)
class RunReport:
    name: str
    metrics: dict[str, MetricValue]  # COCO's 12, and for LVIS also APr, APc and APf
    classes: list[ClassReport]
    intervals: dict[str, Interval] = field(default_factory=dict)  # of each AP, and of weighted_AP
    precision: MetricValue = None  # of all classes together, at the serving threshold and IoU 0.5
    recall: MetricValue = None
    F1: MetricValue = None
    VOC_AP: MetricValue = None
    VOC_AP11: MetricValue = None
    weighted_AP: MetricValue = None  # noqa: N815
    curve: list[float] = field(default_factory=list)  # the mean of the classes' curves
    errors: list[ErrorKind] = field(default_factory=list)
    confusions: list[Confusion] = field(default_factory=list)  # nonzero cells, by descending count

    @property
    def misclassifications(self) -> list[Confusion]:
        """Return the cells whose labelled and detected classes are both defined and differ."""
        return [
            cell
            for cell in self.confusions
            if cell.labelled and cell.detected and cell.labelled != cell.detected
        ]


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline, with its 95% interval and its p before any correction."""

    delta: MetricValue = None
    low: MetricValue = None
    high: MetricValue = None
    p: MetricValue = None


@dataclass(frozen=True, kw_only=True)
class ClassDifference(Difference):
    name: str
    call: str
    p_adjusted: MetricValue = (
        None  # by Benjamini-Hochberg over the classes, then by Holm over the comparisons
    )

    @property
    def flagged(self) -> bool:
        return self.call in ("better", "worse")

    @property
    def is_rare(self) -> bool:
        return self.call == "too rare to tell"


@dataclass(frozen=True)
class ServedDifference(Difference):
    """A difference in precision, recall or F1, pooled over classes, at each run's serving thresholds."""

    call: str = "not tested"
    p_adjusted: MetricValue = None  # over all of the report's served differences


@dataclass(frozen=True)
class Comparison:
    baseline: str
    candidate: str
    AP: Difference
    call: str = "not tested"  # AP's alone; see `overall_call`
    p_adjusted: MetricValue = None  # AP's, by Holm, over the report's comparisons
    verdict: str = ""
    AP50: Difference = Difference()
    AP75: Difference = Difference()
    APs: Difference = Difference()
    APm: Difference = Difference()
    APl: Difference = Difference()
    weighted_AP: Difference | None = None  # noqa: N815
    classes: list[ClassDifference] = field(default_factory=list)
    precision: ServedDifference = ServedDifference()
    recall: ServedDifference = ServedDifference()
    F1: ServedDifference = ServedDifference()
    served_call: str = "not tested"  # F1's if that is better or worse; else precision's and recall's combined
    overall_call: str | None = None  # `call` and `served_call` combined; None in a file that lacks the latter
    APr: Difference | None = None  # these three only under the LVIS protocol
    APc: Difference | None = None
    APf: Difference | None = None

    @property
    def served(self) -> dict[str, ServedDifference]:
        return {"precision": self.precision, "recall": self.recall, "F1": self.F1}

    @property
    def verdict_call(self) -> str:
        """Return the call that `verdict` states."""
        return self.overall_call or self.call

    def get_largest_changes(self, count: int) -> list[ClassDifference]:
        """Return up to `count` classes: the flagged ones first, then by descending absolute difference.

        Rare classes have the largest random differences, so they are limited to a quarter of `count` unless
        all changed classes are rare.
        """
        changed = sorted(
            (entry for entry in self.classes if entry.delta),
            key=lambda entry: (not entry.flagged, -abs(entry.delta or 0)),
        )
        rare_names = [entry.name for entry in changed if entry.is_rare]
        excluded_names = set(rare_names[count // 4 :]) if len(rare_names) < len(changed) else set()
        return [entry for entry in changed if entry.name not in excluded_names][:count]


@dataclass(frozen=True)
class Box:
    outcome: str  # true, false or missed
    label: str
    xyxy: tuple[float, float, float, float]  # pixels, in the frame that the labels use
    score: MetricValue = None


@dataclass(frozen=True)
class Panel:
    """One run's served detections and missed objects on one image. `boxes` may be truncated."""

    run: str
    true: int
    false: int
    missed: int
    boxes: list[Box]


@dataclass(frozen=True)
class Example:
    """An image on which a candidate and the baseline differ, or on which the only run has errors."""

    file_name: str
    size: tuple[int, int]  # as the labels state it
    panels: list[Panel]


@dataclass(frozen=True, repr=False)
class ReportData:
    """The content of report.json. The first run is the baseline. `Report` adds loading and saving."""

    protocol: ReportProtocol
    runs: list[RunReport]
    comparisons: list[Comparison]
    notices: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    tuning: TuningSummary | None = None
    # Merged into the JSON. Loading stores unknown keys here, with their nesting.
    extras: dict[str, Any] = field(default_factory=dict)
