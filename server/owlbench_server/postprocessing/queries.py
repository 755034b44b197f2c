"""Conversion of a vocabulary to the query vectors that regions are scored against."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from owlbench._internal.text import quote_value
from owlbench.encoder import Encoder, EncoderInfo
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Queries:
    """Q queries for C classes: one per class in order, then additional synonyms, then background prompts."""

    class_names: tuple[str, ...]
    vectors: Tensor  # (Q, D) means of unit embeddings, not normalised again
    synonym_classes: Tensor  # the class of each additional synonym
    biases: Tensor | None = None  # (Q,) added to the logits
    box_regressor: Tensor | None = None  # (D + 1, 4)


def make_queries(vocabulary: Vocabulary, encoder: Encoder, device: torch.device | str = "cpu") -> Queries:
    """Embed the texts of `vocabulary` with `encoder`, and return its queries on `device`."""
    return build_queries(vocabulary, encoder.embed_texts(list_query_texts(vocabulary, encoder.info)), device)


def list_query_texts(vocabulary: Vocabulary, info: EncoderInfo) -> list[str]:
    """Return the texts to embed for `build_queries`. Raise InvalidInputError if tuned for other weights."""
    vocabulary.validate_examples_resolved()
    learned = vocabulary.learned
    if learned and (learned.weights, learned.vectors.shape[1]) != (info.weights, info.dimension):
        raise InvalidInputError(
            f"the vocabulary {quote_value(vocabulary.name)} was tuned for the model {learned.model} "
            f"(weights {learned.weights[:12]}), not for {info.model} (weights {info.weights[:12]}); "
            "use that model, or tune again"
        )
    return [text for _, texts in _list_text_queries(vocabulary) for text in texts]


def build_queries(
    vocabulary: Vocabulary, embeddings: NDArray[np.float32], device: torch.device | str
) -> Queries:
    """Return the queries of `vocabulary` from the (T, D) `embeddings` of `list_query_texts`."""
    text_queries, learned = _list_text_queries(vocabulary), vocabulary.learned
    text_counts = np.array([len(texts) for _, texts in text_queries], np.int64)
    vectors = np.add.reduceat(embeddings, text_counts.cumsum() - text_counts) / text_counts[:, None].astype(
        np.float32
    )
    query_classes = [index for index, _ in text_queries]
    biases = np.zeros(len(vectors), np.float32)
    if learned:
        class_indices = {name: index for index, name in enumerate(vocabulary.classes)}
        query_classes += [class_indices[name] for name in learned.classes]
        vectors, biases = np.concatenate([vectors, learned.vectors]), np.concatenate([biases, learned.biases])

    class_count, classes = len(vocabulary.classes), np.array(query_classes, np.int64)
    primary_indices = np.unique(classes, return_index=True)[1][:class_count]
    other_indices = np.setdiff1d(np.arange(len(classes)), primary_indices)
    order = np.concatenate([primary_indices, other_indices[classes[other_indices].argsort(kind="stable")]])
    other_classes = classes[order[class_count:]]
    regressor = learned.box_regressor if learned else None
    return Queries(
        class_names=tuple(vocabulary.classes),
        vectors=torch.from_numpy(vectors[order]).to(device),
        synonym_classes=torch.from_numpy(other_classes[other_classes < class_count]).to(device),
        biases=torch.from_numpy(biases[order]).to(device) if biases.any() else None,
        box_regressor=None if regressor is None else torch.tensor(regressor, device=device),
    )


def _list_text_queries(vocabulary: Vocabulary) -> list[tuple[int, tuple[str, ...]]]:
    """Return each text query's class index (C for the background), and the texts averaged for it."""
    learned_classes = set(vocabulary.learned.classes if vocabulary.learned else ())
    prompts = [[] if name in learned_classes else vocabulary.prompts(name) for name in vocabulary.classes]
    prompts.append(vocabulary.get_background_prompts())
    return [(index, texts) for index, phrases in enumerate(prompts) for texts in phrases]
