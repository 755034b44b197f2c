"""YAML files whose scalars are read as strings, so that `no`, `on` and `010` are valid class names."""

from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from owlbench._internal.files import StrPath, read_text
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_YAML_BYTES, MAX_YAML_NODES

QUOTING_HINT = 'Text that contains {}, [], # or a colon needs quotes, as in "a photo of a {}".'

_MAX_DEPTH = 32
_MAX_TAG_DIRECTIVES = 1_000  # libyaml's time is quadratic in their count
_TAG_PREFIX = "tag:yaml.org,2002:"
_TAGS = {None, "!"} | {
    _TAG_PREFIX + name for name in ("str", "bool", "int", "float", "timestamp", "null", "seq", "map", "omap")
}
_BOOLEAN_TEXTS = ("y", "n", "yes", "no", "on", "off")  # in YAML 1.1
_NULL_TEXTS = ("", "~", "null", "Null", "NULL")


def read_yaml[T](path: StrPath, content_type: type[T]) -> T:
    """Return a YAML file's content as `content_type`, any msgspec type, or raise InvalidInputError.

    A scalar is converted to a number only where `content_type` declares one.
    """
    content = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    try:
        return msgspec.convert({} if content is None else content, content_type, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{path}: {error}") from error


def parse_yaml(text: str, path: StrPath) -> object:
    """Return the document in `text` as dicts, lists, strings and None. Errors name `path`."""
    if text.count("%TAG") > _MAX_TAG_DIRECTIVES:
        raise InvalidInputError(f"{path} is too large: it has over {_MAX_TAG_DIRECTIVES:,} %TAG directives")
    try:
        return _DocumentBuilder(text, path).build_document()
    except yaml.MarkedYAMLError as error:
        problem = f"{_quote_line(text, error.problem_mark)}: {error.problem}"
        if error.context and error.context_mark.line != error.problem_mark.line:
            problem += f" {error.context} from {_quote_line(text, error.context_mark)}"
        raise InvalidInputError(f"{path} is not valid YAML: {problem}\n{QUOTING_HINT}") from error
    except (yaml.YAMLError, UnicodeError) as error:  # a control character, or a tag that is not UTF-8
        raise InvalidInputError(f"{path} is not valid YAML: {str(error).partition('\n')[0]}") from error


def _quote_line(text: str, mark: Any) -> str:
    """Return the number and content of the line at `mark`, with any tab or no-break space escaped."""
    start = text.rfind("\n", 0, mark.index) + 1
    return f"line {mark.line + 1}, {quote_value(text[start : start + 200].partition('\n')[0])}"


class _DocumentBuilder:
    """Builds values from libyaml's events, and raises as soon as their size, aliases expanded, is too large.

    PyYAML's own loaders have no limit on size or depth, and ignore a repeated key.
    """

    def __init__(self, text: str, path: StrPath) -> None:
        self._get_event, self._path = yaml.CBaseLoader(text).get_event, path
        self._anchors: dict[str, tuple[object, int, int]] = {}  # the value, its node and character counts
        self._node_count = self._character_count = 0

    def build_document(self) -> object:
        self._get_event()  # the start of the stream
        if isinstance(self._get_event(), yaml.StreamEndEvent):
            return None
        content = self._build_value(self._get_event(), 0)
        self._get_event()  # the end of the document
        if not isinstance(event := self._get_event(), yaml.StreamEndEvent):
            raise self._make_error(event, "found a second document; remove the `---` between them")
        return content

    def _build_value(self, event: Any, depth: int) -> object:
        """Return the value that starts with `event`, and consume its other events."""
        value: object
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"the alias is inside its own anchor, or has none. {QUOTING_HINT}"
                raise self._make_error(event, problem)
            value, node_count, character_count = self._anchors[event.anchor]
            self._add_size(node_count, character_count)
            return value
        if event.tag not in _TAGS:
            raise self._make_error(event, f"the tag {quote_value(event.tag)} is not supported; remove it")
        if depth > _MAX_DEPTH:
            raise self._make_error(event, f"it is nested over {_MAX_DEPTH} levels deep")
        node_count, character_count = self._node_count, self._character_count
        if isinstance(event, yaml.ScalarEvent):
            is_null = event.tag == f"{_TAG_PREFIX}null" or (event.implicit[0] and event.value in _NULL_TEXTS)
            value = None if is_null else event.value
            self._add_size(1, len(event.value))
        else:
            self._add_size(1, 0)
            if isinstance(event, yaml.MappingStartEvent):
                value = self._build_mapping(self._iter_child_events(), depth + 1)
            elif event.tag == f"{_TAG_PREFIX}omap":
                value = self._build_mapping(self._iter_omap_key_events(), depth + 1)
            else:
                value = [self._build_value(child, depth + 1) for child in self._iter_child_events()]
        if event.anchor:
            size = self._node_count - node_count, self._character_count - character_count
            self._anchors[event.anchor] = value, *size
        return value

    def _build_mapping(self, key_events: Iterator[Any], depth: int) -> dict[object, object]:
        merged: dict[object, object] = {}
        entries: dict[object, object] = {}
        for event in key_events:
            key, value = self._build_value(event, depth), self._build_value(self._get_event(), depth)
            if not isinstance(key, str | None):
                raise self._make_error(event, f"a key must be text, not {quote_value(key)}. {QUOTING_HINT}")
            if key in entries:
                raise self._make_error(event, f'found duplicate key "{quote_value(str(key)).strip("'")}"')
            if key != "<<" or getattr(event, "style", None):
                entries[key] = value
                continue
            for mapping in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(mapping, dict):
                    raise self._make_error(event, f"`<<` merges mappings, not {quote_value(mapping)}")
                merged |= mapping
        return merged | entries

    def _iter_child_events(self) -> Iterator[Any]:
        while not isinstance(event := self._get_event(), yaml.CollectionEndEvent):
            yield event

    def _iter_omap_key_events(self) -> Iterator[Any]:
        for event in self._iter_child_events():
            if not isinstance(event, yaml.MappingStartEvent):
                raise self._make_error(event, "each entry of an !!omap must be `key: value`")
            yield from self._iter_child_events()

    def _add_size(self, node_count: int, character_count: int) -> None:
        self._node_count += node_count
        self._character_count += character_count
        if self._node_count > MAX_YAML_NODES or self._character_count > MAX_YAML_BYTES:
            raise InvalidInputError(
                f"{self._path} is too large: the limits are {MAX_YAML_NODES:,} values and "
                f"{MAX_YAML_BYTES:,} characters, with aliases expanded; use fewer entries or aliases"
            )

    def _make_error(self, event: Any, problem: str) -> InvalidInputError:
        line_number = event.start_mark.line + 1
        return InvalidInputError(f"{self._path} is not valid YAML: line {line_number}: {problem}")


class _TextDumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow)  # also indents a list under its key

    def represent_text(self, text: str) -> object:
        # Other programs read `no` as false, `1e3` as a number, or a raw U+0085 as a line break.
        is_ambiguous = text.lstrip("+-.")[:1].isdigit() or text.lower() in _BOOLEAN_TEXTS
        style = '"' if is_ambiguous or not text.isprintable() else None
        return self.represent_scalar(f"{_TAG_PREFIX}str", text, style=style)


_TextDumper.add_representer(str, _TextDumper.represent_text)


def format_yaml(content: dict[str, Any]) -> str:
    """Return `content` as block-style YAML, with its keys in insertion order."""
    text: str = yaml.dump(content, Dumper=_TextDumper, sort_keys=False, allow_unicode=True, width=2**30)
    return text
