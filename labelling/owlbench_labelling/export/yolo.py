"""Export of a journal as a YOLO data set, in flat directories, which every YOLO reader accepts.

Images are copies, never links: Ultralytics rewrites some JPEGs in place.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from owlbench._internal.files import write_atomic
from owlbench._internal.text import format_bytes
from owlbench.errors import InvalidInputError, Parameter
from owlbench.images import IMAGE_SUFFIXES
from owlbench_eval.datasets.formats.yolo import claim_flat_stem, write_yolo
from owlbench_eval.outputs import OutputDirectory
from owlbench_labelling.journal import Journal
from owlbench_labelling.records import ImageRecord

_KEPT_SUFFIXES = IMAGE_SUFFIXES - {".jfif"}


def write_yolo_labels(journal: Journal, classes: Sequence[str], directory: Path) -> None:
    images = (
        (stem, record["width"], record["height"], _iter_boxes(record))
        for stem, record in _iter_stems(journal)
    )
    write_yolo(directory, classes, images)
    # Label Studio's importer reads the names from this file, not from data.yaml.
    write_atomic(directory / "classes.txt", "".join(" ".join(name.split()) + "\n" for name in classes))


def stage_yolo_images(journal: Journal) -> set[str]:
    """Stage the images without an up-to-date copy, and return the names of the up-to-date copies."""
    output = journal.output
    current_names = {name for name, source in _iter_images(journal) if _is_current(output, name, source)}
    sources = (source for name, source in _iter_images(journal) if name not in current_names)
    validate_disk_space(output.path, sum_file_sizes(sources))
    (output.staging_directory / "images").mkdir()
    for name, source in _iter_images(journal):
        if name not in current_names:
            shutil.copy2(source, output.staging_directory / name)
    return current_names


def validate_disk_space(directory: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise InvalidInputError(
            Parameter("format"),
            f" yolo copies the images, which takes {format_bytes(required_bytes)}, but {directory} has "
            f"only {format_bytes(free_bytes)} free; free disk space, change ",
            Parameter("out"),
            ", or use ",
            Parameter("format"),
            " coco",
        )


def sum_file_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _iter_stems(journal: Journal) -> Iterator[tuple[str, ImageRecord]]:
    stems: set[str] = set()
    for record in journal.iter_records():
        yield claim_flat_stem(record["image"], stems), record


def _iter_images(journal: Journal) -> Iterator[tuple[str, Path]]:
    """Yield each copy's name relative to the output directory, and its source path."""
    for stem, record in _iter_stems(journal):
        source = journal.listing.get_path(record["image"])
        # Importers list images by suffix, and decode them by content.
        suffix = source.suffix if source.suffix.lower() in _KEPT_SUFFIXES else ".jpg"
        yield f"images/{stem}{suffix}", source


def _is_current(output: OutputDirectory, name: str, source: Path) -> bool:
    if not output.manifest.is_unchanged(name):
        return False
    copy, original = (output.path / name).lstat(), source.stat()
    return (copy.st_size, copy.st_mtime_ns) == (original.st_size, original.st_mtime_ns)


def _iter_boxes(record: ImageRecord) -> Iterator[tuple[int, list[float]]]:
    return ((detection["class_id"], detection["box"]) for detection in record["detections"])
