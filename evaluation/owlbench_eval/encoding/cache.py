"""The embedding cache: each image and prompt is encoded once.

Entries are keyed by content hash and encoder fingerprint. They are written atomically, so processes can
share a cache, or be killed, without locks.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.files import StrPath
from owlbench._internal.text import format_bytes, format_count
from owlbench.encoder import EncodedImage, Encoder
from owlbench.errors import InvalidImageError, InvalidInputError, Parameter
from owlbench.images import read_image_file
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions
from owlbench_eval.encoding.cache_entries import (
    compute_entry_size,
    pack_regions,
    read_entry,
    unpack_regions,
    write_entry,
)
from owlbench_eval.progress import Progress, hide_progress, logger
from owlbench_server.cache_directory import get_cache_directory
from owlbench_server.perceptual_hash import compute_perceptual_hash

_RESERVED_BYTES = 100 * 2**20  # kept free for the run's output files
_HASH_CHUNK_SIZE = 64


@dataclass(frozen=True)
class CacheLookup:
    """The content hashes of a list of images, and which of them are not cached."""

    images: Sequence[EncodedImage]
    tiles: TileGrid
    keys: list[str | None]  # content hashes; None for a file that cannot be read
    missing_indices: list[int]  # of the images to encode

    def __iter__(self) -> Iterator[EncodedImage]:
        return iter(self.images)


class EmbeddingCache:
    """An `Encoder` that calls the wrapped encoder only for images and texts that are not cached on disk."""

    def __init__(
        self, encoder: Encoder, cache: StrPath | None = None, progress: Progress = hide_progress
    ) -> None:
        self.info = encoder.info
        self._encoder, self._root, self._progress = encoder, get_cache_directory(cache), progress
        if not self.info.fingerprint.isalnum():  # it names a directory, and may come from a server
            raise InvalidInputError(f"the encoder's fingerprint {self.info.fingerprint!r} is not a hash")

    def embed_images(
        self, images: Iterable[EncodedImage], tiles: TileGrid = WHOLE_FRAME
    ) -> Iterator[Regions | InvalidImageError]:
        """Yield each image's regions or error in order, and cache those that had to be encoded.

        Pass a `CacheLookup` as `images` to avoid hashing the files again; its `tiles` then apply.
        """
        lookup = images if isinstance(images, CacheLookup) else self.look_up_images(list(images), tiles)
        self._validate_disk_space(len(lookup.missing_indices), lookup.tiles)
        return self._iter_regions(lookup)

    def look_up_images(self, images: Sequence[EncodedImage], tiles: TileGrid = WHOLE_FRAME) -> CacheLookup:
        """Hash `images`, and list the unreadable ones and the first occurrence of each uncached content."""
        keys = compute_content_keys(images, self._progress)
        first_indices = {key: index for index, key in reversed(list(enumerate(keys))) if key}
        directory = self._get_regions_directory(tiles)
        missing = [
            index for key, index in first_indices.items() if not _get_entry_path(directory, key).exists()
        ]
        unreadable = [index for index, key in enumerate(keys) if not key]  # the encoder reports why
        return CacheLookup(images, tiles, keys, sorted(missing + unreadable))

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        directory = self._root / "prompts" / self.info.fingerprint
        paths = {
            text: _get_entry_path(directory, hashlib.sha256(text.encode()).hexdigest()[:32]) for text in texts
        }
        embeddings = {
            text: read_entry(path, lambda content: np.frombuffer(content, "<f4"))
            for text, path in paths.items()
        }
        if uncached_texts := [text for text, embedding in embeddings.items() if embedding is None]:
            if len(uncached_texts) > 2_000:
                logger.info("Encoding %s", format_count(len(uncached_texts), "new prompt"))
            for text, embedding in zip(
                uncached_texts, self._encoder.embed_texts(uncached_texts), strict=True
            ):
                write_entry(paths[text], embedding.astype("<f4").tobytes())
                embeddings[text] = embedding
        return np.array([embeddings[text] for text in texts], np.float32).reshape(-1, self.info.dimension)

    def get_perceptual_hashes(self, lookup: CacheLookup, indices: Iterable[int]) -> list[bytes]:
        """Return the perceptual hashes of the readable images at `indices`, computing the uncached ones."""
        directory = self._root / "regions" / f"{self.info.fingerprint}-perceptual1"
        images = {index: (lookup.images[index], key) for index in indices if (key := lookup.keys[index])}
        hashes = {
            index: read_entry(_get_entry_path(directory, key), bytes) for index, (_, key) in images.items()
        }

        def cache_hash(index: int) -> None:
            image, key = images[index]
            hashes[index] = computed = compute_perceptual_hash(image)
            if computed and key == compute_content_key(image):  # unless the file changed since it was hashed
                write_entry(_get_entry_path(directory, key), computed)

        with ThreadPoolExecutor(4) as executor:
            list(executor.map(cache_hash, [index for index, cached in hashes.items() if cached is None]))
        return [perceptual_hash for perceptual_hash in hashes.values() if perceptual_hash]

    def _get_regions_directory(self, tiles: TileGrid) -> Path:
        return self._root / "regions" / f"{self.info.fingerprint}-{tiles}"

    def _iter_regions(self, lookup: CacheLookup) -> Iterator[Regions | InvalidImageError]:
        directory, keys = self._get_regions_directory(lookup.tiles), lookup.keys

        def read_cached_regions(index: int) -> Regions | None:
            return (
                read_entry(_get_entry_path(directory, key), unpack_regions) if (key := keys[index]) else None
            )

        def start_encoding(indices: list[int]) -> tuple[set[int], Iterator[Regions | InvalidImageError]]:
            images = [lookup.images[index] for index in indices]
            return set(indices), self._encoder.embed_images(images, lookup.tiles) if images else iter(())

        missing, encoded = start_encoding(lookup.missing_indices)
        for index, (image, key) in enumerate(zip(lookup.images, keys, strict=True)):
            if index not in missing:
                if regions := read_cached_regions(index):
                    yield regions
                    continue
                # Later entries may be corrupt too: check them all, and encode them in one stream.
                later_indices = [i for i in range(index + 1, len(keys)) if not read_cached_regions(i)]
                missing, encoded = start_encoding([index, *later_indices])
            result = next(encoded)
            # A file that changed since it was hashed must not be cached under its old key.
            if isinstance(result, Regions) and key and key == compute_content_key(image):
                write_entry(_get_entry_path(directory, key), pack_regions(result))
            yield result

    def _validate_disk_space(self, count: int, tiles: TileGrid) -> None:
        if not count:
            return
        required_bytes = count * compute_entry_size(self.info.regions * tiles.view_count, self.info.dimension)
        self._root.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(self._root).free
        if required_bytes + _RESERVED_BYTES > free_bytes:
            raise InvalidInputError(
                f"storing {format_count(count, 'image')} takes {format_bytes(required_bytes)}, but "
                f"{self._root} has only {format_bytes(free_bytes)} free; choose another ",
                Parameter("cache"),
                ", or free disk space with `owlbench cache clear`",
            )
        logger.info(
            "Encoding %s; that takes %s of disk in %s",
            format_count(count, "image"),
            format_bytes(required_bytes),
            self._root,
        )


def compute_content_key(image: EncodedImage) -> str | None:
    """Return the hash of an image file's bytes, or None if it cannot be read."""
    try:
        return hashlib.sha256(image if isinstance(image, bytes) else read_image_file(image)).hexdigest()[:32]
    except InvalidImageError:
        return None


def compute_content_keys(
    images: Sequence[EncodedImage], progress: Progress = hide_progress
) -> list[str | None]:
    with ThreadPoolExecutor(4) as executor:
        chunks = batched(images, _HASH_CHUNK_SIZE, strict=False)
        key_chunks = executor.map(lambda chunk: [*map(compute_content_key, chunk)], chunks, buffersize=16)
        return list(progress((key for keys in key_chunks for key in keys), len(images), "Reading images"))


def _get_entry_path(directory: Path, key: str) -> Path:
    return directory.joinpath(key[:2], key[2:])
