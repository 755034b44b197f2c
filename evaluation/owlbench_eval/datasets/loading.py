"""`load_dataset`: discover a source, read it, clean it, take a subset and locate the images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from owlbench._internal.files import StrPath
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError, Parameter
from owlbench.vocabulary import match_known_names, validate_texts
from owlbench_eval.datasets.cleaning import clean_dataset
from owlbench_eval.datasets.discovery.images import list_image_directories, locate_images
from owlbench_eval.datasets.discovery.splits import find_source, is_split_alias
from owlbench_eval.datasets.discovery.voc import list_xml_files
from owlbench_eval.datasets.discovery.yolo_files import pair_label_files
from owlbench_eval.datasets.download import COCO_VAL, CocoDownloader
from owlbench_eval.datasets.formats.coco import read_coco
from owlbench_eval.datasets.formats.voc import read_voc
from owlbench_eval.datasets.formats.yolo import read_yolo, scale_to_pixels
from owlbench_eval.datasets.model import Dataset
from owlbench_eval.datasets.model_labels import determine_origin
from owlbench_eval.datasets.source import CocoSource, Source, VocSource
from owlbench_eval.progress import Progress, hide_progress


def load_dataset(
    source: StrPath | Dataset,
    *,
    images: StrPath | None = None,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    need_images: bool = True,
    cache: StrPath | None = None,
    progress: Progress = hide_progress,
) -> Dataset:
    """Read COCO, YOLO or Pascal VOC labels from a file or directory, or download `coco-val2017`.

    A `Dataset` is not read again: `classes` and `limit` select from it, and `images` relocates its images.
    `limit` takes a random sample of images by `seed`; a larger sample contains every smaller one.
    Raises `InvalidInputError` for invalid labels, and its subclass `ImagesNotFoundError` if an image is
    missing and `need_images` is true or the format is YOLO.
    """
    if limit is not None and limit < 1:
        raise InvalidInputError(Parameter("limit"), f" must be 1 or more, not {quote_value(limit)}")
    if seed < 0:
        raise InvalidInputError(Parameter("seed"), f" must be 0 or more, not {quote_value(seed)}")
    image_directory = None if images is None else Path(images)
    if image_directory and not image_directory.is_dir():
        raise InvalidInputError(Parameter("images"), f" {image_directory} is not a directory")
    name = source.source if isinstance(source, Dataset) else source
    downloader = CocoDownloader(cache, progress) if name == COCO_VAL and not Path(name).exists() else None
    if isinstance(source, Dataset):
        _validate_same_split(source, split)
        dataset, directories = source, [source.image_folder or Path()]
    else:
        split, split_source = find_source(downloader.fetch_annotations() if downloader else Path(name), split)
        dataset, directories = _read_source(split_source, image_directory, progress)
        dataset = replace(dataset, source=str(name), split=split)
        if not downloader:
            dataset = determine_origin(dataset, Path(name))
        dataset = clean_dataset(dataset)
    dataset = _select_subset(dataset, classes, limit, seed)
    if downloader and need_images and not image_directory:
        is_complete = dataset.image_folder and all(map(Path.is_file, dataset.get_image_paths()))
        image_directory = dataset.image_folder if is_complete else downloader.fetch_images(dataset.file_names)
    return locate_images(dataset, [image_directory] if image_directory else directories, required=need_images)


def _validate_same_split(dataset: Dataset, split: str | None) -> None:
    if split is not None and not is_split_alias(split, dataset.split or ""):
        raise InvalidInputError(
            Parameter("split"),
            f" {quote_value(split)} cannot apply to a Dataset that is already loaded ({dataset.source}); "
            "pass it to `load_dataset` with the path",
        )


def _read_source(
    source: Source, image_directory: Path | None, progress: Progress
) -> tuple[Dataset, list[Path]]:
    """Return the data set and its candidate image directories, most likely first."""
    override = [image_directory] if image_directory else []
    if isinstance(source, CocoSource):
        dataset, directories = read_coco(source.path)
        return dataset, directories + list_image_directories(source.path.parent, source.split)
    if isinstance(source, VocSource):
        dataset, declared_names = read_voc(source.directory, list_xml_files(source), progress)
        directories = override or list_image_directories(source.directory, source.split)
        # <filename> is stale after a rename, so it applies only if no image is named after its XML file.
        if (
            declared_names != dataset.file_names
            and len(set(declared_names)) == len(declared_names)
            and not locate_images(dataset, directories, required=False).image_folder
        ):
            dataset = replace(dataset, file_names=declared_names)
        return dataset, directories
    root, label_files = pair_label_files(source, image_directory)
    directories = override or [root, *list_image_directories(source.base_directories[-1], source.split)]
    dataset = locate_images(read_yolo(source, label_files, progress), directories, required=True)
    return scale_to_pixels(dataset, progress), [dataset.image_folder or root]


def _select_subset(dataset: Dataset, classes: Sequence[str] | None, limit: int | None, seed: int) -> Dataset:
    if classes is not None:
        names = match_known_names(validate_texts(classes, "class"), dataset.class_names, Parameter("classes"))
        if not names:
            raise InvalidInputError(Parameter("classes"), " names no class; omit it to score all classes")
        dataset = dataset.select_classes(names)
    if limit is not None:
        order = np.random.default_rng(seed).permutation(len(dataset.image_ids))
        dataset = dataset.select_images(order[:limit])
    return dataset
