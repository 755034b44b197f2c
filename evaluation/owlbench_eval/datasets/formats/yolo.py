"""YOLO labels: a text file for each image, with one box or polygon a line, in fractions of the image size."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from owlbench._internal.files import read_bytes, read_text, write_atomic
from owlbench._internal.text import claim_unique_name, fold_case, format_count, format_list, quote_value
from owlbench._internal.yaml_file import format_yaml
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.images import read_header
from owlbench_eval.datasets.formats.yolo_rows import parse_label_files
from owlbench_eval.datasets.ids import IdIndex
from owlbench_eval.datasets.model import Dataset, GroundTruth
from owlbench_eval.datasets.paths import MAX_LISTED_FILES, remove_image_suffix
from owlbench_eval.datasets.source import ClassNames, YoloSource
from owlbench_eval.progress import Progress

_MAX_STEM_BYTES = 200


def is_label_file(path: Path) -> bool:
    """Return whether the file starts with numbers, unlike a README or a list of names."""
    return path.is_file() and bool(re.match(rb"[^\w.]*[\d.]+\s+[\d.e-]+\s+\S", read_bytes(path)))


def read_yolo(source: YoloSource, label_files: dict[str, Path | None], progress: Progress) -> Dataset:
    """Read `label_files`, which maps each image's file name to its label file, if it has one.

    The boxes are fractions and the image sizes are 1, until `scale_to_pixels` is applied.
    """
    stem_counts = Counter(map(remove_image_suffix, label_files))
    file_names = {
        stem if stem_counts[stem := remove_image_suffix(name)] == 1 else name: name for name in label_files
    }
    image_ids = tuple(sorted(file_names))
    paths = [label_files[file_names[image_id]] for image_id in image_ids]
    digest = hashlib.sha256(ascii(sorted(source.class_names.items())).encode())
    texts = [read_text(path) if path else "" for path in progress(paths, len(paths), "Reading labels")]
    for image_id, text in zip(image_ids, texts, strict=True):
        digest.update(ascii((image_id, text)).encode())
    table, notices = parse_label_files(paths, texts, source)
    class_names, name_notices = _resolve_class_names(
        source.class_names, set(table[:, 1].astype(int).tolist())
    )
    class_ids = tuple(sorted(class_names))
    images, all_false = table[:, 0].astype(np.int32), np.zeros(len(table), bool)
    classes = IdIndex(class_ids).get_indices(table[:, 1].astype(np.int64).tolist())
    return Dataset(
        source=format_list(source.paths),
        format="yolo",
        digest=digest.hexdigest(),
        image_ids=image_ids,
        file_names=tuple(file_names[image_id] for image_id in image_ids),
        image_folder=None,
        sizes=np.ones((len(image_ids), 2), np.int64),
        class_ids=class_ids,
        class_names=tuple(class_names[class_id] for class_id in class_ids),
        truth=GroundTruth(images, classes, table[:, 2:], table[:, 4] * table[:, 5], all_false, all_false),
        description_file=source.description_file,
        origin="unverified" if source.is_export_layout else "other",
        notices=(*_make_pairing_notices(label_files), *name_notices, *notices),
    )


def _resolve_class_names(lines: ClassNames, used_ids: set[int]) -> tuple[dict[int, str], list[str]]:
    """Return the names by class id, and a notice if blank lines between them leave the ids open.

    labelImg and Darknet count blank lines, and other tools skip them, so the labels' `used_ids` decide.
    """
    if not lines:
        return dict.fromkeys(range(max(used_ids, default=-1) + 1), ""), []
    names = {class_id: name for class_id, name in lines.items() if name is not None}
    if not (blank_ids := lines.keys() - names.keys()):
        return names, []
    is_double_spaced = len(blank_ids) >= len(names) - 1
    if max(used_ids, default=0) < len(names) and (used_ids & blank_ids or is_double_spaced):
        names, action = dict(enumerate(names.values())), "Skipped"
    else:
        names, action = dict.fromkeys(used_ids, "") | names, "Counted"
    last_id = max(names)
    return names, [
        f"{action} {format_count(len(blank_ids), 'blank line')} between the class names, so "
        f"{quote_value(names[last_id])} is class {last_id}. If it is not, correct the names file."
    ]


def _make_pairing_notices(label_files: dict[str, Path | None]) -> Iterator[str]:
    if unlabelled := [quote_value(name) for name, path in label_files.items() if not path]:
        yield (
            f"No label file for {len(unlabelled):,} of {format_count(len(label_files), 'image')}, so every "
            f"detection there is false: {format_list(unlabelled, 3)}."
        )
    if misnamed := [
        f"{quote_value(path.name)} for {quote_value(name)}"
        for name, path in label_files.items()
        if path and fold_case(path.stem) != fold_case(remove_image_suffix(name.rpartition("/")[2]))
    ]:
        yield f"Read {format_count(len(misnamed), 'misnamed label file')}: {format_list(misnamed, 3)}."


def scale_to_pixels(dataset: Dataset, progress: Progress) -> Dataset:
    """Read each image's upright size, and scale the boxes of `read_yolo` by it."""
    sizes, errors = np.zeros_like(dataset.sizes), []
    for index in progress(range(len(sizes)), len(sizes), "Reading image sizes"):
        try:
            header = read_header(dataset.image_path(index))
            sizes[index] = header.width, header.height
        except InvalidImageError as error:
            errors.append(error)
    if errors:
        raise InvalidInputError(
            f"YOLO labels need each image's size; replace or remove {format_count(len(errors), 'image')}: "
            + format_list(errors, MAX_LISTED_FILES, "; ")
        )
    boxes = dataset.truth.boxes_xywh * np.tile(sizes[dataset.truth.images], 2)
    truth = replace(dataset.truth, boxes_xywh=boxes, areas=boxes[:, 2] * boxes[:, 3])
    return replace(dataset, sizes=sizes, truth=truth)


def claim_flat_stem(file_name: str, used_stems: set[str]) -> str:
    """Return an image's unique stem in a flat export, as `cam1__a` for `cam1/a.jpg`, and record it."""
    # OpenCV, which most importers use, opens only UTF-8 names. Importers skip hidden files.
    utf8_name = re.sub("[\udc80-\udcff]", "_", file_name)
    stem = Path(re.sub(r"[/\\]", "__", utf8_name)).stem.encode()[-_MAX_STEM_BYTES:]
    return claim_unique_name(stem.decode(errors="ignore").lstrip(".") or "_", used_stems)


def write_yolo(
    directory: Path,
    class_names: Sequence[str],
    images: Iterable[tuple[str, int, int, Iterable[tuple[int, Sequence[float]]]]],
) -> None:
    """Write `labels/STEM.txt` for each image, and a `data.yaml` whose splits are both `images`.

    `images` yields each image's stem, width, height and (class index, xyxy box in pixels) pairs.
    """
    (directory / "labels").mkdir(exist_ok=True)
    for stem, width, height, boxes in images:
        lines = (
            f"{class_index} {(left + right) / 2 / width:.6f} {(top + bottom) / 2 / height:.6f} "
            f"{(right - left) / width:.6f} {(bottom - top) / height:.6f}\n"
            for class_index, (left, top, right, bottom) in boxes
        )
        (directory / "labels" / f"{stem}.txt").write_text("".join(lines))
    config = {"train": "images", "val": "images", "nc": len(class_names), "names": list(class_names)}
    write_atomic(directory / "data.yaml", format_yaml(config))
