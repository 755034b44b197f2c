"""A compiled parser for the plain layout of COCO results, which creates no Python object per row.

Plain: a non-empty list of objects with exactly the keys `image_id`, `category_id` (integers), `bbox` and
`score` (numbers), in any order and with any whitespace. On such input the values equal msgspec's bit for bit.
The kernels need no bounds checks: the data ends in `}` and `]`, and that `]` stops every loop.
"""

import re
from collections.abc import Callable
from typing import cast

import msgspec
import numba
import numpy as np
from numpy.typing import NDArray

from owlbench_eval.datasets.results.table import ResultsTable
from owlbench_eval.datasets.results.writer import PlainRow

Bytes = NDArray[np.uint8]

_KEYS = (b'"image_id"', b'"category_id"', b'"bbox"', b'"score"')
_KEY_BYTES = np.array([list(key.ljust(16, b"\0")) for key in _KEYS], np.uint8)
_IMAGE_KEY, _CLASS_KEY, _BOX_KEY, _SCORE_KEY = range(4)
_MIN_ROW_BYTES = len('{"image_id":1,"category_id":1,"bbox":[1,1,1,1],"score":1}')
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # all exact
_MAX_MANTISSA = 10**17  # another digit still fits in 63 bits
_WHITESPACE_BITS = sum(1 << byte for byte in b" \t\r\n")
_SPACE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _NINE, _COLON, _LOWER_E = b" +,-.09:e"
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


def scan_plain_results(data: bytes, source: str) -> ResultsTable | None:
    """Return the table of `data`, or None if it is not in the plain layout."""
    if not re.search(rb"\}[ \t\r\n]*\][ \t\r\n]*\Z", data[-64:]):
        return None
    capacity = len(data) // _MIN_ROW_BYTES + 1  # pages that are never written cost nothing
    codes, offsets = np.empty((2, capacity), np.int32), np.empty((capacity, 2), np.int64)
    boxes, scores, keys = np.empty((capacity, 4)), np.empty(capacity), np.empty((2, capacity), np.int64)
    count, image_count, class_count, deferred_count = _scan_rows(
        np.frombuffer(data, np.uint8), codes, keys, boxes, scores, offsets
    )
    if not count:
        return None
    decoder = msgspec.json.Decoder(PlainRow)
    for index, start in offsets[:deferred_count].tolist():
        try:
            row = decoder.decode(data[start : data.index(b"}", start) + 1])
        except msgspec.DecodeError:  # a number out of range
            return None
        boxes[index], scores[index] = row.bbox, row.score
    image_keys, class_keys = keys[0, :image_count].tolist(), keys[1, :class_count].tolist()
    return ResultsTable(
        source, image_keys, class_keys, codes[0, :count], codes[1, :count], boxes[:count], scores[:count]
    )


def _compile[F: Callable[..., object]](function: F) -> F:
    """Compile `function` for inlining: a call would cost more than parsing a token."""
    return cast(F, numba.njit(function, cache=True, error_model="numpy", forceinline=True))


@_compile
def _get_byte(data: Bytes, offset: int) -> int:
    return int(np.int64(data[np.uint64(offset)]))  # an unsigned index needs no check for negative values


@_compile
def _skip_space(data: Bytes, offset: int) -> int:
    byte = _get_byte(data, offset)
    while byte <= _SPACE and _WHITESPACE_BITS >> byte & 1:
        offset += 1
        byte = _get_byte(data, offset)
    return offset


@_compile
def _scan_digits(data: Bytes, offset: int, value: int) -> tuple[int, int]:
    """Append the digits at `offset` to `value`. Return the end offset, and the value or -1 on overflow."""
    byte = _get_byte(data, offset)
    while _ZERO <= byte <= _NINE:
        value = value * 10 + byte - _ZERO if 0 <= value < _MAX_MANTISSA else -1
        offset += 1
        byte = _get_byte(data, offset)
    return offset, value


@_compile
def _scan_integer(data: Bytes, start: int) -> tuple[int, int]:
    """Return the end offset of JSON's unsigned integer, or -1 if there is none, and its value."""
    end, value = _scan_digits(data, start, 0)
    return -1 if end == start or (end > start + 1 and _get_byte(data, start) == _ZERO) else end, value


