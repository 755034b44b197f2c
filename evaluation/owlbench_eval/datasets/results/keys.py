"""The ways in which a results file's keys can refer to a data set's images and classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.text import escape_surrogates, fold_case
from owlbench_eval.datasets.cleaning import fold_class_name
from owlbench_eval.datasets.formats.json_file import restore_surrogates
from owlbench_eval.datasets.formats.yolo import claim_flat_stem
from owlbench_eval.datasets.ids import EXCLUDED, UNKNOWN, IdIndex, get_sort_key, normalize_id
from owlbench_eval.datasets.model import Dataset, Id
from owlbench_eval.datasets.paths import normalize_separators, remove_image_suffix
from owlbench_eval.datasets.results.table import ResultsTable

KeyMap = NDArray[np.int32]  # each key's index in the data set, `EXCLUDED` or `UNKNOWN`

_SHARED_SCHEMES = {
    "exact": "the labels' ids",
    "minus1": "one below the labels' ids",
    "plus1": "one above the labels' ids",
    "index0": "positions in the order of the labels' ids, from 0",
    "index1": "positions in the order of the labels' ids, from 1",
}
IMAGE_SCHEMES = {"name": "file names or their stems"} | _SHARED_SCHEMES
CLASS_SCHEMES = {
    "name": "class names",
    **{name: _SHARED_SCHEMES[name] for name in ("exact", "index0", "index1", "minus1", "plus1")},
    "coco": "COCO's ids, 1 to 90 with gaps, for the labels' classes in order",
    "sorted0": "positions in the alphabetical order of the names, from 0",
    "sorted1": "positions in the alphabetical order of the names, from 1",
}
OFFSETS = {"plus1": -1, "minus1": 1}  # from a key to the labels' id
_COCO_IDS = [each for each in range(1, 91) if each not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_LAST_NUMBER = re.compile(r"[0-9]{1,18}(?=[^0-9]*\Z)")


def map_image_keys(table: ResultsTable, dataset: Dataset, scheme: str) -> KeyMap:
    """Return the map of `table.image_keys` under one of `IMAGE_SCHEMES`."""
    keys = table.file_names or table.image_keys
    if scheme == "name":
        key_map = _match_file_names(keys, dataset)
        if UNKNOWN in key_map and table.lists_images and dataset.format == "yolo":
            # `detect --format yolo` renames its copies of the images, but not its records of them.
            stems: set[str] = set()
            flat_names = [f"{claim_flat_stem(restore_surrogates(str(key)), stems)}.jpg" for key in keys]
            return min(
                key_map,
                _match_file_names(flat_names, dataset),
                key=lambda indices: (indices == UNKNOWN).sum(),
            )
        return key_map
    if scheme in OFFSETS and any(isinstance(key, str) for key in keys[:1]):
        # The number in a file name, such as that of a video frame, is off by one.
        names = [_shift_key(remove_image_suffix(str(key)), OFFSETS[scheme]) for key in keys]
        if (key_map := _match_file_names(names, dataset)).max() > UNKNOWN:
            return key_map
    index = IdIndex(dataset.image_ids, dataset.excluded_image_ids)
    return _map_ids(table.image_keys, scheme, index, dataset.image_ids + dataset.excluded_image_ids)


def map_class_keys(table: ResultsTable, dataset: Dataset, scheme: str) -> KeyMap:
    """Return the map of `table.class_keys` under one of `CLASS_SCHEMES`."""
    if scheme == "name" or scheme.startswith("sorted"):
        indices = dict.fromkeys(dataset.excluded_class_names, EXCLUDED)
        indices |= {name: index for index, name in enumerate(dataset.class_names)}
        if scheme != "name":
            return _map_positions(
                table.class_keys, int(scheme[-1]), [indices[each] for each in sorted(indices)]
            )
        folded = {fold_class_name(escape_surrogates(name)): index for name, index in indices.items()}
        names = map(str, table.class_names or table.class_keys)
        return np.array(
            [indices.get(name, folded.get(fold_class_name(name), UNKNOWN)) for name in names], np.int32
        )
    index = IdIndex(dataset.class_ids, dataset.excluded_class_ids)
    index.update({alias: index[class_id] for alias, class_id in dataset.class_aliases.items()})
    return _map_ids(table.class_keys, scheme, index, list_class_ids(dataset))


def list_class_ids(dataset: Dataset) -> list[Id]:
    """Return the sorted ids of all classes in the source. Roboflow's dummy parent, unnamed, is no class."""
    dummy_count = len(dataset.excluded_class_ids) - len(dataset.excluded_class_names)
    merged_ids = [alias for alias in dataset.class_aliases if isinstance(alias, int)]
    return sorted(
        {*dataset.class_ids, *dataset.excluded_class_ids[dummy_count:], *merged_ids}, key=get_sort_key
    )


