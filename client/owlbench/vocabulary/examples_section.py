"""The `examples` section of a vocabulary file. Its paths are relative to the file's directory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench.vocabulary.example import Example, validate_example_count

_LAYOUT_HINT = (
    "a class has a list of {image: PATH, box: [LEFT, TOP, RIGHT, BOTTOM]}, with `negative: true` or not"
)


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    image: str
    box: list[str]
    negative: bool = False


def parse_examples(section: object, directory: Path) -> dict[str, list[Example]]:
    """Return the examples in `section`, with their images read from `directory`."""
    try:
        values = msgspec.convert(section, dict[str, _Entry | list[_Entry]], strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"examples: {error}; {_LAYOUT_HINT}") from error
    entries = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    validate_example_count(sum(map(len, entries.values())))
    examples = {}
    for name, class_entries in entries.items():
        try:
            examples[name] = [
                Example(_find_image(entry.image, directory), entry.box, entry.negative)  # type: ignore[arg-type]
                for entry in class_entries
            ]
        except ValueError as error:  # also for a path that contains a null character
            raise InvalidInputError(f"class {quote_value(name)}: {error}") from error
    return examples


def format_examples(examples: Mapping[str, Sequence[Example]], directory: Path | None) -> dict[str, Any]:
    """Return the section for a file in `directory`. Without one, the paths are absolute."""
    return {
        name: [_format_example(name, example, directory) for example in entries]
        for name, entries in examples.items()
    }


def _find_image(text: str, directory: Path) -> Path:
    path = directory / os.path.expanduser(text)  # noqa: PTH111  (Path.expanduser raises for `~1.jpg`)
    return directory / text.replace("\\", "/") if "\\" in text and not path.exists() else path


def _format_example(class_name: str, example: Example, directory: Path | None) -> dict[str, Any]:
    if not isinstance(example.image, Path):
        raise InvalidInputError(
            f"an example image of {quote_value(class_name)} is not a file, so it cannot be saved; give its "
            "path, or save the vocabulary that `resolve_examples` returns"
        )
    # Both directories are resolved, because `..` leaves a symbolic link's target and not its parent.
    path = example.image.parent.resolve() / example.image.name
    if directory and path.drive == directory.resolve().drive:
        path = path.relative_to(directory.resolve(), walk_up=True)
    box = [int(value) if value.is_integer() else value for value in example.box]
    return {"image": path.as_posix(), "box": box} | ({"negative": True} if example.negative else {})
