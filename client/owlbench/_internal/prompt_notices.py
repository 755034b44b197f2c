"""Notices about prompts that are valid, but that the model is unlikely to read as the user intends."""

import logging
import re
import unicodedata
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING

from owlbench._internal.text import format_list, quote_value

if TYPE_CHECKING:
    from owlbench.vocabulary import Vocabulary

ListFormatter = Callable[[list[str]], str]  # spells several prompts in the syntax of one interface

# Other detectors' list syntax. It excludes `1,000`, and the full stops in `2.5` and `St. Bernard`.
_LIST_SEPARATOR = re.compile(
    r"[;|\n\uff0c\uff1b\u3001\u3002]|(?<!\d),|,(?!\d)|\s\.(?!\d)|(?<=[^\W\d]{3})\.|\.(?=\s.*\.\s*$)"
)
_FIRST_NON_LATIN_LETTER = "\u0370"  # where Greek starts
_MAX_CHECKED_HASHES = 1_024

_checked_hashes: set[str] = set()


def make_prompt_notices(vocabulary: "Vocabulary", format_prompts: ListFormatter = quote_value) -> list[str]:
    """Return a notice for the phrases that look like lists, and one for the texts in a non-Latin script."""
    learned_classes = set(vocabulary.learned.classes if vocabulary.learned else ())
    class_phrases = (texts for name, texts in vocabulary.classes.items() if name not in learned_classes)
    phrases = dict.fromkeys(chain(*class_phrases, vocabulary.background))
    templates = dict.fromkeys(chain(vocabulary.templates, *vocabulary.class_templates.values()))
    notices = []
    if lists := [phrase for phrase in phrases if len(_split_list(phrase)) > 1]:
        notices.append(
            f"{format_list(map(quote_value, lists))} {'was' if len(lists) == 1 else 'were each'} read as one "
            f"prompt, not as a list. To give several, write {format_prompts(_split_list(lists[0]))}"
        )
    if non_latin_texts := list(filter(_has_non_latin_letter, phrases | templates)):
        notices.append(
            "The model reads English, and text in another script usually scores near 0. "
            f"Translate {format_list(map(quote_value, non_latin_texts))}."
        )
    return notices


def log_prompt_notices(vocabulary: "Vocabulary", format_prompts: ListFormatter = quote_value) -> None:
    """Log `make_prompt_notices` as warnings, unless an earlier call did so for an equal `vocabulary`."""
    if vocabulary.hash in _checked_hashes:
        return
    if len(_checked_hashes) >= _MAX_CHECKED_HASHES:
        _checked_hashes.clear()
    _checked_hashes.add(vocabulary.hash)
    for notice in make_prompt_notices(vocabulary, format_prompts):
        logging.getLogger("owlbench").warning("%s", notice)


def _split_list(phrase: str) -> list[str]:
    items = (item.strip().strip("[]'\". ") for item in _LIST_SEPARATOR.split(phrase))
    return [item for item in items if item]


def _has_non_latin_letter(text: str) -> bool:
    return not text.isascii() and any(
        character >= _FIRST_NON_LATIN_LETTER
        and character.isalpha()
        and "LATIN" not in unicodedata.name(character, "")
        for character in text
    )
