"""Distinguishing a JPEG that lacks only its end marker, as some cameras write it, from a truncated one."""

import io
import re
from collections import deque

from PIL import Image

END_MARKER = b"\xff\xd9"

# Arbitrary entropy-coded data, also after each restart marker, so that any missing block decodes from it.
_FILLER = b"".join(bytes([*range(0xB5, 0, -3), 0xFF, 0xD0 + index % 8]) for index in range(9))
_FRAME_HEADER = re.compile(rb"\xff[\xc0-\xc2]\x00[\x0b\x11\x14]\x08....(.)", re.DOTALL)
_SCAN_HEADER = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")


def has_complete_scans(content: bytes) -> bool:
    """Return whether the JPEG in `content`, which has no end marker, holds all of its image data.

    After an end marker, libjpeg substitutes zeros for missing data, and Pillow reports nothing. But only a
    complete file decodes to the same pixels whatever bytes follow it.
    """
    content = content.removesuffix(END_MARKER[:1])
    try:
        return _has_every_coefficient(content) and _hash_pixels(content) == _hash_pixels(content + _FILLER)
    except (OSError, ValueError):
        return False


def _has_every_coefficient(content: bytes) -> bool:
    """Return whether the scan headers cover each component's 64 coefficients, down to their lowest bit."""
    [frame] = deque(_FRAME_HEADER.finditer(content), maxlen=1)  # an earlier one is a thumbnail's
    coefficient_count = 0
    for scan in _SCAN_HEADER.finditer(content, frame.end()):
        component_count, *_, first, last, bit_positions = content[scan.end() : scan.end() + scan[0][-1] - 2]
        coefficient_count += 0 if bit_positions & 0x0F else component_count * (last - first + 1)
    return coefficient_count >= 64 * frame[1][0]


def _hash_pixels(content: bytes) -> int:
    return hash(Image.open(io.BytesIO(content + END_MARKER), formats=["JPEG"]).tobytes())
