"""The vocabularies that a server serves, and a cache of validated detection requests."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from cachetools import LRUCache

from owlbench._internal.text import format_list, quote_value
from owlbench.errors import InvalidInputError
from owlbench.request import DetectionRequest, make_request, validate_vocabulary
from owlbench.rpc import serialization
from owlbench.rpc.vocabulary_serialization import deserialize_vocabulary, validate_class_count
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary import Vocabulary, VocabularySource

if TYPE_CHECKING:
    from owlbench_server.detector import Detector

_MAX_CACHE_BYTES = 16 * 2**20  # of serialized requests
_MIN_ENTRY_BYTES = 2**16  # counted for a smaller request, so that the entry count is bounded too
_MAX_INLINE_BYTES = 2048  # validating this many bytes is faster than dispatching to a thread


def load_vocabulary(source: VocabularySource) -> Vocabulary:
    """Load and validate a vocabulary without the model, or raise InvalidInputError that names `source`."""
    vocabulary = Vocabulary.load(source)
    try:
        validate_vocabulary(vocabulary)
    except InvalidInputError as error:
        raise _prefix_error(source, error) from error
    return vocabulary


def prepare_vocabulary(detector: "Detector", source: VocabularySource, vocabulary: Vocabulary) -> Vocabulary:
    """Return `vocabulary` resolved and embedded, so that an invalid one raises here, not in a request."""
    try:
        resolved = detector.resolve_examples(vocabulary) if vocabulary.examples else vocabulary
        queries = detector.runner.submit_queries(resolved)
        try:
            queries.result()
        finally:
            queries.cancel()  # if a signal ended the wait
    except InvalidInputError as error:
        raise _prefix_error(source, error) from error
    return resolved


def index_by_name(vocabularies: Iterable[Vocabulary]) -> dict[str, Vocabulary]:
    """Return `vocabularies` keyed by name, or raise InvalidInputError for a duplicate name."""
    vocabularies_by_name: dict[str, Vocabulary] = {}
    for vocabulary in vocabularies:
        if vocabulary.name in vocabularies_by_name:
            raise InvalidInputError(
                f"two vocabularies are named {quote_value(vocabulary.name)}; change one's `name`"
            )
        vocabularies_by_name[vocabulary.name] = vocabulary
    return vocabularies_by_name


def _prefix_error(source: VocabularySource, error: InvalidInputError) -> InvalidInputError:
    return InvalidInputError(f"{source.name if isinstance(source, Vocabulary) else source}: ", *error.args)


class Catalog:
    """The served vocabularies. A reload creates a new catalog, which invalidates the cached requests."""

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self._vocabularies = index_by_name(vocabularies)
        self._request_cache: LRUCache[bytes, tuple[DetectionRequest, int]] = LRUCache(
            _MAX_CACHE_BYTES, lambda entry: entry[1]
        )
        self.summaries: Mapping[str, serialization.ServedVocabulary] = {
            name: serialization.ServedVocabulary(vocabulary.hash, tuple(vocabulary.classes))
            for name, vocabulary in self._vocabularies.items()
        }

    async def resolve_request(
        self, message: pb.DetectRequest, received: Vocabulary | None = None
    ) -> DetectionRequest:
        """Return the validated request for `message`, whose image is cleared, or raise InvalidInputError.

        `received` replaces the message's vocabulary. Such a request is not cached: it would retain weights.
        """
        validate_class_count(max(len(message.prompts), len(message.vocabulary.classes)))
        if received:
            return await asyncio.to_thread(self._parse_request, message, received)
        key = message.SerializeToString(deterministic=True)
        if cached := self._request_cache.get(key):
            return cached[0]
        is_inline = len(key) <= _MAX_INLINE_BYTES and not message.vocabulary_name
        request = (
            self._parse_request(message)
            if is_inline
            else await asyncio.to_thread(self._parse_request, message)
        )
        if len(key) <= _MAX_CACHE_BYTES:
            self._request_cache[key] = request, max(len(key), _MIN_ENTRY_BYTES)
        return request

    def _parse_request(
        self, message: pb.DetectRequest, received: Vocabulary | None = None
    ) -> DetectionRequest:
        options = serialization.deserialize_decode_options(message.options)
        vocabulary = self._resolve_vocabulary(message, received)
        request = make_request(message.prompts or None, vocabulary, message.templates or None, options)
        _ = request.vocabulary.hash, request.hash  # slow the first time, so kept off the event loop
        return request

    def _resolve_vocabulary(
        self, message: pb.DetectRequest, received: Vocabulary | None
    ) -> Vocabulary | None:
        name = message.vocabulary_name
        if message.HasField("vocabulary"):
            if name:
                raise InvalidInputError("give either a vocabulary or the name of one, not both")
            return received or deserialize_vocabulary(message.vocabulary)
        return self.get_vocabulary(name) if name else None

    def get_vocabulary(self, name: str) -> Vocabulary:
        """Return the served vocabulary called `name`, or raise InvalidInputError."""
        if name not in self._vocabularies:
            raise InvalidInputError(
                f"the server holds no vocabulary named {quote_value(name)} (it has "
                f"{format_list(map(quote_value, self._vocabularies), 20) or 'none'}); start it with -v FILE, "
                "or send the vocabulary itself"
            )
        return self._vocabularies[name]
