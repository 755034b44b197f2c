"""A cache of vocabulary files, for callers that are given the same path with every image."""

from collections.abc import Hashable
from functools import lru_cache
from pathlib import Path

from owlbench._internal.file_signature import get_file_signature
from owlbench.vocabulary.model import Vocabulary, VocabularySource


def load_cached_vocabulary(source: VocabularySource) -> Vocabulary:
    """Return `Vocabulary.load(source)`. A file is read again only if it or an example image has changed."""
    if isinstance(source, Vocabulary):
        return source
    source = source if isinstance(source, str) else Path(source)  # only a string can name a built-in
    signature = get_file_signature(Path(source))
    vocabulary = _load_vocabulary(source, signature)
    if all(example.is_current() for examples in vocabulary.examples.values() for example in examples):
        return vocabulary
    _load_vocabulary.cache_clear()
    return _load_vocabulary(source, signature)


@lru_cache(maxsize=16)
def _load_vocabulary(source: str | Path, _signature: Hashable) -> Vocabulary:
    return Vocabulary.load(source)
