"""A locked output directory, whose files are validated, staged, committed and archived."""

import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from owlbench._internal.files import OUTPUT_MARKER, PARTIAL_FILE_PATTERN, StrPath, copy_mode
from owlbench_eval.outputs.guards import InputFiles, lock_output, make_conflict_error, validate_directory
from owlbench_eval.outputs.manifest import Manifest, compute_digest
from owlbench_eval.progress import logger

ARCHIVE_NAME = "previous"
_STAGING_NAME = ".owlbench.partial"
# A killed run of version 0.1 left a temporary directory with this name and only these entries.
_LEGACY_STAGING = re.compile(r"\.[a-z0-9_]{8}\.partial")
_LEGACY_ENTRY = re.compile(
    r"detections|vocabularies|report\.(json|html)|(runs|classes)\.csv|runs\.tex|instances\.json"
    r"|(earlier-)?(images|labels)|data\.yaml|\..+\.partial"
)


class OutputDirectory:
    """A directory from `open_output_directory`. File names are POSIX paths relative to `path`."""

    def __init__(self, path: Path, manifest: Manifest, inputs: InputFiles, overwrite: bool) -> None:
        self.path, self.manifest, self.inputs, self.overwrite = path, manifest, inputs, overwrite
        self.staging_directory = path / _STAGING_NAME  # files written here are moved by `commit_group`

    def validate_targets(self, names: Iterable[str]) -> None:
        """Raise InvalidInputError if `names` would replace a protected file. Call it before the work."""
        conflicts, parents = [], set()
        for name in names:
            path = self.path / name
            if (parent := name.rpartition("/")[0]) not in parents:
                parents.add(parent)
                validate_directory(path.parent)
            if os.path.lexists(path):
                self.inputs.validate_target(path)
                if not self.overwrite and not self.manifest.is_unchanged(name):
                    conflicts.append(path)
        if conflicts:
            raise make_conflict_error(conflicts)

    def adopt_files(self, group: str, names: Iterable[str]) -> None:
        """Add existing files to the manifest, for callers with other evidence that owlbench wrote them."""
        for name in names:
            self.manifest.add_file(group, name, self.path / name)
        self.manifest.flush()

    def write_file(self, group: str, name: str, content: bytes) -> None:
        """Write one file atomically, without archiving its previous version or changing other files."""
        staged_path = self.staging_directory / "file"
        staged_path.write_bytes(content)
        self.validate_targets([name])
        self.manifest.add_file(group, name, staged_path)
        self.manifest.flush()
        self._install_file(name, staged_path)
        self.manifest.flush()

    def commit_group(
        self, group: str, *, archive: bool, retained: Container[str] = (), last: str = ""
    ) -> None:
        """Replace `group` with the staged files and the `retained` names. `last` is moved last.

        The group's other unchanged files are deleted or, with `archive`, archived together with the files
        being replaced. A commit that changes nothing archives nothing.
        """
        staging = self.staging_directory
        self.validate_targets(iter_files(staging))
        previous_names = (name for name in self._iter_removable_names(group) if name not in retained)
        archive = archive and not all(self._is_same_as_staged(name) for name in previous_names)
        for name in iter_files(staging):
            self.manifest.add_file(group, name, staging / name)
            copy_mode(self.path / name, staging / name)
        self.manifest.flush()
        if archive and last and self.manifest.is_unchanged(last):
            self.archive_file(last)
        for name in self._iter_removable_names(group):
            is_staged = (staging / name).exists()
            if name not in retained and (archive or not is_staged):
                self._remove_file(name, archive=archive)
                if not is_staged:
                    self.manifest.remove_name(name)
        for name in iter_files(staging):
            if name != last:
                self._install_file(name, staging / name)
        if last:
            self._install_file(last, staging / last)
        self.manifest.flush()

    def archive_group(self, group: str) -> None:
        for name in self._iter_removable_names(group):
            self.archive_file(name)
            self.manifest.remove_name(name)
        self.manifest.flush()

    def archive_file(self, name: str) -> None:
        destination = self.archive_directory / name
        if not destination.parent.exists():
            destination.parent.mkdir(parents=True)
            copy_mode((self.path / name).parent, destination.parent)
        shutil.move(self.path / name, destination)
        self._remove_empty_parent(name)

    @cached_property
    def archive_directory(self) -> Path:
        """The path `previous/N`, created on first access with the next unused N."""
        number = max((int(path.name) for path in self.list_archives()), default=0) + 1
        directory = self.path / ARCHIVE_NAME / str(number)
        directory.mkdir(parents=True)
        (directory / OUTPUT_MARKER).touch()
        logger.info("The previous results are archived in %s", directory)
        return directory

    def list_archives(self) -> list[Path]:
        """Return the archive directories, newest first."""
        archives = (path for path in (self.path / ARCHIVE_NAME).glob("*") if path.name.isdecimal())
        return sorted(archives, key=lambda path: -int(path.name))

    def is_removable(self, name: str) -> bool:
        return self.manifest.is_unchanged(name) and self.path / name not in self.inputs

    def _iter_removable_names(self, group: str) -> Iterator[str]:
        return filter(self.is_removable, self.manifest.iter_names(group))

    def _is_same_as_staged(self, name: str) -> bool:
        staged_path = self.staging_directory / name
        return staged_path.exists() and compute_digest(staged_path) == compute_digest(self.path / name)

    def _remove_file(self, name: str, *, archive: bool) -> None:
        if archive and not (self.path / name).is_symlink():
            self.archive_file(name)
        else:
            (self.path / name).unlink()
            self._remove_empty_parent(name)

    def _remove_empty_parent(self, name: str) -> None:
        if "/" in name and not (self.staging_directory / name).parent.exists():
            with suppress(OSError):
                (self.path / name).parent.rmdir()

    def _install_file(self, name: str, staged_path: Path) -> None:
        path = self.path / name
        if os.path.lexists(path):
            copy_mode(path, staged_path)
            if self.overwrite and not self.manifest.is_unchanged(name):
                self.archive_file(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged_path.replace(path)
        self.manifest.confirm_file(name)


@contextmanager
def open_output_directory(
    path: StrPath, *, inputs: Iterable[object] = (), overwrite: bool = False
) -> Iterator[OutputDirectory]:
    """Create and lock `path`, and delete the partial files of killed runs. Uncommitted files are discarded.

    `inputs` is iterated at most once; its items that are not paths are ignored.
    """
    directory = Path(path)
    with lock_output(directory, directory / ".owlbench.lock"), closing(Manifest(directory)) as manifest:
        validate_directory(directory / ARCHIVE_NAME)
        _delete_partial_files(directory)
        output = OutputDirectory(directory, manifest, InputFiles(inputs), overwrite)
        output.staging_directory.mkdir(mode=0o700)
        try:
            yield output
        finally:
            shutil.rmtree(output.staging_directory, ignore_errors=True)


def iter_files(directory: Path, prefix: str = "") -> Iterator[str]:
    """Yield `prefix` plus the relative name of each file below `directory`. The caller may move them."""
    for parent, _, file_names in os.walk(directory):
        parent_prefix = prefix + "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        yield from (parent_prefix + name for name in file_names)


def _delete_partial_files(directory: Path) -> None:
    for path in directory.glob(".*.partial"):
        if path.is_symlink():
            continue
        if path.is_file() and re.fullmatch(PARTIAL_FILE_PATTERN, path.name):
            path.unlink()
        elif path.name == _STAGING_NAME or (
            _LEGACY_STAGING.fullmatch(path.name)
            and path.is_dir()
            and all(_LEGACY_ENTRY.fullmatch(entry.name) for entry in path.iterdir())
        ):
            shutil.rmtree(path)
