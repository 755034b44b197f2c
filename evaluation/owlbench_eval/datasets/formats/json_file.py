"""Typed decoding of JSON files, with errors that locate the cause."""

import json
import re
from mmap import mmap

import msgspec

from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError

_EXCERPT_BYTES = 20
_SURROGATE_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\udc..)", re.IGNORECASE)
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_NOT_UTF8 = "{} is not UTF-8 text; save it as UTF-8"


class MalformedJsonError(InvalidInputError):
    """A file is not JSON, whatever the schema."""


def convert_to_utf8[Data: (bytes, bytes | mmap)](data: Data, source: object) -> Data:
    """Return JSON `data` in UTF-8 without a byte-order mark, or raise `MalformedJsonError`."""
    encoding = json.detect_encoding(data[:4])
    try:
        return data if encoding == "utf-8" else str(data, encoding).encode()
    except UnicodeDecodeError as error:
        raise MalformedJsonError(_NOT_UTF8.format(source)) from error


def _escape_lone_surrogates(data: bytes | mmap) -> bytes:
    """Return JSON `data` with each lone surrogate as the text that `escape_surrogates` gives.

    `json` writes those for a file name that is not UTF-8, and msgspec rejects them.
    """
    return _SURROGATE_ESCAPE.sub(lambda match: b"\\" * bool(match[1]) + match[0], data)


def restore_surrogates(file_name: str) -> str:
    """Return a decoded `file_name` as the file system has it, by reversing `_escape_lone_surrogates`."""
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), file_name)


def decode_json[T](data: bytes | mmap, schema: type[T], source: object, expected: str) -> T:
    """Decode `data` as `schema`, accepting a byte-order mark, numbers as strings and lone surrogates.

    Raises `MalformedJsonError` for a syntax or encoding error, and `InvalidInputError` for a schema
    mismatch. `expected` describes the schema in the message.
    """
    data = convert_to_utf8(data, source)
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{source}: {error}. It should be {expected}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if "surrogate" in str(error) and len(escaped := _escape_lone_surrogates(data)) > len(data):
            return decode_json(escaped, schema, source, expected)
        if isinstance(error, UnicodeDecodeError) or "UTF-8" in str(error):
            raise MalformedJsonError(_NOT_UTF8.format(source)) from error
        cause = _describe_syntax_error(data, str(error))
        raise MalformedJsonError(f"{source} is not valid JSON: {cause}. It should be {expected}") from error


def _describe_syntax_error(data: bytes | mmap, message: str) -> str:
    """Add the line number and an excerpt to msgspec's `message`, which has only a byte offset."""
    if not (match := re.search(r"\(byte (\d+)\)", message)):
        return message
    offset = int(match[1])
    line_number = data[:offset].count(b"\n") + 1
    excerpt = data[max(offset - _EXCERPT_BYTES, 0) : offset + _EXCERPT_BYTES].decode(errors="replace")
    if data[offset : offset + 3] in (b"NaN", b"Inf"):  # Python's `json` writes these by default
        message = "NaN and Infinity are not JSON values, so write null or a finite number"
    return f"{message.removeprefix('JSON is malformed: ')} at line {line_number}, near {quote_value(excerpt)}"
