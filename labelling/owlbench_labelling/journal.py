"""A JSON Lines file with one record per image, and the state needed to resume it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from owlbench._internal.files import copy_mode, open_atomic, read_bytes, write_atomic
from owlbench_eval.outputs import OutputDirectory
from owlbench_eval.progress import logger
from owlbench_labelling.records import ImageRecord
from owlbench_labelling.sources import ImageListing

_JOURNAL_NAME = "detections.jsonl"
_STATE_NAME = "labelling.json"


class JournalState(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    settings: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]  # hash of model, vocabulary and options
    root: str  # the root of the journal's image names, relative to the output directory or absolute
    exports: dict[str, list[str]] = {}  # version 0.1's checksums, by exported file or directory


class Journal:
    """An append-only file that is only ever archived whole, so no line is lost, even an edited one."""

    def __init__(self, output: OutputDirectory, listing: ImageListing) -> None:
        self.output, self.listing = output, listing
        self.path = output.path / _JOURNAL_NAME
        self.state = _read_state(output.path)
        self.is_superseded = False  # whether `begin_run` will archive the current journal
        self._settings_hash, self._prefix = "", Path()
        self._source_path: Path | None = None  # the journal to resume: the current one, or an archived one
        if self.state:
            output.inputs.validate_target(self.path)
        else:
            output.validate_targets([_JOURNAL_NAME, _STATE_NAME])

    def plan_run(self, settings_hash: str) -> list[str]:
        """Return the names of the images without a valid record. Nothing is written before `begin_run`.

        Runs with the same `settings_hash` accumulate in one journal, so `self.listing` may be replaced by one
        with a higher root.
        """
        self._settings_hash = settings_hash
        for directory in (self.output.path, *self.output.list_archives()):
            state = _read_state(directory)
            if state and state.settings == settings_hash and (directory / _JOURNAL_NAME).is_file():
                self._source_path = directory / _JOURNAL_NAME
                self._merge_root((self.output.path.resolve() / state.root).resolve())
                break
        pending_names, valid_count = dict.fromkeys(self.listing.names), 0
        for record in self._iter_valid_records():
            pending_names.pop(record["image"], None)
            valid_count += 1
        self.is_superseded = self._source_path != self.path or valid_count < _count_lines(self.path)
        return list(pending_names)

    def begin_run(self) -> None:
        """Rewrite the journal with its valid records. If any line is dropped, archive the previous file."""
        output, staged_path = self.output, self.output.staging_directory / _JOURNAL_NAME
        with open_atomic(staged_path) as file:
            file.writelines(map(_serialize_record, self._iter_valid_records()))
        copy_mode(self.path, staged_path)
        if self._source_path and self._source_path != self.path:
            logger.info("Restoring the detections in %s, which have these settings", self._source_path)
        state_path = output.path / _STATE_NAME
        if self.is_superseded and os.path.lexists(self.path) and (not self.state or self.path.stat().st_size):
            if self.state:
                shutil.copy2(state_path, output.archive_directory)
            output.archive_file(_JOURNAL_NAME)
        if not self.state and os.path.lexists(state_path):
            output.archive_file(_STATE_NAME)
        root = str(self.listing.root.resolve())
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            root = os.path.relpath(root, output.path.resolve())
        self.state = JournalState(self._settings_hash, root, self.state.exports if self.state else {})
        write_atomic(state_path, json.dumps(msgspec.to_builtins(self.state)))
        staged_path.replace(self.path)

    def iter_records(self) -> Iterator[ImageRecord]:
        return _iter_records(self.path)

    def append_record(self, record: ImageRecord) -> None:
        with self.path.open("ab") as file:
            file.write(_serialize_record(record))

    def get_stamp(self, name: str) -> str:
        """Return the image file's size and mtime as a string, or an empty string if `stat` fails."""
        try:
            status = self.listing.get_path(name).stat()
        except OSError:
            return ""
        return f"{status.st_size}-{status.st_mtime_ns}"

    def _merge_root(self, previous_root: Path) -> None:
        """Name the images relative to the common ancestor of both roots.

        If `previous_root` is gone or on another drive, the images were moved, and their names still apply.
        """
        current_root = self.listing.root.resolve()
        if previous_root.is_dir() and previous_root.anchor == current_root.anchor:
            root = Path(os.path.commonpath([previous_root, current_root]))
            self.listing, self._prefix = self.listing.change_root(root), previous_root.relative_to(root)

    def _iter_valid_records(self) -> Iterator[ImageRecord]:
        for record in _iter_records(self._source_path) if self._source_path else ():
            if self._prefix.parts:
                record["image"] = (self._prefix / record["image"]).as_posix()
            if record["stamp"] == self.get_stamp(record["image"]):
                yield record


def _read_state(directory: Path) -> JournalState | None:
    """Return the state in `directory`, or None if it is missing or owlbench did not write it.

    Unlike msgspec, `json` accepts the surrogates in a root that is not UTF-8.
    """
    if (directory / _STATE_NAME).is_file():
        with suppress(ValueError, RecursionError, msgspec.ValidationError):
            return msgspec.convert(json.loads(read_bytes(directory / _STATE_NAME)), JournalState)
    return None


def _iter_records(path: Path) -> Iterator[ImageRecord]:
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, LookupError):  # a truncated or foreign line
                if (record := json.loads(line))["stamp"] and record["image"]:
                    yield record


def _count_lines(path: Path) -> int:
    """Return the line count, excluding a last record that was truncated by a killed run."""
    with path.open("rb") as file:
        return sum(line.endswith((b"\n", b'"}')) or not b'{"image":'.startswith(line[:9]) for line in file)


def _serialize_record(record: ImageRecord) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"
