"""Decompression of requests. gRPC's is disabled, because its concurrency and memory are unbounded."""

import zlib

from owlbench.errors import InvalidInputError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class MessageTooLargeError(InvalidInputError):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"the message is over the limit of {max_bytes:,} bytes")


def is_compressed(message: bytes) -> bool:
    """Detect a gzip or zlib header: Python handlers cannot see a message's compression flag.

    As protobuf, 0x1f is an invalid tag, and 0x78 is the tag of an integer field 15, which no request has.
    """
    return message.startswith((b"\x1f\x8b", b"\x78"))


def decompress_message(message: bytes, max_bytes: int) -> bytes:
    """Decompress at most `max_bytes` + 1 bytes."""
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        output = decompressor.decompress(message, max_bytes + 1)
    except zlib.error as error:
        raise InvalidInputError(f"the request is neither protobuf nor valid gzip data ({error})") from None
    if len(output) <= max_bytes and not decompressor.eof:
        raise InvalidInputError("the compressed request is truncated")
    return output
