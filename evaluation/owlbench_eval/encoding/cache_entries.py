"""The cache's files. Each starts with a checksum of its path and content; a corrupt one reads as None."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

from owlbench._internal.files import open_atomic
from owlbench.regions import Regions

_FORMAT_VERSION = b"1"  # part of every checksum: entries of another version count as corrupt
_CHECKSUM_BYTES = 16
_HEADER = struct.Struct("<4I")  # region count, width, height, orientation


def compute_entry_size(region_count: int, dimension: int) -> int:
    """Return the size in bytes of one image's entry."""
    return _CHECKSUM_BYTES + _HEADER.size + region_count * (6 * 4 + dimension * 2)


def pack_regions(regions: Regions) -> bytes:
    header = _HEADER.pack(len(regions.shift), regions.width, regions.height, regions.orientation)
    floats = (array.astype("<f4").tobytes() for array in (regions.boxes, regions.shift, regions.scale))
    return b"".join((header, *floats, regions.embeddings.astype("<f2").tobytes()))


def unpack_regions(content: bytearray | memoryview) -> Regions:
    count, width, height, orientation = _HEADER.unpack_from(content)
    floats = np.frombuffer(content, "<f4", 6 * count, _HEADER.size)
    embeddings = np.frombuffer(content, "<f2", offset=_HEADER.size + floats.nbytes).reshape(count, -1)
    boxes, shift, scale = floats[: 4 * count], floats[4 * count : 5 * count], floats[5 * count :]
    return Regions(boxes.reshape(count, 4), embeddings, shift, scale, width, height, orientation)


def _compute_checksum(path: Path, content: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(_FORMAT_VERSION + "/".join(path.parts[-3:]).encode())
    digest.update(content)
    return digest.digest()


def write_entry(path: Path, content: bytes) -> None:
    with open_atomic(path, durable=False) as file:
        file.write(_compute_checksum(path, content))
        file.write(content)


def read_entry[T](path: Path, parse: Callable[[memoryview], T]) -> T | None:
    """Return `parse` of the entry's content, or None if it is missing or corrupt."""
    try:
        entry = np.fromfile(path, np.uint8).data  # writable, as torch.from_numpy requires
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    return parse(content) if entry[:_CHECKSUM_BYTES] == _compute_checksum(path, content) else None
