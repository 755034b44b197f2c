"""The `tuning` part of report.json. Within a format, keys are only ever added."""

from typing import Literal, TypedDict

Effort = Literal["quick", "normal", "thorough"]
TargetStatus = Literal["reached", "uncertain", "unreachable", "pooled"]


class PromptResult(TypedDict):
    """One class's AP on the training images with one phrase in one template, and its 95% interval."""

    name: str
    phrases: list[str]  # several: the starting vocabulary's synonyms
    template: str
    AP: float | None
    low: float | None
    high: float | None
    chosen: bool


class StageResult(TypedDict):
    name: str
    AP: float | None  # out of fold, after the earlier stages that were kept; None if there was nothing to try
    kept: bool
    setting: str


class CurvePoint(TypedDict):
    """The out-of-fold AP after fitting on `images`, and the 95% interval of its gain over the last point."""

    images: int
    AP: float
    gain_low: float | None
    gain_high: float | None


class ClassAdvice(TypedDict):
    name: str
    boxes: int
    images: int
    AP: float | None  # out of fold
    needs_labels: Literal["rare", "weak"] | None


class TileEvidence(TypedDict):
    median_side: float  # of the labelled boxes, in patches of the image tower on the whole frame
    small: float  # the share of the boxes
    uncovered: float  # the share of the boxes that no region overlaps with an IoU of 0.5
    recommended: bool


class Advice(TypedDict):
    learning_curve: list[CurvePoint]
    classes: list[ClassAdvice]
    tiles: TileEvidence
    suggestions: list[str]


class TargetEvidence(TypedDict):
    """One class's out-of-fold counts at its threshold, at IoU 0.5."""

    status: TargetStatus
    boxes: int
    true: int
    false: int


class Rates(TypedDict):
    """Held-out rates at IoU 0.5. `threshold` is None for all classes pooled."""

    threshold: float | None
    precision: float | None
    recall: float | None


class ClassOperatingPoint(TypedDict):
    name: str
    out_of_fold: TargetEvidence | None  # None if the user fixed the threshold, or the class has no box
    held_out_boxes: int
    held_out: Rates  # at the saved threshold
    best_f1: Rates  # at the threshold that maximises the out-of-fold F1


class OperatingPoint(TypedDict):
    """The result of `min_precision` or `min_recall`."""

    metric: Literal["precision", "recall"]
    target: float
    held_out: Rates
    best_f1: Rates
    classes: list[ClassOperatingPoint]


class FitSummary(TypedDict):
    """The candidates and the selected settings of one fit of `tune`."""

    images: int
    folds: int
    words: list[PromptResult]
    stages: list[StageResult]  # the first is the starting vocabulary
    thresholds: dict[str, float]
    advice: Advice


class TuningSummary(FitSummary):
    """`Report.tuning`. See docs/tuning.md."""

    effort: Effort
    operating_point: OperatingPoint | None
    helped: bool
    dataset: str
    split: str | None
    annotations_hash: str
    group_by: str | None
    holdout: float | str
    held_out: list[str]
    refit: FitSummary | None
    vocabulary: str
    vocabulary_hash: str
