"""Resumable download of COCO's 2017 validation set into the cache directory."""

import hashlib
import os
import re
import time
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from owlbench._internal.files import StrPath, write_atomic
from owlbench._internal.pipelining import map_pipelined
from owlbench._internal.text import quote_value
from owlbench.errors import InvalidImageError, InvalidInputError, OwlbenchError
from owlbench.images import open_image
from owlbench.limits import MAX_IMAGE_BYTES
from owlbench_eval.progress import Progress
from owlbench_server.cache_directory import DOWNLOAD_MARKER, get_cache_directory

COCO_VAL = "coco-val2017"
# The S3 bucket behind images.cocodataset.org, whose own host name has no valid TLS certificate.
_OFFICIAL_URL = "https://s3.amazonaws.com/images.cocodataset.org"
_URL_VARIABLE = "OWLBENCH_COCO_URL"
_ARCHIVE = "annotations/annotations_trainval2017.zip"
_ARCHIVE_BYTES = 252_907_541
_ARCHIVE_MD5 = "f4bbac642086de4f52a3fdda2de5fa2c"
_ANNOTATIONS = "annotations/instances_val2017.json"
_IMAGES = "val2017"
_BLOCK_BYTES = 2**20
_CONNECTION_COUNT = 8
_TIMEOUT_SECONDS = 30
_RETRY_DELAYS_SECONDS = (0.2, 2.0)  # before each retry


class CocoDownloader:
    """A downloader that keeps the official layout, so that its directory is also an ordinary data set."""

    def __init__(self, cache: StrPath | None, progress: Progress) -> None:
        self._directory = get_cache_directory(cache) / "datasets" / COCO_VAL
        self._progress = progress
        self._url = (os.environ.get(_URL_VARIABLE) or _OFFICIAL_URL).rstrip("/")
        if not self._url.startswith(("http://", "https://")):
            raise InvalidInputError(
                f"{_URL_VARIABLE} must start with http:// or https://, not {quote_value(self._url)}"
            )

    def fetch_annotations(self) -> Path:
        """Return the path of the annotation file, downloading it if it is not cached."""
        path = self._directory / _ANNOTATIONS
        if not path.exists():
            with suppress(FileExistsError):
                self._directory.mkdir(parents=True)
                (self._directory / DOWNLOAD_MARKER).touch()
            path.parent.mkdir(exist_ok=True)
            with FileLock(self._directory / f"{DOWNLOAD_MARKER}.lock"):
                if not path.exists():
                    self._download_with_retries(self._download_annotations, _ARCHIVE)
        return path

    def fetch_images(self, names: Sequence[str]) -> Path:
        """Download the images in `names` that are not cached, and return the image directory."""
        for name in names:
            if not re.fullmatch(r"\w[\w.-]*", name):  # it becomes part of a path and of a URL
                raise InvalidInputError(
                    f"{self._directory / _ANNOTATIONS} names an image {quote_value(name)}; delete it"
                )
        missing = [f"{_IMAGES}/{name}" for name in names if not (self._directory / _IMAGES / name).exists()]
        if missing:
            with ThreadPoolExecutor(_CONNECTION_COUNT) as executor:
                downloads = map_pipelined(
                    lambda name: executor.submit(self._download_with_retries, self._download_image, name),
                    missing,
                    2 * _CONNECTION_COUNT,
                )
                for _ in self._progress(downloads, len(missing), "Downloading images"):
                    pass
        return self._directory / _IMAGES

    def _download_with_retries(self, download: Callable[[str], None], name: str) -> None:
        for delay in *_RETRY_DELAYS_SECONDS, None:
            try:
                download(name)
                return
            except (OSError, HTTPException, zipfile.BadZipFile, InvalidImageError) as error:
                if delay is None or (isinstance(error, HTTPError) and error.code == HTTPStatus.NOT_FOUND):
                    raise OwlbenchError(
                        f"cannot download {self._url}/{name}: {error}. Run the command again to resume, "
                        f"or set {_URL_VARIABLE} to a mirror"
                    ) from error
                time.sleep(delay)

    def _download_image(self, name: str) -> None:
        with urlopen(f"{self._url}/{name}", timeout=_TIMEOUT_SECONDS) as response:
            data = response.read(MAX_IMAGE_BYTES)
        open_image(data).decode_pixels((1, 1))  # rejects a proxy's HTML page and a truncated image
        write_atomic(self._directory / name, data)

    def _download_annotations(self, name: str) -> None:
        archive = self._directory / f"{DOWNLOAD_MARKER}.part"  # not NAME.part, which browsers write too
        self._resume_download(name, archive)
        with archive.open("rb") as file:
            md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if (size := archive.stat().st_size, md5) != (_ARCHIVE_BYTES, _ARCHIVE_MD5):
            archive.unlink()
            raise zipfile.BadZipFile(
                f"it has {size:,} bytes and MD5 {md5}, but the official archive has {_ARCHIVE_BYTES:,} bytes "
                f"and MD5 {_ARCHIVE_MD5}"
            )
        with zipfile.ZipFile(archive) as zip_file:
            write_atomic(self._directory / _ANNOTATIONS, zip_file.read(_ANNOTATIONS))
        archive.unlink()

    def _resume_download(self, name: str, path: Path) -> None:
        start = path.stat().st_size if path.exists() else 0
        request = Request(f"{self._url}/{name}", headers={"Range": f"bytes={start}-"} if start else {})
        try:
            response = urlopen(request, timeout=_TIMEOUT_SECONDS)
        except HTTPError as error:
            if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # already complete
                return
            raise
        with response, path.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
            # Stop one byte beyond the expected size, so that an unbounded response cannot fill the disk.
            blocks = iter(
                lambda: response.read(max(0, min(_BLOCK_BYTES, _ARCHIVE_BYTES + 1 - file.tell()))), b""
            )
            block_count = -(-(response.length or 0) // _BLOCK_BYTES)
            file.writelines(self._progress(blocks, block_count, "Downloading annotations (MiB)"))
            if response.length and file.tell() <= _ARCHIVE_BYTES:  # bytes of Content-Length not received
                raise IncompleteRead(b"", response.length)
