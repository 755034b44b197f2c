"""A bounded cache in front of `resolve_examples`, for `Detector` and the service."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass

from cachetools import LRUCache

from owlbench._internal.arrays import Embeddings
from owlbench.encoder import EncodedImage, Encoder, EncoderInfo
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions
from owlbench.request import validate_vocabulary
from owlbench.vocabulary import Vocabulary
from owlbench_server.examples import resolve_examples

_MAX_VIEWS = 2_048  # example images and their tiles; 1.2 GB of the default model's regions
_MAX_CACHE_BYTES = 64 * 2**20
_MIN_ENTRY_BYTES = 2**18  # counted for a smaller vocabulary, so that the entry count is bounded too


@dataclass(frozen=True)
class Resolution:
    vocabulary: Vocabulary  # without examples
    notices: Sequence[str] = ()  # warnings for the user who gave the examples


class ExampleResolver:
    """Resolves one vocabulary at a time, so that concurrent calls share the work. Thread-safe."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._cache: LRUCache[object, Resolution] = LRUCache(_MAX_CACHE_BYTES, _estimate_bytes)
        self._cache_lock, self._resolution_lock = threading.Lock(), threading.Lock()

    def get_cached(self, vocabulary: Vocabulary) -> Resolution | None:
        """Return the result of `resolve_examples`, if that needs no work."""
        if not vocabulary.examples:
            return Resolution(vocabulary)
        with self._cache_lock:
            return self._cache.get(vocabulary.cache_key)

    def resolve_examples(
        self, vocabulary: Vocabulary, cancelled: threading.Event | None = None
    ) -> Resolution:
        """Return `vocabulary` with its examples resolved. Raise CancelledError once `cancelled` is set."""
        validate_vocabulary(vocabulary)
        if (view_count := count_example_views(vocabulary)) > _MAX_VIEWS:
            raise InvalidInputError(
                f"{view_count:,} example images and tiles are over the limit of {_MAX_VIEWS:,}; use fewer"
            )
        with self._resolution_lock:
            if resolution := self.get_cached(vocabulary):
                return resolution
            encoder = _CancellableEncoder(self._encoder, cancelled) if cancelled else self._encoder
            notices: list[str] = []
            resolution = Resolution(resolve_examples(vocabulary, encoder, notices.append), notices)
            if _estimate_bytes(resolution) <= _MAX_CACHE_BYTES:
                with self._cache_lock:
                    self._cache[vocabulary.cache_key] = resolution
            return resolution


def count_example_views(vocabulary: Vocabulary) -> int:
    """Return the number of tower inputs that the example images of `vocabulary` make."""
    digests = {example.file.digest for examples in vocabulary.examples.values() for example in examples}
    return len(digests) * vocabulary.get_decode_options().tiles.view_count


@dataclass(frozen=True)
class _CancellableEncoder:
    encoder: Encoder
    cancelled: threading.Event

    @property
    def info(self) -> EncoderInfo:
        return self.encoder.info

    def embed_images(
        self, images: Iterable[EncodedImage], tiles: TileGrid = WHOLE_FRAME
    ) -> Iterator[Regions | InvalidImageError]:
        for result in self.encoder.embed_images(images, tiles):
            if self.cancelled.is_set():
                raise CancelledError
            yield result

    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        return self.encoder.embed_texts(texts)


def _estimate_bytes(resolution: Resolution) -> int:
    vocabulary = resolution.vocabulary
    texts = vocabulary.classes, vocabulary.templates, vocabulary.class_templates, vocabulary.background
    return max(vocabulary.array_bytes + len(repr((texts, vocabulary.fitted_on))), _MIN_ENTRY_BYTES)
