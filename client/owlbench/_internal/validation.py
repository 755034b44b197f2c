"""Validation of option names and values against the dataclass that declares them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from owlbench._internal.text import format_suggestion, quote_value
from owlbench.errors import InvalidInputError, Parameter


def validate_keys(keys: Iterable[object], known_keys: Collection[str], kind: str) -> None:
    """Raise InvalidInputError for the first of `keys` not in `known_keys`. `kind` is a noun for a key."""
    for key in keys:
        if key not in known_keys:
            raise InvalidInputError(
                f"unknown {kind} {quote_value(key)}{format_suggestion(str(key), known_keys, 0.6)}; "
                f"the {kind}s are {', '.join(known_keys)}"
            )


def partition_options(options: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Return, for each dataclass in `groups`, the `options` that are its fields. Raise for any other."""
    validate_keys(options, {name: None for group in groups for name in group.__annotations__}, "keyword")
    return [{name: options[name] for name in options if name in group.__annotations__} for group in groups]


def validate_fields(
    group: type, values: Mapping[str, object], parse: Callable[[str, Any], object]
) -> dict[str, Any]:
    """Return `values` converted to the types of `group`'s fields, or raise InvalidInputError.

    A field is annotated `Annotated[type, description]`, with `msgspec.Meta` constraints in the type.
    `parse(name, value)` returns a value as built-in types; a ValueError from it also rejects the value.
    """
    validate_keys(values, group.__annotations__, "option")
    converted = {}
    for name, value in values.items():
        import msgspec  # on first use: a client that sets no option starts without it

        annotation = group.__annotations__[name]
        try:
            converted[name] = msgspec.convert(parse(name, value), annotation)
        except (msgspec.ValidationError, ValueError, TypeError, OverflowError):
            raise InvalidInputError(
                Parameter(name), f" must be {annotation.__metadata__[-1]}, not {quote_value(value)}"
            ) from None
    return converted
