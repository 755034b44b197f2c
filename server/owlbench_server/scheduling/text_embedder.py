"""Text embedding in small steps, with a bounded cache. Special tokens are tokenized as plain text."""

from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from owlbench._internal.text import format_list, quote_value
from owlbench.errors import InvalidInputError
from owlbench_server.backends.base import Backend
from owlbench_server.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_CACHED_TEXTS = 20_000
_TOKENIZED_PER_STEP = 1_000
_EMBEDDED_PER_STEP = 48
_MAX_LISTED_PROMPTS = 500


class TextEmbedder:
    """Embeds texts with the text tower, and caches the results. Not thread-safe."""

    def __init__(self, checkpoint: Checkpoint, backend: Callable[[], Backend]) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self._cache: LRUCache[str, NDArray[np.float32]] = LRUCache(MAX_CACHED_TEXTS)

    def embed_texts(self, texts: Sequence[str]) -> Generator[None, None, NDArray[np.float32]]:
        """Return (T, D) unit embeddings. Yield between steps, so that other requests can be interleaved."""
        embeddings = {text: self._cache[text] for text in texts if text in self._cache}
        uncached_texts = [text for text in dict.fromkeys(texts) if text not in embeddings]
        tokens: list[tuple[str, list[int]]] = []
        for chunk in batched(uncached_texts, _TOKENIZED_PER_STEP):
            tokens += [(text, self._tokenizer.encode(text).ids) for text in chunk]
            yield
        self._validate_lengths(tokens)
        tokens.sort(key=lambda item: len(item[1]))  # minimises padding
        for batch in batched(tokens, _EMBEDDED_PER_STEP):
            length = len(batch[-1][1])
            padded = np.array(
                [token_ids + [0] * (length - len(token_ids)) for _, token_ids in batch], np.int64
            )
            for (text, _), embedding in zip(batch, self._backend().run_texts(padded), strict=True):
                embeddings[text] = self._cache[text] = embedding.copy()
            yield
        return np.array([embeddings[text] for text in texts], np.float32).reshape(
            -1, self._checkpoint.dimension
        )

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self._backend().tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # or `!` would be padding, and `<|endoftext|>` end the text
        return tokenizer

    def _validate_lengths(self, tokens: Sequence[tuple[str, list[int]]]) -> None:
        """Raise InvalidInputError that lists each text with more token ids than the tower takes."""
        limit = self._checkpoint.max_tokens
        long_texts = [(text, len(token_ids)) for text, token_ids in tokens if len(token_ids) > limit]
        remedy = "or use the shorter template 'a {}', which scores as well"
        if len(long_texts) == 1:
            [(text, count)] = long_texts
            raise InvalidInputError(
                f"the prompt {quote_value(text, 1100)} is too long: {count - 2} tokens, and the limit is "
                f"{limit - 2} ({count} and {limit} with the start and end tokens); shorten it, {remedy}"
            )
        if long_texts:
            lines = (f"{quote_value(text, 1100)}: {count - 2} tokens" for text, count in long_texts)
            listing = format_list(lines, _MAX_LISTED_PROMPTS, "\n  ")
            raise InvalidInputError(
                f"{len(long_texts):,} prompts are too long; the limit is {limit - 2} tokens ({limit} with "
                f"the start and end tokens):\n  {listing}\nShorten them, {remedy}"
            )
