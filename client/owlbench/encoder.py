"""The protocol for running the model's towers: in process, over gRPC, on Ray, or through the cache."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from owlbench._internal.arrays import Embeddings
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions

EncodedImage = Path | bytes  # an image file, or its content


@dataclass(frozen=True)
class EncoderInfo:
    """An encoder's model and its runtime configuration."""

    model: str  # hub name or directory
    revision: str  # hub commit; for a directory, a prefix of `weights`
    weights: str  # hash of the weights alone; a tuned vocabulary requires the same value
    fingerprint: str  # hash of weights, preprocessing and precision; part of the cache key
    precision: str  # the resolved precision, never "auto"
    device: str
    backend: str
    regions: int  # per image or tile; 0 if the model has no region embeddings
    dimension: int  # of an embedding; 0 likewise


class Encoder(Protocol):
    @property
    def info(self) -> EncoderInfo: ...

    def embed_images(
        self, images: Iterable[EncodedImage], tiles: TileGrid = WHOLE_FRAME
    ) -> Iterator[Regions | InvalidImageError]:
        """Yield each image's regions, in order and with bounded memory. An invalid image yields its error."""
        ...

    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return the (T, D) unit embeddings of `texts`, with no template applied."""
        ...


def make_no_regions_error(info: EncoderInfo) -> InvalidInputError:
    """Return the error for a feature that needs regions, on a model whose `info.regions` is 0."""
    return InvalidInputError(
        f"the model {info.model} has no region embeddings, which tuning, tuned vocabularies, tiles, "
        "the cache, Ray, EmbedImage and EmbedText need; use an OWL-ViT or OWLv2 model for those"
    )
