"""The digests of the files that owlbench wrote into one directory.

SQLite keeps memory constant in the file count, and makes each update atomic. A name has two rows while its
file is being replaced, so that the old and the new content are both recognised after a crash.
"""

import hashlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path

import xxhash

from owlbench.errors import InvalidInputError, Parameter

MANIFEST_NAME = ".owlbench-manifest"
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;  -- WAL then needs no shared memory, which network file systems lack
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS files (
    name BLOB, digest TEXT, file_group TEXT, signature TEXT, PRIMARY KEY (name, digest)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS files_by_group ON files (file_group, name);
"""
_MIN_SIGNATURE_BYTES = 16_384  # a smaller file is always hashed, which costs little more than `stat`


class Manifest:
    """File digests by POSIX path relative to `directory`. A group is a set of files written together."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._path = directory, directory / MANIFEST_NAME
        self._database = sqlite3.connect(self._path)
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            self._database.close()
            raise InvalidInputError(
                f"cannot open {self._path}: {error}; if it is damaged, delete it and set ",
                Parameter("overwrite"),
            ) from error

    def is_unchanged(self, name: str) -> bool:
        """Return whether the file exists, with content that was recorded for `name`."""
        query = "SELECT digest, signature FROM files WHERE name = ?"
        signatures = dict(self._database.execute(query, [os.fsencode(name)]))
        path = self._directory / name
        if not signatures or not os.path.lexists(path):
            return False
        signature = _get_signature(path)
        return bool(signature and signature in signatures.values()) or compute_digest(path) in signatures

    def iter_names(self, group: str) -> Iterator[str]:
        """Yield the names in `group` in sorted order. Rows may be added and removed during the iteration."""
        query = "SELECT min(name) FROM files WHERE file_group = ? AND name > ?"
        name = b""
        while name := self._database.execute(query, [group, name]).fetchone()[0]:
            yield os.fsdecode(name)

    def has_name(self, name: str) -> bool:
        return bool(
            self._database.execute("SELECT 1 FROM files WHERE name = ?", [os.fsencode(name)]).fetchone()
        )

    def has_group(self, group: str) -> bool:
        return any(self.iter_names(group))

    def add_file(self, group: str, name: str, content_path: Path) -> None:
        """Record that `name` has, or is about to have, the content of `content_path`."""
        row = [os.fsencode(name), compute_digest(content_path), group]
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, NULL)", row)

    def confirm_file(self, name: str) -> None:
        """Delete `name`'s rows except the installed file's, and store that file's signature."""
        key, path = os.fsencode(name), self._directory / name
        self._database.execute(
            "DELETE FROM files WHERE name = ? AND digest != ?", [key, compute_digest(path)]
        )
        self._database.execute("UPDATE files SET signature = ? WHERE name = ?", [_get_signature(path), key])

    def remove_name(self, name: str) -> None:
        self._database.execute("DELETE FROM files WHERE name = ?", [os.fsencode(name)])

    def flush(self) -> None:
        self._database.commit()

    def close(self) -> None:
        """Close the database. Delete it if it is empty, so that a rejected command leaves no file."""
        self.flush()
        is_empty = not self._database.execute("SELECT 1 FROM files LIMIT 1").fetchone()
        self._database.close()
        if is_empty:
            self._path.unlink(missing_ok=True)


def compute_digest(path: Path) -> str:
    """Return the hash of a regular file's content or a symbolic link's target path; otherwise empty."""
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return f"link-{xxhash.xxh3_128_hexdigest(bytes(path.readlink()))}"
    if not stat.S_ISREG(mode):
        return ""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _get_signature(path: Path) -> str:
    """Return size, mtime and ctime, which avoid rehashing, as in git's index. Empty for a small file."""
    status = path.lstat()
    if status.st_size < _MIN_SIGNATURE_BYTES:
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
