"""Image and class ids, which are integers or strings, and their indices in a data set."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import escape_surrogates, format_list, quote_value
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.model import Id

EXCLUDED = -1
UNKNOWN = -2


def get_sort_key(value: Id) -> tuple[bool, Id]:
    """Return a key that sorts integer ids before string ids."""
    return isinstance(value, str), value


def validate_unique(values: Sequence[Id], description: str, source: object) -> None:
    if len(set(values)) < len(values):
        duplicates = (quote_value(value) for value, count in Counter(values).items() if count > 1)
        raise InvalidInputError(
            f"{source} has repeated {description}: {format_list(duplicates)}; make each one unique"
        )


class IdIndex(dict[Id, int]):
    """Map each id to its index, `EXCLUDED` or `UNKNOWN`. `42`, `"42"` and `"0042"` are equivalent."""

    def __init__(self, ids: Sequence[Id], excluded_ids: Sequence[Id] = ()) -> None:
        super().__init__(dict.fromkeys(excluded_ids, EXCLUDED))
        self.update(zip(ids, range(len(ids)), strict=True))
        self.unknown_ids: list[Id] = []
        self._normalized_indices: dict[Id, int] = {}

    def __missing__(self, key: Id) -> int:
        if not self._normalized_indices:
            for known_id, index in self.items():
                normalized = normalize_id(known_id)
                is_ambiguous = normalized in self._normalized_indices
                self._normalized_indices[normalized] = UNKNOWN if is_ambiguous else index
        index = self[key] = self._normalized_indices.get(normalize_id(key), UNKNOWN)
        if index == UNKNOWN:
            self.unknown_ids.append(key)
        return index

    def get_indices(self, ids: Sequence[Id]) -> NDArray[np.int32]:
        return np.fromiter(map(self.__getitem__, ids), np.int32, len(ids))

    def format_unknown_ids(self) -> str:
        return format_list(map(quote_value, self.unknown_ids))


def normalize_id(key: Id) -> Id:
    """Return `key` as text without leading zeros, and as `write_results` escapes it."""
    if isinstance(key, int):
        return str(key)
    return (key.lstrip("0") or "0") if key.isdecimal() else escape_surrogates(key)
