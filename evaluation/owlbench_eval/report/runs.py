"""Runs: the named results of one vocabulary or detector."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count, takewhile
from pathlib import Path

from owlbench._internal.files import StrPath
from owlbench._internal.text import escape_surrogates, fold_case, quote_value, sanitize_file_stem
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import Vocabulary, validate_texts
from owlbench_eval.datasets import Results


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    results: Results  # with no score threshold applied
    vocabulary: Vocabulary | None = None  # resolved; supplies the prompts and the serving thresholds


def validate_run_names(names: Iterable[str]) -> None:
    """Raise `InvalidInputError` for a blank name, or names that map to one file on any file system."""
    names_by_key: dict[str, str] = {}
    for name in validate_texts(names, "run's name"):
        key = _get_file_key(name)
        if key in names_by_key:
            similarity = f"{quote_value(names_by_key[key])} and {quote_value(name)} map to the same file name"
            collision = (
                f"two runs are named {quote_value(name)}"
                if names_by_key[key] == name
                else f"the runs {similarity}"
            )
            raise InvalidInputError(f"{collision}; rename a file, or change a vocabulary's `name`")
        names_by_key[key] = name


def name_results_files(paths: Sequence[StrPath]) -> list[str]:
    """Return a distinct run name for each results file or directory, from its stem or name.

    Raises `InvalidInputError` for an item that is not an existing path, or is repeated.
    """
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InvalidInputError("results must be file paths; save a list of detections as JSON first")
    files = [Path(os.path.normpath(Path(path).absolute())) for path in paths]
    for path, file in zip(paths, files, strict=True):
        if not Path(path).exists():
            raise InvalidInputError(f"the results file {path} does not exist")
        if files.count(file) > 1:
            raise InvalidInputError(f"the results file {path} is given twice")
    names = [escape_surrogates(file.name if file.is_dir() else file.stem) for file in files]
    return disambiguate_run_names(names, files)


def disambiguate_run_names(names: Sequence[str], paths: Sequence[StrPath | None]) -> list[str]:
    """Return `names` made distinct. `paths` has the file that each run comes from, or None.

    Colliding names are prefixed with the directories in which their paths differ, or else numbered.
    """
    keys = [_get_file_key(name) for name in names]
    directories = [
        Path(os.path.normpath(Path(path).absolute())).parent.parts if path else None for path in paths
    ]
    used_keys = {key for key in keys if keys.count(key) == 1}
    distinct_names = []
    for name, key, parts in zip(names, keys, directories, strict=True):
        if keys.count(key) > 1:
            others = [
                each for each, other_key in zip(directories, keys, strict=True) if each and other_key == key
            ]
            if parts:
                shared_count = len(
                    list(takewhile(lambda level: len(set(level)) == 1, zip(*others, strict=False)))
                )
                prefix = parts[max(shared_count, 1) :]
                name = escape_surrogates("/".join([*prefix, name]))
            # A file name keeps only the start of a long run name, so the number leads there.
            numbered = (f"{name}-{n}" if len(name.encode()) < 140 else f"{n}-{name}" for n in count(2))
            name = next(each for each in chain([name], numbered) if _get_file_key(each) not in used_keys)
            used_keys.add(_get_file_key(name))
        distinct_names.append(name)
    return distinct_names


def _get_file_key(run_name: str) -> str:
    return fold_case(sanitize_file_stem(run_name))


def get_detections_name(run_name: str) -> str:
    return f"detections/{sanitize_file_stem(run_name)}.json"


def get_vocabulary_name(run_name: str) -> str:
    return f"vocabularies/{sanitize_file_stem(run_name)}.yaml"
