"""Loading and validating the inputs of `tune`, before any model work."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from owlbench._internal.files import StrPath
from owlbench._internal.text import format_list, quote_value
from owlbench._internal.yaml_file import read_yaml
from owlbench.errors import InvalidInputError, Parameter
from owlbench.options import Options
from owlbench.vocabulary import Texts, Vocabulary, match_names, validate_texts
from owlbench_eval.datasets import Dataset, ImagesNotFoundError
from owlbench_eval.tuning.concatenation import concatenate_datasets

_DEFAULT_HOLDOUT_FRACTION = 0.3
_MAX_CANDIDATE_COUNT = 100  # per class; each costs one pass over the training images for every template

Candidates = Mapping[str, Texts] | StrPath


@dataclass(frozen=True, eq=False)
class TuningData:
    training: Dataset
    holdout: Dataset | None  # with the classes of `training`; None if a fraction of `training` is held out
    holdout_source: float | str  # that fraction, or the path of `holdout`

    @property
    def datasets(self) -> list[Dataset]:
        return [self.training, self.holdout] if self.holdout else [self.training]

    @cached_property
    def combined(self) -> Dataset:
        """The images of `training` followed by those of `holdout`, with new image ids if there are both."""
        return concatenate_datasets(self.datasets) if self.holdout else self.training


def load_tuning_data(
    load: Callable[..., Dataset],
    dataset: StrPath | Dataset,
    images: StrPath | None,
    split: str | None,
    classes: Sequence[str] | None,
    limit: int | None,
    holdout: StrPath | Dataset | float | None,
    holdout_images: StrPath | None,
    holdout_split: str | None,
) -> TuningData:
    """Load the data sets that the arguments of `tune` name. `load` is `load_dataset`, partly applied."""
    if holdout_split and isinstance(dataset if holdout is None else holdout, Dataset):
        raise InvalidInputError(
            Parameter("holdout_split"),
            " cannot apply to a Dataset that is already loaded; load that split, and give it as ",
            Parameter("holdout"),
        )
    if holdout is None:
        holdout = dataset if holdout_split else _DEFAULT_HOLDOUT_FRACTION
    fraction = _parse_fraction(holdout)
    if fraction and (holdout_images or holdout_split):
        raise InvalidInputError(
            Parameter("holdout_images"),
            " and ",
            Parameter("holdout_split"),
            " need a data set as ",
            Parameter("holdout"),
        )
    training = load(dataset, images=images, split=split, classes=classes, limit=limit)
    if fraction:
        return TuningData(training, None, fraction)
    source = holdout if isinstance(holdout, Dataset) else str(holdout)
    held_out = _load_holdout(partial(load, source, split=holdout_split), holdout_images, images)
    return TuningData(*_align_classes(training, held_out, is_subset=bool(classes)), held_out.source)


def _parse_fraction(holdout: StrPath | Dataset | float) -> float | None:
    """Return the fraction of images to hold out, or None if `holdout` names a data set."""
    if isinstance(holdout, os.PathLike | Dataset) or (isinstance(holdout, str) and Path(holdout).exists()):
        return None
    try:
        fraction = float(holdout)
    except ValueError:
        return None
    if not 0 < fraction < 1:
        raise InvalidInputError(
            Parameter("holdout"),
            f" must be a data set, or a fraction between 0 and 1, not {quote_value(holdout)}; "
            "to fit on all the images, add ",
            Parameter("refit"),
        )
    return fraction


def _load_holdout(
    load: Callable[..., Dataset], holdout_images: StrPath | None, training_images: StrPath | None
) -> Dataset:
    """Load the holdout with `holdout_images`, else the images at its labels, else `training_images`."""
    try:
        return load(images=holdout_images)
    except ImagesNotFoundError:
        if holdout_images or not training_images:
            raise
        return load(images=training_images)


def _align_classes(training: Dataset, holdout: Dataset, *, is_subset: bool) -> tuple[Dataset, Dataset]:
    """Return both data sets with the same classes, matched by name.

    Unless `is_subset`, a class that only `holdout` has is kept, as a class without training boxes.
    """
    shared_names = match_names(training.class_names, holdout.class_names)
    if not shared_names:
        raise InvalidInputError(
            f"the holdout has no class in common with the training set: it has "
            f"{format_list(holdout.class_names)}, and the training set has "
            f"{format_list(training.class_names)}; use the same names"
        )
    extra_names = () if is_subset else (name for name in holdout.class_names if name not in shared_names)
    names = (*training.class_names, *extra_names)
    return training.select_classes(names), holdout.select_classes(names)


def read_candidates(source: Candidates, dataset: Dataset) -> dict[str, tuple[str, ...]]:
    """Return the candidate phrases in a mapping or a YAML file, keyed by the class names of `dataset`."""
    label = "candidates" if isinstance(source, Mapping) else str(source)
    entries = source if isinstance(source, Mapping) else read_yaml(source, dict[str, str | list[str] | None])
    if not entries:
        example = quote_value(f"{dataset.class_names[0]}: [phrase, phrase]")
        raise InvalidInputError(f"{label} is empty; give lines such as {example}")
    phrases = {
        name: validate_texts(entries[key] or (), f"phrase for {quote_value(key)} in {label}")
        for name, key in dataset.match_classes(entries, label).items()
    }
    if oversized := [quote_value(name) for name in phrases if len(phrases[name]) > _MAX_CANDIDATE_COUNT]:
        raise InvalidInputError(
            f"{label} has over {_MAX_CANDIDATE_COUNT} phrases for {format_list(oversized)}; give fewer"
        )
    return phrases


def validate_prompt_search(initial: Vocabulary, *, is_requested: bool) -> None:
    """Raise InvalidInputError if a prompt search `is_requested` and `initial` has learned parameters."""
    if initial.learned and is_requested:
        raise InvalidInputError(
            f"the vocabulary {quote_value(initial.name)} is already tuned, or has examples, so learned "
            "queries replace its prompts; to try ",
            Parameter("candidates"),
            " or ",
            Parameter("templates"),
            ", or with ",
            Parameter("words_only"),
            ", start from a plain vocabulary",
        )


def drop_second_stage(initial: Vocabulary, fixed_options: Options) -> Vocabulary:
    """Return the resolved `initial` without its second stage, nor the class thresholds for its scores."""
    if not initial.second_stage:
        return initial
    first_stage = replace(initial, second_stage=None, options=initial.options | {"class_thresholds": {}})
    return first_stage.resolve(list(initial.classes), **fixed_options)
