"""Reading and serialising report.json. Unknown keys survive a round trip."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec

from owlbench._internal.files import read_text
from owlbench._internal.text import escape_surrogates, quote_value
from owlbench.errors import InvalidInputError
from owlbench_eval.report.schema import ReportData

FORMAT = 1


class _DictFields(TypedDict):
    """The fields that load as plain dicts, because conversion to their TypedDicts would drop unknown keys."""

    protocol: dict[str, Any]
    tuning: NotRequired[dict[str, Any] | None]


def read_report[R: ReportData](path: Path, report_type: type[R]) -> R:
    """Read the report.json at `path`. Raises `InvalidInputError` unless it is a report in FORMAT."""
    try:
        content = msgspec.json.decode(read_text(path), type=dict[str, Any])
        if content.get("format", FORMAT) != FORMAT:
            raise InvalidInputError(
                f"{path} has format {quote_value(content['format'])}, and this release reads {FORMAT}; "
                "upgrade owlbench"
            )
        dict_fields: Any = msgspec.convert(content, _DictFields)
        typed_fields: dict[str, Any] = {**content, "protocol": {}, "tuning": None, "extras": {}}
        report = replace(msgspec.convert(typed_fields, report_type), **dict_fields)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not an owlbench report: {error}") from error
    if not report.runs:
        raise InvalidInputError(f"{path} is not an owlbench report: it has no runs")
    return replace(report, extras=_find_unknown_keys(content, _convert_to_builtins(report)))


def serialize_report(report: ReportData) -> str:
    """Return `report` as compact JSON, with its `extras` merged in, and text that is not UTF-8 escaped."""
    content = _convert_to_builtins(report)
    _merge_extras(content, report.extras)
    return msgspec.json.encode(_escape_strings(content)).decode()


def _escape_strings(content: Any) -> Any:
    if isinstance(content, str):
        return escape_surrogates(content)
    if isinstance(content, dict):
        return {_escape_strings(key): _escape_strings(value) for key, value in content.items()}
    return list(map(_escape_strings, content)) if isinstance(content, list | tuple) else content


def _convert_to_builtins(report: ReportData) -> dict[str, Any]:
    content = {"format": FORMAT, **msgspec.to_builtins(report)}
    del content["extras"]
    return content


def _find_unknown_keys(content: Any, known: Any) -> dict[Any, Any]:
    """Return the nested entries of `content` that `known` lacks. List items are keyed by index."""
    unknown = {}
    for key, value in content.items() if isinstance(content, dict) else enumerate(content):
        if isinstance(known, dict) and key not in known:
            unknown[key] = value
        elif (
            isinstance(value, dict | list)
            and value != known[key]
            and (nested := _find_unknown_keys(value, known[key]))
        ):
            unknown[key] = nested
    return unknown


def _merge_extras(content: Any, extras: dict[Any, Any]) -> None:
    for key, value in extras.items():
        if isinstance(content, dict) and key not in content:
            content[key] = value
        elif isinstance(content, dict) or key < len(content):
            _merge_extras(content[key], value)
