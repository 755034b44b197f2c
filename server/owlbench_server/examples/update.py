"""The change that examples make to each class's queries."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class ClassUpdate:
    """Each query `q` of a class becomes `word_weights × q + vectors`, and its bias likewise."""

    word_weights: Tensor  # (C,)
    vectors: Tensor  # (C, D)
    biases: Tensor  # (C,)

    def compute_logits(
        self, classes: Tensor, word_logits: Tensor, features: Tensor, offsets: Tensor
    ) -> Tensor:
        """Return the (E, K) updated logits of (E,) `classes`, from (E, K) `word_logits`.

        `features` (E, K, D) are embeddings × scale. `offsets` (E, K) are shift × scale.
        """
        logits = offsets.lerp(word_logits, self.word_weights[classes, None]) + self.biases[classes, None]
        return logits + (features @ self.vectors[classes, :, None])[..., 0]
