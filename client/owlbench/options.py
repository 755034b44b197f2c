"""Decode options. Each has one name as flag, keyword, vocabulary key and proto field."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from owlbench._internal.validation import validate_fields
from owlbench.limits import MAX_TILES, MAX_TOP_K

# Some fields of DecodeOptions, as one request or vocabulary sets them. An absent key or None leaves an
# option unchanged, except for `nms`, where None and "none" both disable NMS.
Options = dict[str, Any]
# A `type` statement is evaluated on first use, so importing this module does not import msgspec.
type Fraction = Annotated[float, _make_bounds(0, 1)]
type DetectionCount = Annotated[int, _make_bounds(1, MAX_TOP_K)]
type SoftSigma = Annotated[float, _make_bounds(0.001, 1000)]


class TileGrid(NamedTuple):
    """The columns and rows of tiles in an image. 1x1 is the whole frame alone."""

    columns: int = 1
    rows: int = 1

    def __str__(self) -> str:
        return f"{self.columns}x{self.rows}"

    @property
    def view_count(self) -> int:
        """The number of tower inputs: one for the whole frame, and one for each tile."""
        return 1 if self == (1, 1) else 1 + self.columns * self.rows


WHOLE_FRAME = TileGrid()


@dataclass(frozen=True)
class DecodeOptions:
    """Every decode option, with its valid values and its default. See docs/vocabularies.md."""

    threshold: Annotated[Fraction, "a number from 0 to 1"] = 0.1
    class_thresholds: Annotated[dict[str, Fraction], "a mapping from class to a number from 0 to 1"] = field(
        default_factory=dict
    )
    top_k: Annotated[DetectionCount, f"a whole number from 1 to {MAX_TOP_K:,}"] = 300
    nms: Annotated[Fraction | None, "an IoU from 0 to 1, or 'none'"] = 0.7
    nms_mode: Annotated[Literal["class", "across", "soft"], "class, across or soft"] = "class"
    soft_sigma: Annotated[SoftSigma, "a number from 0.001 to 1000"] = 0.5
    one_label: Annotated[bool, "true or false"] = False
    # Changes what is encoded. All the others change only how regions are decoded.
    tiles: Annotated[TileGrid, f"columns x rows, such as 2x2, with at most {MAX_TILES} tiles"] = WHOLE_FRAME

    def merge_options(self, options: Options) -> Self:
        """Return a copy with `options` applied. A new `threshold` also clears earlier `class_thresholds`."""
        changes = validate_options(options)
        inherited = {} if "threshold" in changes else self.class_thresholds
        changes["class_thresholds"] = inherited | changes.get("class_thresholds", {})
        return replace(self, **changes)

    def get_threshold(self, class_name: str) -> float:
        return self.class_thresholds.get(class_name, self.threshold)

    def to_dict(self) -> Options:
        return dict(vars(self))


def validate_options(options: Mapping[str, object]) -> Options:
    """Return the options that are set, converted to their types, or raise InvalidInputError.

    Values may be strings, as in a vocabulary file or a flag.
    """
    nullable_names = DecodeOptions.__annotations__.keys() - {"nms"}
    set_options = {
        name: value for name, value in options.items() if value is not None or name not in nullable_names
    }
    return validate_fields(DecodeOptions, set_options, _parse_option)


def serialize_options(options: Options) -> dict[str, Any]:
    """Return validated `options` as JSON or YAML values."""
    return {name: str(value) if name == "tiles" else value for name, value in options.items()}


def _make_bounds(minimum: float, maximum: float) -> object:
    from msgspec import Meta

    return Meta(ge=minimum, le=maximum)


def _parse_option(name: str, value: Any) -> object:
    """Return `value` as built-in types for msgspec to validate, or raise ValueError or TypeError."""
    if name == "tiles":
        columns, rows = map(int, value if isinstance(value, tuple) else re.split("[xX×]", str(value)))
        return (columns, rows) if min(columns, rows) >= 1 and columns * rows <= MAX_TILES else None
    if name == "class_thresholds" and isinstance(value, Mapping):
        return {str(class_name): _parse_option("threshold", item) for class_name, item in value.items()}
    if name == "one_label":
        return {"true": True, "false": False}.get(str(value).lower())
    if name == "nms" and str(value).lower() == "none":
        return None
    if name == "nms_mode" or isinstance(value, bool):  # msgspec rejects a bool as a number
        return value
    return int(float(value)) if name == "top_k" and float(value).is_integer() else float(value)
