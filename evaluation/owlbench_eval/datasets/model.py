"""Labelled images and a detector's results, as arrays. Every format is read into these."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from owlbench._internal.text import format_list, quote_value
from owlbench.errors import InvalidInputError, Parameter
from owlbench.vocabulary import match_known_names, match_names
from owlbench_eval.datasets.scoring_protocol import COCO, LVIS, FederatedLabels, ScoringProtocol
from owlbench_eval.datasets.siblings import group_siblings

Id = int | str


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """G labelled boxes, in the order of the source."""

    images: NDArray[np.int32]  # (G,) indices into Dataset.image_ids
    classes: NDArray[np.int32]  # (G,) indices into Dataset.class_ids
    boxes_xywh: NDArray[np.float64]  # (G, 4) pixels
    areas: NDArray[np.float64]  # (G,) square pixels, for the size ranges
    crowd: NDArray[np.bool_]  # (G,) neither found nor missed: COCO's `iscrowd` or `ignore`
    difficult: NDArray[np.bool_]  # (G,) one object that VOC's AP ignores; with `crowd`, every metric does

    @property
    def has_many_objects(self) -> NDArray[np.bool_]:
        """Return the (G,) mask of `iscrowd` boxes, which match any number of detections inside them."""
        return self.crowd & ~self.difficult

    def select_rows(self, rows: NDArray[np.bool_]) -> GroundTruth:
        return GroundTruth(**{name: column[rows] for name, column in vars(self).items()})


@dataclass(frozen=True, eq=False)
class Results:
    """N detections on a data set. Their order breaks ties between equal scores within an image."""

    images: NDArray[np.int32]  # (N,) indices into Dataset.image_ids
    classes: NDArray[np.int32]  # (N,) indices into Dataset.class_ids
    boxes_xywh: NDArray[np.float64]  # (N, 4) pixels, in the frame that the labels use
    scores: NDArray[np.float64]  # (N,)

    def select_rows(self, indices: NDArray[np.integer]) -> Results:
        return Results(*(column.take(indices, axis=0) for column in vars(self).values()))

    def compute_hash(self) -> str:
        digest = xxhash.xxh3_64()
        for column in vars(self).values():
            digest.update(np.ascontiguousarray(column).ravel().data)
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Dataset:
    """I images and C classes. Images are sorted by id, which is how pycocotools breaks ties."""

    source: str  # the file, directory or name that it was read from
    format: str  # coco, yolo or voc
    digest: str  # hash of the annotation files
    image_ids: tuple[Id, ...]
    file_names: tuple[str, ...]  # below `image_folder`, with forward slashes
    image_folder: Path | None  # None where the images were not needed, and not found
    sizes: NDArray[np.int64]  # (I, 2) width and height as stated; 0 where not
    class_ids: tuple[Id, ...]
    class_names: tuple[str, ...]
    truth: GroundTruth
    split: str | None = None  # where the source has several
    # In the source, but not in this subset: detections on these are dropped; unknown ids are an error.
    excluded_image_ids: tuple[Id, ...] = ()
    excluded_file_names: tuple[str, ...] = ()  # of those images, which a results file may name
    excluded_class_ids: tuple[Id, ...] = ()
    excluded_class_names: tuple[str, ...] = ()  # of those classes, which a user's file may still name
    # `model`: uncorrected output of `detect`. `unverified`: laid out like that, with no journal to compare.
    origin: Literal["model", "unverified", "other"] = "other"
    description_file: Path | None = None  # the COCO JSON or YOLO data.yaml, where `source` may be a directory
    notices: tuple[str, ...] = ()  # what reading dropped or changed; every report on the data set shows them
    class_aliases: Mapping[Id, Id] = field(default_factory=dict)  # a merged class's id to its target's
    is_official: bool = False  # the COCO Consortium's labels, whose published figures count every box
    federated: FederatedLabels | None = None  # None: every class is labelled in every image

    def __post_init__(self) -> None:
        shape = len(self.image_ids), len(self.class_ids)
        if self.federated and self.federated.exhaustive.shape != shape:
            raise ValueError(f"federated.exhaustive has shape {self.federated.exhaustive.shape}, not {shape}")

    @property
    def protocol(self) -> ScoringProtocol:
        return LVIS if self.federated else COCO

    def get_exhaustive_mask(self) -> NDArray[np.bool_]:
        """Return the read-only (I, C) mask of pairs in which a region without a box is a negative."""
        mask = self.federated.exhaustive if self.federated else True
        return np.broadcast_to(mask, (len(self.image_ids), len(self.class_ids)))

    def add_notices(self, *notices: str) -> Dataset:
        return replace(self, notices=(*self.notices, *notices))

    def hash_image_ids(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self.image_ids).encode())

    def image_path(self, index: int) -> Path:
        return (self.image_folder or Path()) / self.file_names[index]

    def get_image_paths(self) -> list[Path]:
        return [self.image_path(index) for index in range(len(self.image_ids))]

    def iter_input_files(self) -> Iterator[Path]:
        """Yield the description file and the image paths, which no output may overwrite."""
        if self.description_file:
            yield self.description_file
        yield from self.get_image_paths()

    def match_classes(self, names: Iterable[str], context: str) -> dict[str, str]:
        """Map each class name to its match in `names`.

        Raises `InvalidInputError`, attributed to `context`, for a name that is not in the source.
        """
        matches = match_known_names(names, self.class_names + self.excluded_class_names, context)
        return {name: matches[name] for name in self.class_names if name in matches}

    def select_images(self, indices: ArrayLike) -> Dataset:
        """Return the subset with the images at `indices`, deduplicated and still sorted by id."""
        mask = np.zeros(len(self.image_ids), bool)
        mask[np.asarray(indices, np.intp)] = True
        included, excluded = np.flatnonzero(mask).tolist(), np.flatnonzero(~mask).tolist()
        truth = self.truth.select_rows(mask[self.truth.images])
        return replace(
            self,
            image_ids=tuple(self.image_ids[i] for i in included),
            file_names=tuple(self.file_names[i] for i in included),
            sizes=self.sizes[mask],
            federated=self.federated and replace(self.federated, exhaustive=self.federated.exhaustive[mask]),
            truth=replace(truth, images=(np.cumsum(mask, dtype=np.int32) - 1)[truth.images]),
            excluded_image_ids=(*self.excluded_image_ids, *(self.image_ids[i] for i in excluded)),
            excluded_file_names=(*self.excluded_file_names, *(self.file_names[i] for i in excluded)),
        )

    def select_classes(self, names: Iterable[str]) -> Dataset:
        """Return the data set with `names` as its classes. An unknown name gets a new id and no boxes."""
        names = tuple(dict.fromkeys(names))
        matches = match_names(self.class_names, names)
        unmatched = {name: index for index, name in enumerate(self.class_names)}
        first_new_id = 1 + max(
            (i for i in self.class_ids + self.excluded_class_ids if isinstance(i, int)), default=0
        )
        new_indices = np.full(len(self.class_ids), -1, np.int32)  # (C,) each class's new index
        ids: list[Id] = []
        for new_index, name in enumerate(names):
            index = unmatched.pop(matches.get(name, name), None)
            if index is not None:
                new_indices[index] = new_index
            ids.append(first_new_id + new_index if index is None else self.class_ids[index])
        truth = self.truth.select_rows(new_indices[self.truth.classes] >= 0)
        return replace(
            self,
            class_ids=tuple(ids),
            class_names=names,
            federated=self.federated and self.federated.remap_classes(new_indices, len(names)),
            truth=replace(truth, classes=new_indices[truth.classes]),
            excluded_class_ids=(*self.excluded_class_ids, *(self.class_ids[i] for i in unmatched.values())),
            excluded_class_names=(*self.excluded_class_names, *unmatched),
        )

    def group_images(self, group_by: str | None) -> NDArray[np.int32]:
        """Return (I,) group indices from 0. `group_by` is `folder`, a regex, or None for siblings."""
        if group_by is None:
            return group_siblings(self.file_names)
        if group_by == "folder":
            keys = [name.rpartition("/")[0] for name in self.file_names]
        else:
            keys = _extract_group_keys(group_by, self.file_names)
        group_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        if len(group_indices) == 1:
            raise InvalidInputError(
                Parameter("group_by"),
                f" {quote_value(group_by)} puts every image in one group, {quote_value(keys[0])}; "
                f"pass a regular expression for the part that differs in names like "
                f"{quote_value(self.file_names[0])}",
            )
        return np.array([group_indices[key] for key in keys], np.int32)


def concatenate_federated_labels(datasets: Sequence[Dataset]) -> FederatedLabels | None:
    """Return `federated` for the images of `datasets`, in order. They must have the same classes."""
    first = next((dataset.federated for dataset in datasets if dataset.federated), None)
    return first and replace(
        first, exhaustive=np.concatenate([each.get_exhaustive_mask() for each in datasets])
    )


def _extract_group_keys(expression: str, file_names: tuple[str, ...]) -> list[str]:
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise InvalidInputError(
            Parameter("group_by"),
            f" {quote_value(expression)} is neither `folder` nor a regular expression: {error}",
        ) from error
    capture_group = min(pattern.groups, 1)
    keys, unmatched = [], []
    for name in file_names:
        match = pattern.search(name) or pattern.search(name.rpartition("/")[2])
        if match and match[capture_group] is not None:
            keys.append(match[capture_group])
        else:
            unmatched.append(name)
    if unmatched:
        raise InvalidInputError(
            Parameter("group_by"),
            f" {quote_value(expression)} must match every file name, "
            f"but does not match {format_list(unmatched)}",
        )
    return keys
