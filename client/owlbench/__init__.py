"""The owlbench client, and the types that every other package shares. Needs no torch."""

from typing import TYPE_CHECKING

from owlbench.errors import (
    AuthError,
    DeadlineError,
    InvalidImageError,
    InvalidInputError,
    OverloadedError,
    OwlbenchError,
    ServerError,
    UnavailableError,
)
from owlbench.lazy import lazy_exports

if TYPE_CHECKING:
    from owlbench.async_client import AsyncClient
    from owlbench.client import Client
    from owlbench.detections import Detections
    from owlbench.drawing import draw
    from owlbench.encoder import Encoder, EncoderInfo
    from owlbench.options import DecodeOptions
    from owlbench.regions import Regions
    from owlbench.vocabulary import Vocabulary

__version__ = "0.2.0"

__all__ = [
    "AsyncClient",
    "AuthError",
    "Client",
    "DeadlineError",
    "DecodeOptions",
    "Detections",
    "Encoder",
    "EncoderInfo",
    "InvalidImageError",
    "InvalidInputError",
    "OverloadedError",
    "OwlbenchError",
    "Regions",
    "ServerError",
    "UnavailableError",
    "Vocabulary",
    "draw",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_exports(
        __name__,
        AsyncClient="async_client",
        Client="client",
        DecodeOptions="options",
        Detections="detections",
        Encoder="encoder",
        EncoderInfo="encoder",
        Regions="regions",
        Vocabulary="vocabulary",
        draw="drawing",
    )
