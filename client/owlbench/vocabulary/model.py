"""A vocabulary: the classes to detect, their phrases, and the decode options."""

import hashlib
import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from owlbench._internal.files import StrPath, write_atomic
from owlbench._internal.text import format_list, quote_value
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_TEXTS
from owlbench.options import DecodeOptions, Options, serialize_options, validate_options
from owlbench.vocabulary.example import Example, ExamplesByClass, validate_examples
from owlbench.vocabulary.names import Texts, convert_name_to_phrase, match_names, validate_texts

if TYPE_CHECKING:
    from owlbench.vocabulary.learned import LearnedParameters
    from owlbench.vocabulary.second_stage import SecondStage

_MAX_PLACEHOLDERS = 4  # in one template; bounds the length of the prompts

BUILT_IN_TEMPLATES: dict[str, tuple[str, ...]] = {
    "photo": ("a photo of a {}",),
    "bare": ("{}",),
    # The seven CLIP templates that OWL-ViT's authors evaluate with.
    "ensemble": (
        "itap of a {}",
        "a bad photo of the {}",
        "a origami {}",
        "a photo of the large {}",
        "a {} in a video game",
        "art of the {}",
        "a photo of the small {}",
    ),
}


@dataclass(frozen=True, init=False)
class Vocabulary:
    """Classes and their phrases. Each phrase is inserted into every template, and the logits are averaged.

    >>> Vocabulary({"couch": ["couch", "sofa"], "traffic_light": None}).prompts("traffic_light")
    [('a photo of a traffic light',)]
    """

    name: str
    classes: Mapping[str, tuple[str, ...]]  # a class gets the maximum score of its phrases
    templates: tuple[str, ...]
    class_templates: Mapping[str, tuple[str, ...]]  # replace `templates` for some classes
    background: tuple[str, ...]
    examples: Mapping[str, tuple[Example, ...]]  # not yet resolved to learned queries
    options: Options
    learned: "LearnedParameters | None"
    second_stage: "SecondStage | None"
    fitted_on: tuple[str, ...]  # of the tuning and example images: content and `p1:` perceptual hashes

    def __init__(
        self,
        classes: Mapping[str, Texts | None] | Texts = (),
        *,
        name: str = "vocabulary",
        templates: Texts = BUILT_IN_TEMPLATES["photo"],
        class_templates: Mapping[str, Texts] | None = None,
        background: Texts = (),
        examples: ExamplesByClass | None = None,
        options: Options | None = None,
        learned: "LearnedParameters | None" = None,
        second_stage: "SecondStage | None" = None,
        fitted_on: Iterable[str] = (),
    ) -> None:
        phrases_by_class = (
            classes if isinstance(classes, Mapping) else dict.fromkeys(validate_texts(classes, "class"))
        )
        validate_texts(phrases_by_class, "class")
        examples_by_class = validate_examples(examples, phrases_by_class) if examples else {}
        if new_classes := [key for key in examples_by_class if key not in phrases_by_class]:
            phrases_by_class = {**phrases_by_class, **dict.fromkeys(new_classes)}
        vars(self).update(
            name=validate_texts([name], "vocabulary name")[0],
            classes={key: _validate_phrases(key, phrases) for key, phrases in phrases_by_class.items()},
            templates=_validate_templates(templates),
            class_templates={
                key: _validate_templates(texts) for key, texts in (class_templates or {}).items()
            },
            background=_deduplicate_texts(validate_texts(background, "background prompt")),
            examples=examples_by_class,
            options=validate_options(options or {}),
            learned=learned,
            second_stage=second_stage,
            fitted_on=tuple(fitted_on),
        )
        self._validate_text_count()
        for description, part in ("learned queries", learned), ("a second stage", second_stage):
            if part and (unknown_classes := set(filter(None, part.classes)) - set(self.classes)):
                raise InvalidInputError(
                    f"{description} for unknown classes: {format_list(sorted(unknown_classes))}"
                )

    @classmethod
    def load(cls, source: "VocabularySource") -> "Vocabulary":
        """Return a built-in vocabulary (`photo`, `bare`, `ensemble`), a YAML file's, or `source` itself."""
        if isinstance(source, Vocabulary):
            return source
        if isinstance(source, str) and source in BUILT_IN_TEMPLATES:
            return cls(name=source, templates=BUILT_IN_TEMPLATES[source])
        if not Path(source).exists():
            raise InvalidInputError(
                f"vocabulary {quote_value(str(source))} is neither a file nor one of "
                f"{', '.join(BUILT_IN_TEMPLATES)}"
            )
        from owlbench.vocabulary.file import read_vocabulary  # PyYAML is slow to import

        return read_vocabulary(Path(source), cls)

    def save(self, path: StrPath) -> None:
        """Write this vocabulary atomically, as one YAML file. Example images are referred to by path."""
        from owlbench.vocabulary.file import format_vocabulary

        write_atomic(Path(path), format_vocabulary(self, Path(path).parent))

    def prompts(self, name: str) -> list[tuple[str, ...]]:
        """Return the prompts of the class `name`: a tuple for each phrase, with one prompt per template."""
        return _fill_templates(self.classes[name], self.class_templates.get(name, self.templates))

    def get_background_prompts(self) -> list[tuple[str, ...]]:
        return _fill_templates(self.background, self.templates)

    def get_decode_options(self, **overrides: Any) -> DecodeOptions:
        """Return the default options, overridden by this vocabulary's and then by `overrides`."""
        return DecodeOptions().merge_options(self.options).merge_options(overrides)

    def validate_examples_resolved(self) -> None:
        """Raise InvalidInputError if this vocabulary has `examples`, which its queries would not include."""
        if self.examples:
            raise InvalidInputError(
                f"the vocabulary {quote_value(self.name)} has example boxes that are not resolved; "
                "pass it to `resolve_examples` first"
            )

    def resolve(self, names: Sequence[str], **overrides: Any) -> "Vocabulary":
        """Return a copy with exactly the classes in `names`, and every option set explicitly."""
        options = self.get_decode_options(**overrides)
        class_keys = match_names(self.classes, names)
        new_names = {key: name for name, key in class_keys.items()}
        threshold_keys = match_names(options.class_thresholds, names)
        options = replace(
            options,
            class_thresholds={name: options.class_thresholds[key] for name, key in threshold_keys.items()},
        )
        return replace(
            self,
            classes={
                name: self.classes[class_keys[name]]
                if name in class_keys
                else (convert_name_to_phrase(name),)
                for name in names
            },
            class_templates={
                name: self.class_templates[key]
                for name, key in match_names(self.class_templates, names).items()
            },
            examples={new_names[key]: entries for key, entries in self.examples.items() if key in new_names},
            options=options.to_dict(),
            learned=self.learned and self.learned.rename_classes(new_names),
            second_stage=self.second_stage and self.second_stage.rename_classes(new_names),
        )

    @cached_property
    def hash(self) -> str:
        """A hash of all that affects detections, which excludes `name` and `fitted_on`."""
        texts = [list(self.classes.items()), self.templates, self.class_templates, self.background]
        options = serialize_options(self.get_decode_options().to_dict())
        digest = hashlib.sha256(json.dumps([texts, options], sort_keys=True).encode())
        if self.learned:
            digest.update(self.learned.weights.encode() + self.learned.packed)
        if stage := self.second_stage:
            digest.update(json.dumps([stage.classes, astuple(stage.settings), stage.weights.digest]).encode())
        for name in filter(self.examples.__contains__, self.classes):
            boxes = [(example.file.digest, example.box, example.negative) for example in self.examples[name]]
            digest.update(json.dumps([name, boxes]).encode())
        return digest.hexdigest()[:16]

    @property
    def cache_key(self) -> Hashable:
        """A key that covers `name` and `fitted_on` too, which a resolved copy inherits."""
        return self.name, self.hash, self.fitted_on

    @property
    def array_bytes(self) -> int:
        """The size of the learned arrays and the second stage's weights."""
        learned, stage = self.learned, self.second_stage
        return (len(learned.packed) if learned else 0) + (len(stage.weights.data) if stage else 0)

    def _validate_text_count(self) -> None:
        text_count = len(self.background) * len(self.templates) + sum(
            len(phrases) * len(self.class_templates.get(name, self.templates))
            for name, phrases in self.classes.items()
        )
        if text_count > MAX_TEXTS:
            raise InvalidInputError(
                f"{text_count:,} texts (phrases × templates) are over the limit of {MAX_TEXTS:,}; use fewer"
            )


