"""The phrases and templates that the prompt search may choose from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from owlbench.encoder import Encoder
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import BUILT_IN_TEMPLATES, Vocabulary
from owlbench_eval.progress import logger
from owlbench_server.postprocessing.queries import make_queries

PromptSelection = NDArray[np.intp]  # (C, 2) each class's phrase index and template index


@dataclass(frozen=True, eq=False)
class PromptSearchSpace:
    """Up to P phrases for each of C classes, and T templates. Index 0 of each is that of `initial`."""

    initial: Vocabulary
    phrases: Sequence[Sequence[tuple[str, ...]]]  # (C, up to P)
    templates: Mapping[str, tuple[str, ...]]  # by label

    @property
    def shape(self) -> tuple[int, int]:
        return max(map(len, self.phrases)), len(self.templates)

    def make_uniform_vocabulary(self, phrase_index: int, template_index: int) -> Vocabulary:
        """Return the vocabulary with the same indices for all classes; phrase 0 if a class has too few."""
        selection = [(phrase_index * (phrase_index < len(each)), template_index) for each in self.phrases]
        return self.make_vocabulary(np.array(selection))

    def make_vocabulary(self, selection: PromptSelection) -> Vocabulary:
        """Return the vocabulary of `selection`, with the most frequent template as its default."""
        templates, names = list(self.templates.values()), self.initial.classes
        default = templates[np.bincount(selection[:, 1]).argmax()]
        class_templates = {
            name: templates[index] if index else self.initial.class_templates.get(name, templates[0])
            for name, index in zip(names, selection[:, 1], strict=True)
        }
        return replace(
            self.initial,
            classes={
                name: phrases[index]
                for name, phrases, index in zip(names, self.phrases, selection[:, 0], strict=True)
            },
            templates=default,
            class_templates={name: texts for name, texts in class_templates.items() if texts != default},
        )


def make_search_space(
    initial: Vocabulary, candidates: Mapping[str, Sequence[str]], templates: Sequence[str], encoder: Encoder
) -> PromptSearchSpace:
    """Return the space of the initial prompts, `candidates`, `templates` and the built-in templates.

    Raises InvalidInputError if a prompt is too long, unless it is so only in a built-in template, which is
    then omitted.
    """
    phrases = [
        list(dict.fromkeys([initial_phrases, *((phrase,) for phrase in candidates.get(name, ()))]))
        for name, initial_phrases in initial.classes.items()
    ]
    labels = {texts: name for name, texts in BUILT_IN_TEMPLATES.items()}
    # With per-class templates, the initial vocabulary equals no single template, and needs a separate label.
    initial_label = "start" if initial.class_templates else labels.get(initial.templates, "start")
    space = _validate_last_template(
        PromptSearchSpace(initial, phrases, {initial_label: initial.templates}), encoder
    )
    requested = [(template,) for template in templates]
    for texts in dict.fromkeys([*requested, *labels]):
        if texts == initial.templates and not initial.class_templates:
            continue
        try:
            space = _validate_last_template(
                replace(space, templates={**space.templates, labels.get(texts, texts[0]): texts}), encoder
            )
        except InvalidInputError:
            if texts in requested:
                raise
            logger.info("The template %s is not tried: a phrase is too long in it", labels[texts])
    return space


def _validate_last_template(space: PromptSearchSpace, encoder: Encoder) -> PromptSearchSpace:
    """Return `space` after encoding every phrase in its last template, which raises if one is too long."""
    phrase_count, template_count = space.shape
    for phrase_index in range(phrase_count):
        make_queries(space.make_uniform_vocabulary(phrase_index, template_count - 1), encoder)
    return space
