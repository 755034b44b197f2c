"""The validated vocabulary and options of one detect call, shared by every interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from owlbench._internal.text import format_suggestion, quote_value
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_TEXTS
from owlbench.options import DecodeOptions, Options, validate_options
from owlbench.vocabulary import BUILT_IN_TEMPLATES, Texts, Vocabulary, match_known_names, validate_texts
from owlbench.vocabulary.example import ExamplesByClass, validate_examples

_MAX_CACHED_PROMPTS = 5_000  # longer lists are not kept alive by the cache


@dataclass(frozen=True)
class DetectionRequest:
    vocabulary: Vocabulary
    options: DecodeOptions
    class_ids: Sequence[int]  # each class's reported id: its index in the caller's list
    overrides_options: bool = False  # whether the request changed any of the vocabulary's options

    @cached_property
    def hash(self) -> str:
        """The hash of the vocabulary, with its options replaced by `options`."""
        if not self.overrides_options:
            return self.vocabulary.hash
        return replace(self.vocabulary, options=self.options.to_dict()).hash


def make_request(
    prompts: Texts | None, vocabulary: Vocabulary | None, templates: Texts | None, options: Options
) -> DetectionRequest:
    """Return the request for either `prompts` and their `templates`, or a `vocabulary`.

    Raises InvalidInputError if both or neither are set, or if a text or an option is invalid.
    """
    _validate_arguments(prompts, vocabulary, templates)
    if vocabulary is None:
        texts = validate_texts(() if prompts is None else prompts, "prompt")
        template_texts = (
            BUILT_IN_TEMPLATES["photo"] if templates is None else validate_texts(templates, "template")
        )
        build_vocabulary = (
            _build_prompt_vocabulary
            if len(texts) <= _MAX_CACHED_PROMPTS
            else _build_prompt_vocabulary.__wrapped__
        )
        vocabulary, class_ids = build_vocabulary(texts, template_texts)
    elif not vocabulary.classes:
        raise InvalidInputError(
            f"the vocabulary {quote_value(vocabulary.name)} lists no classes; pass prompts, add `classes`, "
            "or use the resolved file that `owlbench evaluate` writes"
        )
    else:
        for name in vocabulary.class_templates.keys() - vocabulary.classes.keys():
            hint = format_suggestion(name, vocabulary.classes)
            raise InvalidInputError(f"class_templates names an unknown class {quote_value(name)}{hint}")
        class_ids = tuple(range(len(vocabulary.classes)))
    vocabulary.validate_examples_resolved()
    decode_options = vocabulary.get_decode_options(**options)
    overrides_options = bool(options) and decode_options != vocabulary.get_decode_options()
    if thresholds := decode_options.class_thresholds:
        matched_keys = match_known_names(thresholds, vocabulary.classes, "class_thresholds")
        decode_options = replace(
            decode_options, class_thresholds={name: thresholds[key] for name, key in matched_keys.items()}
        )
    return DetectionRequest(vocabulary, decode_options, class_ids, overrides_options)


def validate_vocabulary(vocabulary: Vocabulary) -> None:
    """Raise the InvalidInputError that `make_request` would raise once the examples are resolved, if any."""
    make_request(None, replace(vocabulary, examples={}) if vocabulary.examples else vocabulary, None, {})


def combine_examples(
    prompts: Texts | None,
    vocabulary: Vocabulary | str | None,
    templates: Texts | None,
    examples: ExamplesByClass | None,
    options: Options,
) -> tuple[Vocabulary, Sequence[int]] | None:
    """Return one vocabulary for a call's arguments, and its class ids. Return None if there are no examples.

    A class that only `examples` names follows the prompts, or the classes of `vocabulary`. The `tiles` of
    `options` apply to the example images too.
    """
    if not (examples or (isinstance(vocabulary, Vocabulary) and vocabulary.examples)):
        return None
    _validate_arguments(prompts, vocabulary, templates)
    class_ids: Sequence[int]
    if vocabulary is None:
        texts = validate_texts(() if prompts is None else prompts, "prompt")
        templates = BUILT_IN_TEMPLATES["photo"] if templates is None else templates
        vocabulary = Vocabulary(name="prompts", templates=templates)
        class_ids, next_id = (), len(texts)
        if texts:
            vocabulary, class_ids = _build_prompt_vocabulary(texts, vocabulary.templates)
    elif isinstance(vocabulary, Vocabulary):
        class_ids = range(next_id := len(vocabulary.classes))
    else:
        raise InvalidInputError(
            f"examples can be added only to a Vocabulary, not to {quote_value(vocabulary)}; fetch a served "
            "one with get_vocabulary, or read a file with Vocabulary.load"
        )
    if examples:
        merged = dict(vocabulary.examples)
        for name, entries in validate_examples(examples, vocabulary.classes).items():
            merged[name] = merged.get(name, ()) + entries
        vocabulary = replace(vocabulary, examples=merged)
    if tiles := validate_options(options).get("tiles"):
        vocabulary = replace(vocabulary, options=vocabulary.options | {"tiles": tiles})
    return vocabulary, (*class_ids, *range(next_id, next_id + len(vocabulary.classes) - len(class_ids)))


def _validate_arguments(prompts: Texts | None, vocabulary: object, templates: Texts | None) -> None:
    if isinstance(prompts, Mapping):
        raise InvalidInputError(
            "prompts must be a list; pass phrases by class as vocabulary=Vocabulary({...})"
        )
    if vocabulary is not None and (prompts is not None or templates is not None):
        raise InvalidInputError("pass either prompts (with templates, if any) or a vocabulary, not both")


@lru_cache(maxsize=16)
def _build_prompt_vocabulary(
    prompts: tuple[str, ...], templates: tuple[str, ...]
) -> tuple[Vocabulary, tuple[int, ...]]:
    """Return a vocabulary with one class per distinct prompt, and each class's index in `prompts`."""
    if not prompts:
        raise InvalidInputError("pass at least one prompt, or a vocabulary")
    if len(prompts) > MAX_TEXTS:
        raise InvalidInputError(f"{len(prompts):,} prompts are over the limit of {MAX_TEXTS:,}")
    # The tokenizer ignores letter case and spacing, so such duplicates would repeat every detection.
    first_indices: dict[str, int] = {}
    for index, prompt in enumerate(prompts):
        first_indices.setdefault(" ".join(prompt.lower().split()), index)
    classes = {prompts[index]: prompts[index] for index in first_indices.values()}
    return Vocabulary(classes, name="prompts", templates=templates), tuple(first_indices.values())