VocabularySource = Vocabulary | StrPath  # a vocabulary, a built-in name, or a file


def _deduplicate_texts(texts: tuple[str, ...]) -> tuple[str, ...]:
    return texts if len(texts) < 2 else tuple(dict.fromkeys(texts))


def _validate_phrases(name: str, phrases: Texts | None) -> tuple[str, ...]:
    if phrases is None:
        return (convert_name_to_phrase(name),)
    try:
        return _deduplicate_texts(validate_texts(phrases, "prompt")) or (convert_name_to_phrase(name),)
    except InvalidInputError as error:
        raise InvalidInputError(f"class {quote_value(name)}: {error}") from None


def _validate_templates(templates: Texts) -> tuple[str, ...]:
    template_texts = validate_texts(templates, "template")
    if not template_texts:
        raise InvalidInputError("at least one template is required; '{}' leaves prompts unchanged")
    for template in template_texts:
        if "{}" not in template:
            raise InvalidInputError(
                f"the template {quote_value(template)} has no {{}} placeholder for the prompt"
            )
        if template.count("{}") > _MAX_PLACEHOLDERS:
            raise InvalidInputError(
                f"the template {quote_value(template)} has over {_MAX_PLACEHOLDERS} {{}} placeholders"
            )
    return template_texts


def _fill_templates(phrases: Iterable[str], templates: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(template.replace("{}", phrase) for template in templates) for phrase in phrases]


def is_vocabulary_name(source: str) -> bool:
    """Return whether `source` names a built-in or served vocabulary, as opposed to a file."""
    return source in BUILT_IN_TEMPLATES or not (Path(source).is_file() or source.endswith((".yaml", ".yml")))
