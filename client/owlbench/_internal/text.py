"""Formatting and sanitizing user text for messages, terminals and file names."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator


def escape_unprintable(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that a terminal does not interpret them."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def quote_value(value: object, limit: int = 120) -> str:
    """Return `repr(value)`, truncated to `limit` characters and an ellipsis if it is longer."""
    text = ""
    for fragment in _generate_repr(value, limit):
        text += fragment
        if len(text) > limit:
            return f"{text[:limit]}…"
    return text


def _generate_repr(value: object, limit: int) -> Iterator[str]:
    """Yield `repr(value)` in fragments: with shared references, the full string can be exponentially long."""
    if isinstance(value, (str, bytes)) and len(value) > limit:
        yield repr(value[:limit])
    elif isinstance(value, (dict, list, tuple)) and not hasattr(value, "_fields"):
        brackets = "{}" if isinstance(value, dict) else "[]" if isinstance(value, list) else "()"
        yield brackets[0]
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _generate_repr(item, limit)
            if isinstance(value, dict):
                yield ": "
                yield from _generate_repr(value[item], limit)
        yield ",)" if brackets == "()" and len(value) == 1 else brackets[1]
    else:
        yield repr(value)


def format_list(items: Iterable[object], count: int = 5, separator: str = ", ") -> str:
    """Join the first `count` items and count the remainder, as in `a, b, c and 7 more`."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - count} more" if len(texts) > count else ""
    return separator.join(texts[:count]) + suffix


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` with the singular or plural noun, as in `1 image` or `1,203 classes`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_suggestion(name: str, known_names: Iterable[str], cutoff: float = 0.0) -> str:
    """Return ` (nearest: 'x')` for the closest of `known_names`, or "" if none has similarity `cutoff`."""
    nearest = difflib.get_close_matches(name[:200], list(known_names), n=1, cutoff=cutoff)
    return f" (nearest: {quote_value(nearest[0])})" if nearest else ""


def sanitize_file_stem(name: str) -> str:
    """Return `name` as one safe path component of at most 150 bytes. Different names may collide."""
    stem = re.sub(r"[^\w.+=@ -]", "_", name).encode()[:150].decode(errors="ignore")
    return stem.strip(". ") or "_"


def format_bytes(size: int) -> str:
    """Return `size` bytes in decimal units, as in `0.6 MB` or `30.2 GB`."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def claim_unique_name(name: str, used_names: set[str]) -> str:
    """Return `name`, with a numeric suffix if it is in `used_names`, and add the result to that set.

    `used_names` is case-folded, because some file systems are case-insensitive.
    """
    candidate, number = name, 1
    while fold_case(candidate) in used_names:
        number += 1
        candidate = f"{name}-{number}"
    used_names.add(fold_case(candidate))
    return candidate


def fold_case(text: str) -> str:
    """Return a key that is equal for texts that differ only in letter case or Unicode normalization."""
    return unicodedata.normalize("NFC", text).casefold()


def escape_surrogates(name: str) -> str:
    """Return a file name as valid Unicode: a byte that is not UTF-8 becomes an escape such as `\\udce9`."""
    return name.encode(errors="backslashreplace").decode()
