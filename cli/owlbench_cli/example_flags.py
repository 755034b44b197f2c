"""Parsing of `detect`'s example boxes, written as CLASS=IMAGE:LEFT,TOP,RIGHT,BOTTOM."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from owlbench._internal.text import format_suggestion, quote_value
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import Example, match_names


def parse_examples(
    positives: Sequence[str], negatives: Sequence[str], class_names: Iterable[str]
) -> dict[str, list[Example]]:
    """Return the examples by class. A negative's class must be in `class_names`, or have a positive."""
    examples: dict[str, list[Example]] = {}
    known_names = list(class_names)
    for is_negative, texts in (False, positives), (True, negatives):
        for text in texts:
            name, example = _parse_example(text, is_negative)
            if matches := match_names(known_names, [name]):
                name = matches[name]
            elif is_negative:
                raise InvalidInputError(
                    f"--negative names the class {quote_value(name)}{format_suggestion(name, known_names)}, "
                    "which no -p, -v or -e defines"
                )
            else:
                known_names.append(name)
            examples.setdefault(name, []).append(example)
    return examples


def _parse_example(text: str, is_negative: bool) -> tuple[str, Example]:
    """Split `text` at its last colon, and at the first equals sign that an existing path follows."""
    head, _, box = text.rpartition(":")
    splits = [
        (name, os.path.expanduser(path))  # noqa: PTH111
        for match in re.finditer("=", head)
        if (name := head[: match.start()].strip()) and (path := head[match.end() :])
    ]
    if not splits:
        raise InvalidInputError(
            f"{'--negative' if is_negative else '-e'} must be CLASS=IMAGE:LEFT,TOP,RIGHT,BOTTOM, as in "
            f"scratch=0007.jpg:120,88,190,131, not {quote_value(text, 300)}"
        )
    name, path = next((split for split in splits if os.path.lexists(split[1])), splits[0])
    coordinates: list[Any] = box.strip("[]() ").split(",")  # Example converts and validates them
    return name, Example(path, coordinates, is_negative)
