"""Running a session's predictor over a labelled data set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from owlbench._internal.arrays import Indices, Mask
from owlbench._internal.text import format_count, format_list
from owlbench.boxes import convert_xyxy_to_xywh
from owlbench.detection_batch import DetectionBatch
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.images import ImageHeader, read_header
from owlbench.options import TileGrid
from owlbench.regions import Regions
from owlbench.request import DetectionRequest
from owlbench.vocabulary import Vocabulary
from owlbench_eval.datasets import Dataset, Results, fits_frame, to_label_frame
from owlbench_eval.encoding.cache import CacheLookup
from owlbench_eval.progress import Progress, hide_progress
from owlbench_eval.session import Session


@dataclass(frozen=True, eq=False)
class DatasetRunner:
    """A data set whose images have been looked up in a session's cache, for any number of passes."""

    session: Session
    dataset: Dataset
    lookup: CacheLookup

    @classmethod
    def from_dataset(cls, session: Session, dataset: Dataset, tiles: TileGrid) -> Self:
        return cls(session, dataset, session.cache.look_up_images(dataset.get_image_paths(), tiles))

    def __len__(self) -> int:
        return len(self.dataset.image_ids)

    def select_images(self, mask: Mask) -> Self:
        """Return a runner for the images in `mask` (I,), whose regions an earlier pass must have cached."""
        indices = np.flatnonzero(mask).tolist()
        images, keys = [self.lookup.images[i] for i in indices], [self.lookup.keys[i] for i in indices]
        lookup = replace(self.lookup, images=images, keys=keys, missing_indices=[])
        return replace(self, dataset=self.dataset.select_images(indices), lookup=lookup)

    def iter_regions(self) -> Iterator[Regions]:
        """Yield each image's regions. Raises InvalidImageError at the first unreadable image."""
        for regions in self.session.cache.embed_images(self.lookup):
            if isinstance(regions, InvalidImageError):
                raise regions
            yield regions

    def predict(
        self, vocabularies: Sequence[Vocabulary], progress: Progress = hide_progress
    ) -> list[list[DetectionBatch]]:
        """Return each resolved vocabulary's batches: no threshold, and boxes in the frame of the labels.

        Raises InvalidInputError if the labels state a wrong image size, before any model work on that
        image. Raises InvalidImageError for unreadable images at the end, with the other images cached.
        """
        self._validate_sizes(self._read_headers(self.lookup.missing_indices))
        requests = [
            DetectionRequest(each, each.get_decode_options(threshold=0), range(len(each.classes)))
            for each in vocabularies
        ]
        description = (
            "Encoding images" if self.lookup.missing_indices and self.session.info.regions else "Detecting"
        )
        runs: list[list[DetectionBatch]] = [[] for _ in requests]
        errors: list[InvalidImageError] = []
        for prediction in self.session.predictor.predict(
            self.lookup, requests, lambda items: progress(items, len(self), description)
        ):
            if isinstance(prediction, InvalidImageError):
                errors.append(prediction)
                continue
            for batches, batch in zip(runs, prediction, strict=True):
                batches.append(replace(batch, region_indices=None))  # saves a quarter of the memory
        if errors:
            raise InvalidImageError(
                f"{format_count(len(errors), 'image')} of {len(self):,} cannot be read, so nothing is "
                f"scored:\n  {format_list(errors, 20, '\n  ')}\n"
                "Repair or remove them and run again; the work on the others is kept."
            )
        self.convert_to_label_frames(runs)
        return runs

    def convert_to_label_frames(self, runs: Sequence[Sequence[DetectionBatch]]) -> None:
        """Transform, in place, the boxes of images that were labelled before their EXIF rotation."""
        stated_sizes, sizes = self.dataset.sizes, np.concatenate([batch.sizes for batch in runs[0]])
        differs = ((stated_sizes > 0) & (stated_sizes != sizes)).any(axis=1)
        headers = dict(self._read_headers(np.flatnonzero(differs).tolist()))
        self._validate_sizes(headers.items())
        for batches in runs if headers else ():
            image_boxes = [batch.boxes[rows] for batch in batches for rows in batch.get_image_slices()]
            for index, header in headers.items():
                image_boxes[index][:] = to_label_frame(image_boxes[index], stated_sizes[index], header)

    def _read_headers(self, indices: Iterable[int]) -> Iterator[tuple[int, ImageHeader]]:
        for index in indices:
            with suppress(InvalidImageError):  # the predictor reports unreadable images
                yield index, read_header(self.dataset.image_path(index))

    def _validate_sizes(self, headers: Iterable[tuple[int, ImageHeader]]) -> None:
        file_names, sizes = self.dataset.file_names, self.dataset.sizes
        mismatches = [
            f"{file_names[index]} is {header.width} × {header.height}, "
            f"not {sizes[index, 0]} × {sizes[index, 1]}"
            for index, header in headers
            if not fits_frame(sizes[index], header)
        ]
        if mismatches:
            raise InvalidInputError(
                f"the labels state the wrong size for {format_count(len(mismatches), 'image')}, so their "
                f"boxes would not fit: {format_list(mismatches, separator='; ')}. Use the images that were "
                "labelled, or correct the sizes"
            )


def convert_to_results(batches: Sequence[DetectionBatch], image_indices: Indices | None = None) -> Results:
    """Return `batches` rounded as in a results file, so that scoring that file gives the same metrics.

    `image_indices` gives the data set index of each image in the batches; by default they are in order.
    """
    counts = np.concatenate([batch.counts for batch in batches])
    boxes = convert_xyxy_to_xywh(np.concatenate([batch.boxes for batch in batches], dtype=np.float64))
    return Results(
        images=(np.arange(len(counts), dtype=np.int32) if image_indices is None else image_indices).repeat(
            counts
        ),
        classes=np.concatenate([batch.class_indices for batch in batches]),
        boxes_xywh=boxes.round(3, out=boxes),
        scores=np.concatenate([batch.scores for batch in batches], dtype=np.float64).round(9),
    )
