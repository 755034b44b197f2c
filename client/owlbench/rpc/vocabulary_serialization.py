"""Conversion between a `Vocabulary` and its message, in both directions."""

from collections import Counter
from collections.abc import Iterable

from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_TEXTS
from owlbench.rpc.serialization import deserialize_decode_options, deserialize_image, serialize_decode_options
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary import BUILT_IN_TEMPLATES, Example, Vocabulary
from owlbench.vocabulary.example import validate_example_count
from owlbench.vocabulary.second_stage import NetworkWeights, SecondStage, SecondStageSettings


def serialize_vocabulary(vocabulary: Vocabulary, *, include_weights: bool = True) -> pb.Vocabulary:
    """Return the message for `vocabulary`. Without `include_weights`, it has only the weights' digest."""
    message = pb.Vocabulary(
        name=vocabulary.name,
        classes=[pb.VocabularyClass(name=name, phrases=texts) for name, texts in vocabulary.classes.items()],
        templates=vocabulary.templates,
        class_templates={
            name: pb.Templates(templates=texts) for name, texts in vocabulary.class_templates.items()
        },
        background=vocabulary.background,
        options=serialize_decode_options(vocabulary.options),
    )
    if learned := vocabulary.learned:
        message.learned.CopyFrom(
            pb.Learned(model=learned.model, weights=learned.weights, arrays=learned.packed)
        )
    if stage := vocabulary.second_stage:
        message.second_stage.CopyFrom(
            pb.SecondStage(
                classes=stage.classes,
                settings=stage.settings.to_strings(),
                digest=stage.weights.digest,
                weights=stage.weights.data if include_weights else None,
            )
        )
    image_indices: dict[str, int] = {}
    for name, examples in vocabulary.examples.items():
        for example in examples:
            index = image_indices.setdefault(example.file.digest, len(image_indices))
            if index == len(message.example_images):
                message.example_images.add(encoded=example.file.content)
            message.examples.add(
                class_name=name, image_index=index, box=example.box, negative=example.negative
            )
    return message


def deserialize_vocabulary(
    message: pb.Vocabulary, fitted_on: Iterable[str] = (), weights: NetworkWeights | None = None
) -> Vocabulary:
    """Return the validated vocabulary. `weights`, if set, are used in place of the message's."""
    from owlbench.vocabulary.learned import LearnedParameters  # a client rarely needs it

    validate_class_count(max(len(message.classes), len(message.second_stage.classes)))
    classes = {entry.name: entry.phrases for entry in message.classes}
    if len(classes) < len(message.classes):
        [(name, _)] = Counter(entry.name for entry in message.classes).most_common(1)
        raise InvalidInputError(
            f"the class {quote_value(name)} is listed twice; list its phrases in one entry"
        )
    learned, stage = message.learned, message.second_stage
    return Vocabulary(
        classes,
        name=message.name or "vocabulary",
        templates=message.templates or BUILT_IN_TEMPLATES["photo"],
        class_templates={name: entry.templates for name, entry in message.class_templates.items()},
        background=message.background,
        examples=_deserialize_examples(message),
        options=deserialize_decode_options(message.options),
        learned=LearnedParameters.from_bytes(learned.model, learned.weights, learned.arrays)
        if learned.ListFields()
        else None,
        second_stage=SecondStage(
            tuple(stage.classes),
            SecondStageSettings.from_strings(stage.settings),
            weights or deserialize_weights(stage),
        )
        if message.HasField("second_stage")
        else None,
        fitted_on=fitted_on,
    )


def deserialize_weights(message: pb.SecondStage) -> NetworkWeights:
    """Return the weights in `message`, or raise InvalidInputError if it has another `digest`."""
    weights = NetworkWeights(message.weights)
    if message.digest not in ("", weights.digest):
        raise InvalidInputError(
            f"the SHA-256 of the second stage's weights is {weights.digest}, not its digest "
            f"{quote_value(message.digest)}"
        )
    return weights


def validate_class_count(class_count: int) -> None:
    """Check the length of a repeated field before its entries, whose validation could take gigabytes."""
    if class_count > MAX_TEXTS:
        raise InvalidInputError(f"{class_count:,} classes are over the limit of {MAX_TEXTS:,}")


def _deserialize_examples(message: pb.Vocabulary) -> dict[str, list[Example]]:
    validate_example_count(max(len(message.examples), len(message.example_images)))
    if {entry.image_index for entry in message.examples} != set(range(len(message.example_images))):
        raise InvalidInputError(
            f"each example's image_index must be the zero-based index of one of the "
            f"{len(message.example_images):,} example_images, and each of those must have an example"
        )
    examples: dict[str, list[Example]] = {}
    contents: dict[int, bytes] = {}  # by image index, so that each image is copied and encoded once
    for entry in message.examples:
        index = entry.image_index
        try:
            image = contents.get(index) or deserialize_image(message.example_images[index])
            example = Example(image, entry.box, entry.negative)
        except InvalidInputError as error:  # never an InvalidImageError, after which a caller continues
            raise InvalidInputError(f"example_images[{index}]: {error}") from error
        contents[index] = example.file.content
        examples.setdefault(entry.class_name, []).append(example)
    return examples
