"""The compiled scanner either declines a file, or returns exactly what msgspec does."""

import json
import random
from decimal import Decimal

import msgspec
import numpy as np
import pytest

from owlbench_eval.datasets.results.scanner import scan_plain_results
from owlbench_eval.datasets.results.writer import PlainRow

TEMPLATE = '{{"image_id": 7, "category_id": 0, "bbox": [{0}, {0}, 1, 2], "score": {0}}}'


def assert_equals_msgspec(table, data):
    rows = msgspec.json.decode(data, type=list[PlainRow])
    assert [table.image_keys[index] for index in table.images] == [row.image_id for row in rows]
    assert [table.class_keys[index] for index in table.classes] == [row.category_id for row in rows]
    assert table.boxes.tobytes() == np.array([row.bbox for row in rows]).tobytes()
    assert table.scores.tobytes() == np.array([row.score for row in rows]).tobytes()


def test_numbers_equal_msgspec_bit_for_bit():
    rng = np.random.default_rng(0)
    values = rng.random(3_000) * 10.0 ** rng.integers(-9, 9, 3_000)
    numbers = [*map(repr, values.tolist()), *map(repr, values.astype(np.float32).tolist())]
    midpoints = [(Decimal(value) + Decimal(np.nextafter(value, np.inf))) / 2 for value in values.tolist()]
    numbers += [f"{midpoint:.{digits}g}" for midpoint in midpoints for digits in (16, 17, 18, 19)]
    numbers += ["0", "-0", "-0.0", "-1.5", "1E+2", "1e-400", "1e308", "0e99999999999999999999", "1" * 30]
    numbers += [f"{2**53 + offset}{suffix}" for offset in range(-2, 6) for suffix in ("", ".0", ".5")]
    data = f"[{','.join(map(TEMPLATE.format, numbers))}]".encode()
    assert_equals_msgspec(scan_plain_results(data, "r.json"), data)


@pytest.mark.parametrize("options", [{}, {"indent": "\t"}, {"separators": (",", ":"), "sort_keys": True}])
def test_any_key_order_and_whitespace_is_scanned(options):
    rows = [
        {"score": i, "bbox": [i, 1, 2, 3.5], "category_id": i % 3, "image_id": 9 - i // 2} for i in range(9)
    ]
    data = f" {json.dumps(rows, **options)}\r\n".encode()
    assert_equals_msgspec(scan_plain_results(data, "r.json"), data)


@pytest.mark.parametrize("number", ["01", "1.", ".5", "+1", "1e", "-", "1e999", "NaN", '"1"', "null"])
def test_invalid_numbers_are_declined(number):
    assert scan_plain_results(f"[{TEMPLATE.format(number)}]".encode(), "r.json") is None


def test_mutated_files_are_declined_or_equal_msgspec():
    generator, original = random.Random(0), f"[{TEMPLATE.format(1.5)},\n{TEMPLATE.format('2e-3')}]".encode()
    scanned_count = 0
    for _ in range(20_000):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            start, source = generator.randrange(len(data) + 1), generator.randrange(len(original))
            inserted = generator.choice(
                [b"", bytes(generator.choices(b'09.e-,:"[]{} \0\xff')), original[source:]]
            )
            data[start : start + generator.choice([0, 1, 1, 15])] = inserted
        if table := scan_plain_results(bytes(data), "r.json"):
            scanned_count += 1
            assert_equals_msgspec(table, data)
    assert scanned_count > 100