def _map_ids(keys: Sequence[Id], scheme: str, index: IdIndex, ids: Sequence[Id]) -> KeyMap:
    if scheme == "exact":
        return index.get_indices(keys)
    if scheme in OFFSETS:
        return index.get_indices([_shift_key(key, OFFSETS[scheme]) for key in keys])
    indices = index.get_indices(sorted(ids, key=get_sort_key)).tolist()
    if scheme == "coco":
        return _map_numbers(keys, dict(zip(_COCO_IDS, indices, strict=False)))
    return _map_positions(keys, int(scheme[-1]), indices)


def _map_positions(keys: Sequence[Id], start: int, indices: Sequence[int]) -> KeyMap:
    return _map_numbers(keys, dict(enumerate(indices, start)))


def _map_numbers(keys: Sequence[Id], indices: dict[int, int]) -> KeyMap:
    numbers = (
        key if isinstance(key, int) else int(key) if _LAST_NUMBER.fullmatch(key) else -1 for key in keys
    )
    return np.array([indices.get(number, UNKNOWN) for number in numbers], np.int32)


def _shift_key(key: Id, offset: int) -> Id:
    """Add `offset` to an integer, or to the last number in a string, which keeps any zero padding."""
    if isinstance(key, int):
        return key + offset
    return _LAST_NUMBER.sub(
        lambda match: str(int(match[0]) + offset).zfill(len(match[0]) * (match[0][0] == "0")), key
    )


def _match_file_names(names: Sequence[Id], dataset: Dataset) -> KeyMap:
    """Match each name with the image of the same stem. A name that fits two images equally is `UNKNOWN`."""
    file_names = dataset.file_names + dataset.excluded_file_names
    candidates = defaultdict[Id, list[int]](list)
    for index, file_name in enumerate(file_names):
        candidates[_get_stem_key(file_name)].append(index)
    keys_by_image = defaultdict[int, list[int]](list)
    for key_index, name in enumerate(names):
        indices = candidates.get(_get_stem_key(name), [])
        if len(indices) > 1 and isinstance(name, str):  # the integer 7 may be `7.jpg` or `007.jpg`
            indices = _select_most_similar(name, indices, file_names)
        if len(indices) == 1:
            keys_by_image[indices[0]].append(key_index)
    key_map = np.full(len(names), UNKNOWN, np.int32)
    for index, key_indices in keys_by_image.items():
        if len(key_indices) > 1:  # such as `train/1.jpg` and `val/1.jpg`
            key_indices = _select_most_similar(file_names[index], key_indices, names)
        if len(key_indices) == 1:
            key_map[key_indices[0]] = index if index < len(dataset.file_names) else EXCLUDED
    return key_map


def find_ambiguous_names(names: Sequence[Id], dataset: Dataset) -> list[Id]:
    """Return those of `names` whose stem several images of `dataset` have."""
    counts = Counter(map(_get_stem_key, dataset.file_names + dataset.excluded_file_names))
    return [name for name in names if counts[_get_stem_key(name)] > 1]


def _get_stem_key(name: Id) -> Id:
    if isinstance(name, int):
        return str(name)
    return normalize_id(remove_image_suffix(_normalize_path(name).rpartition("/")[2]))


def _normalize_path(name: Id) -> str:
    return fold_case(normalize_separators(escape_surrogates(str(name))))


def _select_most_similar(name: Id, indices: list[int], others: Sequence[Id]) -> list[int]:
    """Return the `indices` of the `others` with the most trailing directories in common with `name`.

    Ties go to an equal file name, an equal stem, a path that ends the other, an equal path, and equal case.
    """
    *directories, file_name = _normalize_path(name).split("/")

    def measure_similarity(other: Id) -> tuple[int, ...]:
        *other_directories, other_name = _normalize_path(other).split("/")
        is_equal = (a == b for a, b in zip(reversed(directories), reversed(other_directories), strict=False))
        common_count = sum(takewhile(bool, is_equal))
        shorter, longer = sorted(
            (remove_image_suffix(escape_surrogates(str(path))) for path in (name, other)), key=len
        )
        return (
            common_count,
            file_name == other_name,
            remove_image_suffix(file_name) == remove_image_suffix(other_name),
            common_count == min(len(directories), len(other_directories)),
            directories == other_directories,
            longer.endswith(shorter),
        )

    similarities = [measure_similarity(others[index]) for index in indices]
    best = max(similarities)
    return [index for index, similarity in zip(indices, similarities, strict=True) if similarity == best]
