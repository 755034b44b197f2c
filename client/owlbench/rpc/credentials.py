"""Reading and validating tokens and PEM files. gRPC reports an invalid one only as a failed connection."""

import os
import re

from owlbench._internal.files import StrPath, read_bytes, read_text
from owlbench.errors import InvalidInputError

_MAX_FILE_BYTES = 2**20


def find_token(token: str | None = None, file: StrPath | None = None) -> str | None:
    """Return the token from the first that is set: `token`, `file`, OWLBENCH_TOKEN, OWLBENCH_TOKEN_FILE."""
    if token is None and file is None:
        token = os.environ.get("OWLBENCH_TOKEN") or None
        file = os.environ.get("OWLBENCH_TOKEN_FILE") or None
    if token is not None:
        return validate_token(token)
    return None if file is None else validate_token(read_text(file, _MAX_FILE_BYTES), f"the token in {file}")


def validate_token(token: str, description: str = "the token") -> str:
    """Return `token` stripped of whitespace, or raise an InvalidInputError that does not contain it."""
    if not re.fullmatch(r"[!-~]{1,4096}", token.strip()):
        raise InvalidInputError(
            f"{description} must be 1 to 4,096 ASCII letters, digits or symbols, with no spaces"
        )
    return token.strip()


def read_ca_certificates(path: StrPath) -> bytes:
    """Return a PEM file of CA certificates, or raise InvalidInputError if it contains none."""
    import ssl

    pem = read_bytes(path, _MAX_FILE_BYTES)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError as error:
        raise InvalidInputError(f"{path} contains no certificate in PEM format") from error
    return pem


def read_key_pair(cert: StrPath | None, key: StrPath | None) -> tuple[bytes, bytes]:
    """Return the PEM private key and certificate chain, in gRPC's order, or raise InvalidInputError."""
    import ssl

    if cert is None or key is None:
        raise InvalidInputError("TLS requires a certificate and its key together; give both")
    pems = read_bytes(key, _MAX_FILE_BYTES), read_bytes(cert, _MAX_FILE_BYTES)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"{cert} and {key} must be a certificate and its own unencrypted key, both in PEM format"
        ) from error
    return pems
