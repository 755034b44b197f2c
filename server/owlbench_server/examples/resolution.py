"""From a vocabulary with example boxes to one with learned queries."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from owlbench._internal.text import format_count, format_list, quote_value
from owlbench.encoder import Encoder, EncoderInfo, make_no_regions_error
from owlbench.errors import InvalidInputError
from owlbench.vocabulary import Vocabulary
from owlbench.vocabulary.example import Example
from owlbench.vocabulary.learned import LearnedParameters
from owlbench_server.examples.boxes import fit_box_regressor
from owlbench_server.examples.negatives import suppress_negatives
from owlbench_server.examples.positives import estimate_word_trust, fit_positives
from owlbench_server.examples.regions import ExampleRegions, collect_regions, describe_example
from owlbench_server.examples.update import ClassUpdate
from owlbench_server.perceptual_hash import compute_perceptual_hash, encode_token
from owlbench_server.postprocessing.queries import Queries, make_queries

_MIN_IOU = 0.2  # an example that no region overlaps this much is ignored
_MIN_REGRESSOR_COVERAGE = 0.9  # the fraction of classes with examples, because all classes share a regressor

_logger = logging.getLogger("owlbench")


def resolve_examples(
    vocabulary: Vocabulary, encoder: Encoder, warn: Callable[[str], object] = _logger.warning
) -> Vocabulary:
    """Return `vocabulary` with learned queries in place of its examples, and their images in `fitted_on`.

    `warn` receives a message about examples that have no effect, or a partial one. Raises InvalidInputError
    if the model has no regions, two examples contradict each other, or an image cannot be decoded.
    """
    if not vocabulary.examples:
        return vocabulary
    if not encoder.info.regions:
        raise make_no_regions_error(encoder.info)
    _validate_consistency(vocabulary)
    names = [name for name in vocabulary.classes if name in vocabulary.examples]
    words = replace(vocabulary, examples={}, background=()).resolve(names)
    queries = make_queries(words, encoder)
    examples = [
        (index, example)
        for index, name in enumerate(names)
        for example in sorted(set(vocabulary.examples[name]), key=_get_sort_key)
    ]
    regions, background = collect_regions(examples, queries, encoder, words.get_decode_options().tiles)
    is_usable = regions.ious[:, 0] >= _MIN_IOU
    ignored = [examples[index][1] for index in (~is_usable).nonzero()[:, 0].tolist()]
    for message in _make_warnings(vocabulary, ignored):
        warn(message)
    positives = regions.select_examples(is_usable & ~regions.is_negative)
    negatives = regions.select_examples(is_usable & regions.is_negative)

    learned_classes = set(words.learned.classes if words.learned else ())
    trust = estimate_word_trust(positives, torch.tensor([name in learned_classes for name in names]))
    update = fit_positives(positives, background, trust)
    if len(negatives):
        update = suppress_negatives(update, negatives, positives, background)
    regressor = _select_box_regressor(vocabulary, queries, positives, trust)
    return replace(
        vocabulary,
        examples={},
        learned=_make_parameters(vocabulary, queries, update, regressor, encoder.info),
        fitted_on=tuple(sorted({*vocabulary.fitted_on, *_hash_images([entry for _, entry in examples])})),
    )


def _validate_consistency(vocabulary: Vocabulary) -> None:
    for name, examples in vocabulary.examples.items():
        positive_boxes = {(example.file, example.box) for example in examples if not example.negative}
        for example in examples:
            if example.negative and (example.file, example.box) in positive_boxes:
                raise InvalidInputError(
                    f"class {quote_value(name)}: the example {describe_example(example)} is both positive "
                    "and negative; remove one"
                )


def _get_sort_key(example: Example) -> tuple[object, ...]:
    """Return a key that makes the result independent of the order of the examples."""
    return example.file.digest, example.box, example.negative


def _make_warnings(vocabulary: Vocabulary, ignored: Sequence[Example]) -> Iterator[str]:
    if ignored:
        yield (
            f"Ignoring {format_count(len(ignored), 'example')} that no region of the model overlaps: "
            f"{format_list(map(describe_example, ignored), separator='; ')}. Draw a box around one whole "
            "object; for small objects, use more tiles."
        )
    stage_classes = vocabulary.second_stage.classes if vocabulary.second_stage else ()
    if names := [name for name in vocabulary.examples if name in stage_classes]:
        yield (
            f"The second stage rescores {format_list(map(quote_value, names))}, and examples change only the "
            "first stage. For their full effect, add them to the labels and tune again."
        )


def _select_box_regressor(
    vocabulary: Vocabulary, queries: Queries, positives: ExampleRegions, trust: Tensor
) -> Tensor | None:
    """Return the tuned regressor, or one that is fitted to `positives` as far as the words are distrusted."""
    coverage = len(positives.classes.unique()) / len(vocabulary.classes)
    if vocabulary.learned or vocabulary.second_stage or coverage < _MIN_REGRESSOR_COVERAGE:
        return queries.box_regressor
    return fit_box_regressor(positives) * (1 - trust.mean())


def _make_parameters(
    vocabulary: Vocabulary, queries: Queries, update: ClassUpdate, regressor: Tensor | None, info: EncoderInfo
) -> LearnedParameters:
    """Return `queries` after `update`, followed by the learned queries of the classes without examples."""
    classes = torch.cat([torch.arange(len(queries.class_names)), queries.synonym_classes])
    word_weights = update.word_weights[classes]
    names = tuple(queries.class_names[index] for index in classes.tolist())
    vectors = (word_weights[:, None] * queries.vectors + update.vectors[classes]).numpy()
    biases = (
        update.biases[classes] + (0 if queries.biases is None else word_weights * queries.biases)
    ).numpy()
    if vocabulary.learned:
        kept = vocabulary.learned.rename_classes(
            {name: name for name in vocabulary.classes if name not in vocabulary.examples}
        )
        names += kept.classes
        vectors, biases = np.concatenate([vectors, kept.vectors]), np.concatenate([biases, kept.biases])
    return LearnedParameters(
        info.model, info.weights, names, vectors, biases, None if regressor is None else regressor.numpy()
    )


def _hash_images(examples: Sequence[Example]) -> list[str]:
    """Return the `fitted_on` entries of the images of `examples`: content keys and perceptual hashes."""
    files = {example.file for example in examples}
    hashes = filter(None, (compute_perceptual_hash(file.content) for file in files))
    return [*(file.digest[:32] for file in files), *map(encode_token, hashes)]