@_compile
def _split_float(value: float) -> tuple[float, float]:
    """Return two halves of 26 bits, whose products are exact (Veltkamp)."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


@_compile
def _divide_exactly(mantissa: int, divisor: float) -> float:
    """Return the correctly rounded quotient, or NaN if it is too near a tie between two floats."""
    rounded = float(mantissa)
    quotient = rounded / divisor
    if mantissa <= 2**53:
        return quotient
    (a, b), (c, d), product = _split_float(quotient), _split_float(divisor), quotient * divisor
    product_error = a * c - product + a * d + b * c + b * d  # exact (Dekker)
    correction = (rounded - product - product_error + (mantissa - int(rounded))) / divisor
    result = quotient + correction * (1 + 1e-9)
    return result if result == quotient + correction * (1 - 1e-9) else np.nan


@_compile
def _scan_number(data: Bytes, offset: int) -> tuple[int, float]:
    """Return the end offset of a JSON number, or -1, and its value, or NaN to defer it to msgspec."""
    is_negative = _get_byte(data, offset) == _MINUS
    offset, mantissa = _scan_integer(data, offset + is_negative)
    if offset < 0:
        return -1, 0.0
    decimals = 0
    if _get_byte(data, offset) == _POINT:
        start = offset + 1
        offset, mantissa = _scan_digits(data, start, mantissa)
        decimals = offset - start
        if decimals == 0:
            return -1, 0.0
    if _get_byte(data, offset) | 32 == _LOWER_E:
        sign = _get_byte(data, offset + 1)
        start = offset + 1 + (sign in (_MINUS, _PLUS))
        offset, exponent = _scan_digits(data, start, 0)
        if offset == start:
            return -1, 0.0
        decimals = -1 if exponent < 0 else decimals + (exponent if sign == _MINUS else -exponent)
    if mantissa < is_negative or not 0 <= decimals < len(_POWERS_OF_TEN):  # `-0` is 0.0, but `-0.0` is not
        return offset, np.nan
    value = _divide_exactly(mantissa, _POWERS_OF_TEN[decimals])
    return offset, -value if is_negative else value


@_compile
def _scan_key(data: Bytes, offset: int) -> tuple[int, int]:
    """Return the offset after a key's colon, or -1, and the key's index in `_KEYS`."""
    for key in range(len(_KEY_BYTES)):
        length = 0
        while _KEY_BYTES[key, length] and _get_byte(data, offset + length) == _KEY_BYTES[key, length]:
            length += 1
        if not _KEY_BYTES[key, length]:
            offset = _skip_space(data, offset + length)
            return offset + 1 if _get_byte(data, offset) == _COLON else -1, key
    return -1, 0


@_compile
def _scan_row(data: Bytes, offset: int, ids: NDArray[np.int64], numbers: NDArray[np.float64]) -> int:
    """Write an object's 2 `ids` and 5 `numbers`, the box and the score. Return the end offset, or -1."""
    seen_keys = 0
    for field in range(len(_KEY_BYTES)):
        if _get_byte(data, offset) != (_COMMA if field else _OPEN_OBJECT):
            return -1
        offset, key = _scan_key(data, _skip_space(data, offset + 1))
        if offset < 0:
            return -1
        seen_keys |= 1 << key
        offset = _skip_space(data, offset)
        if key < _BOX_KEY:
            offset, ids[key] = _scan_integer(data, offset)
            if offset < 0 or ids[key] < 0:
                return -1
        else:
            for index in range(4 if key == _SCORE_KEY else 0, 5 if key == _SCORE_KEY else 4):
                if key == _BOX_KEY:
                    if _get_byte(data, offset) != (_COMMA if index else _OPEN_LIST):
                        return -1
                    offset = _skip_space(data, offset + 1)
                offset, numbers[index] = _scan_number(data, offset)
                if offset < 0:
                    return -1
                offset = _skip_space(data, offset)
            if key == _BOX_KEY:
                if _get_byte(data, offset) != _CLOSE_LIST:
                    return -1
                offset += 1
        offset = _skip_space(data, offset)
    return offset + 1 if seen_keys == 15 and _get_byte(data, offset) == _CLOSE_OBJECT else -1


@numba.njit(cache=True)
def _scan_rows(
    data: Bytes,
    codes: NDArray[np.int32],
    keys: NDArray[np.int64],
    boxes: NDArray[np.float64],
    scores: NDArray[np.float64],
    offsets: NDArray[np.int64],
) -> tuple[int, int, int, int]:
    """Fill the arrays, and return the counts of rows (0 on failure), images, classes and deferred rows.

    `codes` and `keys` have a row for images and one for classes. `offsets` has each deferred row's index
    and its offset in `data`.
    """
    ids, numbers, key_counts = np.zeros(2, np.int64), np.zeros(5), np.zeros(2, np.int64)
    codes_by_key = {-1: 0}  # by 2 × id + column
    offset, count, deferred_count = _skip_space(data, 0), 0, 0
    while _get_byte(data, offset) == (_COMMA if count else _OPEN_LIST):
        start = _skip_space(data, offset + 1)
        offset = _scan_row(data, start, ids, numbers)
        if offset < 0:
            return 0, 0, 0, 0
        for column in range(2):
            if count and keys[column, codes[column, count - 1]] == ids[column]:
                codes[column, count] = codes[column, count - 1]
                continue
            key = 2 * ids[column] + column
            if key not in codes_by_key:
                codes_by_key[key] = key_counts[column]
                keys[column, key_counts[column]] = ids[column]
                key_counts[column] += 1
            codes[column, count] = codes_by_key[key]
        for index in range(4):
            boxes[count, index] = numbers[index]
        scores[count] = numbers[4]
        if np.isnan(numbers[0] + numbers[1] + numbers[2] + numbers[3] + numbers[4]):
            offsets[deferred_count, 0], offsets[deferred_count, 1] = count, start
            deferred_count += 1
        offset, count = _skip_space(data, offset), count + 1
    is_complete = _get_byte(data, offset) == _CLOSE_LIST
    for index in range(offset + 1, len(data)):
        is_complete &= data[index] != _CLOSE_LIST  # an earlier `]` is followed by trailing characters
    return count * is_complete, key_counts[0], key_counts[1], deferred_count
