"""Validating class names and phrases, and matching names that differ in case or separators."""

import unicodedata
from collections.abc import Iterable

from owlbench._internal.text import fold_case, format_suggestion, quote_value
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_TEXT_CHARACTERS

Texts = str | Iterable[str]  # one string is one text, not an iterable of characters


def convert_name_to_phrase(name: str) -> str:
    """Return a class name with its underscores and hyphens replaced by spaces."""
    return " ".join(name.replace("_", " ").replace("-", " ").split()) or name


def match_names(keys: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to the matching one of `keys`, omitting names that have none.

    An exact match is preferred. Otherwise names are compared ignoring letter case, and treating spaces,
    hyphens and underscores as equal.
    """
    exact_keys, unique_names = dict.fromkeys(keys), dict.fromkeys(names)
    normalized_keys = {_normalize_name(key): key for key in reversed(exact_keys) if key not in unique_names}
    matches = (
        {
            name: name if name in exact_keys else normalized_keys.get(_normalize_name(name))
            for name in unique_names
        }
        if exact_keys
        else {}
    )
    return {name: key for name, key in matches.items() if key is not None}


def match_known_names(keys: Iterable[str], names: Iterable[str], source_name: str) -> dict[str, str]:
    """Return `match_names(keys, names)`. For an unmatched key, raise InvalidInputError with `source_name`."""
    keys, names = list(keys), list(names)
    matches = match_names(keys, names)
    matched_keys = set(matches.values())
    for key in keys:
        if key not in matched_keys:
            raise InvalidInputError(
                source_name, f" names an unknown class {quote_value(key)}{format_suggestion(key, names)}"
            )
    return matches


def validate_texts(texts: Texts, kind: str) -> tuple[str, ...]:
    """Return `texts` as a tuple. Raise InvalidInputError if one is blank, too long or not a valid string.

    `kind` is the noun for one text in the error message.
    """
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise InvalidInputError(f"a {kind} must be text, not {quote_value(texts)}")
    text_tuple = (texts,) if isinstance(texts, str) else tuple(texts)
    for text in text_tuple:
        if not isinstance(text, str) or not text.strip():
            raise InvalidInputError(f"a {kind} must be text that is not blank, not {quote_value(text)}")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InvalidInputError(
                f"the {kind} {quote_value(text)} is too long: {len(text):,} characters, over the limit of "
                f"{MAX_TEXT_CHARACTERS:,}, and far more tokens than the text tower takes; use a few words"
            )
        if not text.isascii() and any(unicodedata.category(character) == "Cs" for character in text):
            raise InvalidInputError(f"the {kind} {quote_value(text)} is not valid Unicode")
    return text_tuple


def _normalize_name(name: str) -> str:
    return fold_case(convert_name_to_phrase(name))
