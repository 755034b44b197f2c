"""Validating, archiving and committing the files of each `--format`."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from owlbench._internal.files import OUTPUT_MARKER
from owlbench_eval.outputs import OutputDirectory
from owlbench_eval.outputs.directory import iter_files
from owlbench_eval.outputs.guards import validate_directory
from owlbench_eval.progress import logger
from owlbench_labelling.export.coco import write_coco
from owlbench_labelling.export.yolo import (
    stage_yolo_images,
    sum_file_sizes,
    validate_disk_space,
    write_yolo_labels,
)
from owlbench_labelling.journal import Journal

OUTPUTS_BY_FORMAT = {
    "jsonl": (),
    "coco": ("instances.json",),
    "yolo": ("data.yaml", "classes.txt", "labels", "images"),
}
# The manifest group of each output. Images have a separate one, so that a rerun need not copy them.
_MANIFEST_GROUPS = {
    "instances.json": "coco",
    "data.yaml": "yolo",
    "classes.txt": "yolo",
    "labels": "yolo",
    "images": "yolo-images",
}
_DIRECTORIES = ("labels", "images")


def validate_export(journal: Journal, format: str) -> None:
    """Raise InvalidInputError if the export would replace user files or inputs, or disk space is too low."""
    output = journal.output
    _adopt_legacy_exports(journal)
    output.validate_targets(_iter_existing_files(output, format))
    if format == "yolo":
        for name in _DIRECTORIES:
            validate_directory(output.path / name)
        copies = (output.path / name for name in output.manifest.iter_names(_MANIFEST_GROUPS["images"]))
        copied_bytes = sum_file_sizes(path for path in copies if not path.is_symlink())
        source_bytes = sum_file_sizes(map(journal.listing.get_path, journal.listing.names))
        validate_disk_space(output.path, source_bytes - copied_bytes)


def archive_exports(journal: Journal, format: str, *, has_new_images: bool) -> None:
    """Archive the exports of a superseded journal, except other formats that a user has edited."""
    output = journal.output
    for other_format, names in OUTPUTS_BY_FORMAT.items():
        groups = {_MANIFEST_GROUPS[name] for name in names}
        if not any(map(output.manifest.has_group, groups)):
            continue
        if journal.is_superseded and (other_format == format or _is_intact(output, other_format)):
            copies = output.manifest.iter_names(_MANIFEST_GROUPS["images"])
            if format == "yolo" and sum(not name.endswith(OUTPUT_MARKER) for name in copies) <= len(
                journal.listing.names
            ):
                groups.discard(
                    _MANIFEST_GROUPS["images"]
                )  # probably the same images; the export archives the others
            for group in groups:
                output.archive_group(group)
        elif other_format != format and (journal.is_superseded or has_new_images):
            logger.warning("This run does not update %s in %s; --format does", ", ".join(names), output.path)


def export_dataset(journal: Journal, format: str, class_names: Sequence[str]) -> Path:
    """Stage and commit the data set in `format`. Return the path that `load_dataset` takes."""
    if format == "jsonl":
        return journal.path
    output = journal.output
    if output.overwrite and not _is_intact(output, format):
        output.archive_group(format)  # so that the corrected labels are archived whole
        for name in _iter_existing_files(output, format):
            if not output.manifest.is_unchanged(name):
                output.archive_file(name)
    if format == "yolo":
        (output.path / "images").mkdir(exist_ok=True)
        current_names = stage_yolo_images(journal)
        current_names.add(mark_name := f"images/{OUTPUT_MARKER}")
        (output.path / mark_name).touch()
        output.adopt_files(_MANIFEST_GROUPS["images"], [mark_name])
        output.commit_group(_MANIFEST_GROUPS["images"], archive=True, retained=current_names)
    (write_coco if format == "coco" else write_yolo_labels)(journal, class_names, output.staging_directory)
    output.commit_group(format, archive=False, last=OUTPUTS_BY_FORMAT[format][0])
    return output.path / OUTPUTS_BY_FORMAT[format][0]


def _iter_existing_files(output: OutputDirectory, format: str) -> Iterator[str]:
    """Yield the names of the existing files of `format`, excluding hidden ones such as .DS_Store."""
    for name in OUTPUTS_BY_FORMAT[format]:
        if name in _DIRECTORIES:
            yield from (file for file in iter_files(output.path / name, f"{name}/") if "/." not in file)
        elif os.path.lexists(output.path / name):
            yield name


def _is_intact(output: OutputDirectory, format: str) -> bool:
    return all(map(output.is_removable, _iter_existing_files(output, format)))


def _adopt_legacy_exports(journal: Journal) -> None:
    """Move version 0.1's checksums from the journal's state to the manifest, where they still match."""
    output = journal.output
    checksums = journal.state.exports if journal.state else {}
    for name in checksums.keys() & _MANIFEST_GROUPS.keys():
        path = output.path / name
        if path.exists() and _compute_legacy_checksum(path) in checksums[name]:
            output.adopt_files(
                _MANIFEST_GROUPS[name], iter_files(path, f"{name}/") if path.is_dir() else [name]
            )
            del checksums[name]


def _compute_legacy_checksum(root: Path) -> str:
    """Return version 0.1's checksum of a file, or of a directory's files and their names.

    Symbolic links are skipped, because they contain no data that could be lost.
    """
    total = 0  # a sum, so that the files need not be listed and sorted
    for path in root.rglob("*") if root.is_dir() else [root]:
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            digest.update(bytes(path.relative_to(root)))
            total += int(digest.hexdigest(), 16)
    return f"{total % 2**128:032x}"
