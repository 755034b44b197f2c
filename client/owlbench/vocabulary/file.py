"""The vocabulary file format. Users keep these files: a change needs a new FORMAT and a migration."""

import base64
import binascii
import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from owlbench._internal.text import quote_value
from owlbench._internal.validation import validate_keys
from owlbench._internal.yaml_file import QUOTING_HINT, format_yaml, read_yaml
from owlbench.errors import InvalidInputError
from owlbench.options import DecodeOptions, serialize_options, validate_options
from owlbench.vocabulary.examples_section import format_examples, parse_examples
from owlbench.vocabulary.learned import LearnedParameters
from owlbench.vocabulary.second_stage import NetworkWeights, SecondStage, SecondStageSettings

if TYPE_CHECKING:
    from owlbench.vocabulary.model import Vocabulary

FORMAT = 2  # adds `examples` and the second stage; a vocabulary with neither is written as format 1

_Texts = str | list[str]


class _LearnedSection(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    weights: str
    checksum: str
    arrays: bytes


class _SecondStageSection(msgspec.Struct, forbid_unknown_fields=True):
    classes: tuple[str, ...]
    settings: dict[str, str]
    checksum: str


class _VocabularyFile(msgspec.Struct):
    name: str | None = None
    templates: _Texts | None = None
    classes: dict[str, _Texts | None] | list[str] | None = None
    class_templates: dict[str, _Texts] | None = None
    background: _Texts | None = None
    examples: object = None
    fitted_on: str = ""
    learned: _LearnedSection | None = None
    second_stage: _SecondStageSection | None = None
    second_stage_weights: str | None = None


_KEYS = ("format", *_VocabularyFile.__struct_fields__, *DecodeOptions.__annotations__)


def read_vocabulary(path: Path, vocabulary_type: type["Vocabulary"]) -> "Vocabulary":
    """Return the vocabulary in a YAML file, or raise an InvalidInputError that names `path`."""
    content: object = read_yaml(path, object)
    try:
        return _parse_vocabulary(content, path, vocabulary_type)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{path}: {error}. {QUOTING_HINT}") from error
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from error


def format_vocabulary(vocabulary: "Vocabulary", directory: Path | None = None) -> str:
    """Return `vocabulary` as YAML, omitting empty fields. Example paths are relative to `directory`."""
    stage = vocabulary.second_stage
    options = serialize_options(vocabulary.options)
    if options.get("nms", 0) is None:
        options["nms"] = "none"
    content: dict[str, Any] = {
        "format": FORMAT if stage or vocabulary.examples else 1,
        "name": vocabulary.name,
        # Precedes the other keys, and the weights follow them, so that truncation between them is detected.
        "second_stage": stage
        and {
            "classes": list(stage.classes),
            "settings": asdict(stage.settings),
            "checksum": _compute_stage_checksum(stage.classes, stage.weights),
        },
        "templates": list(vocabulary.templates),
        "classes": {
            name: texts[0] if len(texts) == 1 else list(texts) for name, texts in vocabulary.classes.items()
        },
        "class_templates": {name: list(texts) for name, texts in vocabulary.class_templates.items()},
        "background": list(vocabulary.background),
        "examples": format_examples(vocabulary.examples, directory),
        **options,
    }
    parts = [format_yaml({key: value for key, value in content.items() if value or key in options})]
    # Long values bypass the YAML writer, which takes seconds for each megabyte.
    if vocabulary.fitted_on:
        parts.append(f"fitted_on: {json.dumps(' '.join(vocabulary.fitted_on))}\n")
    if learned := vocabulary.learned:
        checksum = _compute_checksum(vocabulary, learned)
        section = {"model": learned.model, "weights": learned.weights, "checksum": checksum}
        parts.append(format_yaml({"learned": section}))
        parts.append(f"  arrays: {base64.b64encode(learned.packed).decode()}\n")
    if stage:
        parts.append(f"second_stage_weights: {base64.b64encode(stage.weights.data).decode()}\n")
    return "".join(parts)


def _parse_vocabulary(content: object, path: Path, vocabulary_type: type["Vocabulary"]) -> "Vocabulary":
    if not isinstance(content, dict):
        raise InvalidInputError(
            "a vocabulary is a mapping of keys; put its names under one, as in `classes: [cat, dog]`"
        )
    if not content:
        raise InvalidInputError("the file is empty; add `classes`, `templates` or both")
    if content.get("format", "1") not in map(str, range(1, FORMAT + 1)):
        raise InvalidInputError(
            f"its format is {quote_value(content['format'])}, and this release reads 1 to {FORMAT}; "
            "upgrade owlbench"
        )
    validate_keys(content, _KEYS, "key")
    file = msgspec.convert(content, _VocabularyFile)
    section = file.learned
    vocabulary = vocabulary_type(
        file.classes or (),
        name=path.stem if file.name is None else file.name,
        **{} if file.templates is None else {"templates": file.templates},
        class_templates=file.class_templates,
        background=file.background or (),
        examples=parse_examples(file.examples, path.parent) if file.examples else None,
        options=validate_options(
            {key: content[key] for key in DecodeOptions.__annotations__ if key in content}
        ),
        learned=LearnedParameters.from_bytes(section.model, section.weights, section.arrays)
        if section
        else None,
        second_stage=_parse_second_stage(file.second_stage, file.second_stage_weights),
        fitted_on=file.fitted_on.split(),
    )
    if (
        section
        and vocabulary.learned
        and section.checksum != _compute_checksum(vocabulary, vocabulary.learned)
    ):
        raise InvalidInputError(
            "its learned queries, or the prompts that they replace, were changed after tuning; "
            "tune again, or delete the `learned` section to use the prompts"
        )
    return vocabulary


def _parse_second_stage(section: _SecondStageSection | None, text: str | None) -> SecondStage | None:
    if section is None and text is None:
        return None
    if section and text:
        with suppress(binascii.Error, UnicodeError):
            weights = NetworkWeights(base64.b64decode(text.encode("ascii")))
            if section.checksum == _compute_stage_checksum(section.classes, weights):
                return SecondStage(
                    section.classes, SecondStageSettings.from_strings(section.settings), weights
                )
    raise InvalidInputError(
        "its second stage is incomplete, or was changed after tuning: the file was truncated or edited; copy "
        "it again, or delete both `second_stage` and `second_stage_weights` to use the first stage alone"
    )


def _compute_stage_checksum(classes: tuple[str, ...], weights: NetworkWeights) -> str:
    return hashlib.sha256(json.dumps([classes, weights.digest]).encode()).hexdigest()[:16]


def _compute_checksum(vocabulary: "Vocabulary", learned: LearnedParameters) -> str:
    """Hash the learned arrays and the prompts that they replace, since editing those has no effect."""
    prompts_json = json.dumps([vocabulary.prompts(name) for name in learned.classes])
    return hashlib.sha256(prompts_json.encode() + learned.packed).hexdigest()[:16]
