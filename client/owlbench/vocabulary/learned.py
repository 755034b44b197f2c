"""The arrays that tuning adds to a vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from owlbench.errors import InvalidInputError


class _SerializedParameters(msgspec.Struct, forbid_unknown_fields=True):
    """The MessagePack schema. Arrays are little-endian float32."""

    dimension: int
    classes: tuple[str, ...]
    vectors: bytes
    biases: bytes
    box_regressor: bytes | None


@dataclass(frozen=True, eq=False)
class LearnedParameters:
    """Q learned queries, which replace their classes' prompts, and a box regressor.

    A learned query scores `sigmoid((embedding · vector + shift) * scale + bias)`.
    """

    model: str
    weights: str  # EncoderInfo.weights of the only model that these arrays are valid for
    classes: tuple[str, ...]  # the class of each query; a class may have several, or none
    vectors: NDArray[np.float32]  # (Q, D)
    biases: NDArray[np.float32]  # (Q,)
    box_regressor: NDArray[np.float32] | None = None  # (D + 1, 4): [embedding, 1] to (tx, ty, tw, th)

    def __post_init__(self) -> None:
        query_count, regressor = len(self.classes), self.box_regressor
        if (
            self.vectors.ndim != 2
            or (len(self.vectors), self.biases.shape) != (query_count, (query_count,))
            or (regressor is not None and regressor.shape != (self.vectors.shape[1] + 1, 4))
        ):
            raise InvalidInputError("the learned arrays' shapes are inconsistent")
        if not all(
            np.isfinite(array).all() for array in (self.vectors, self.biases, regressor) if array is not None
        ):
            raise InvalidInputError("the learned arrays contain values that are not finite")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnedParameters) and (self.weights, self.packed) == (
            other.weights,
            other.packed,
        )

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        """Return only the queries whose class is a key of `names`, with that class renamed to its value."""
        indices = [index for index, name in enumerate(self.classes) if name in names]
        classes = tuple(names[self.classes[index]] for index in indices)
        return replace(self, classes=classes, vectors=self.vectors[indices], biases=self.biases[indices])

    @cached_property
    def packed(self) -> bytes:
        """The classes and arrays as MessagePack, for a file or a request."""
        vectors, biases = (array.astype("<f4").tobytes() for array in (self.vectors, self.biases))
        regressor = None if self.box_regressor is None else self.box_regressor.astype("<f4").tobytes()
        return msgspec.msgpack.encode(
            _SerializedParameters(self.vectors.shape[1], self.classes, vectors, biases, regressor)
        )

    @classmethod
    def from_bytes(cls, model: str, weights: str, packed: bytes) -> Self:
        """Return the parameters serialized in `packed`, or raise InvalidInputError if it is corrupt."""
        try:
            fields = msgspec.msgpack.decode(packed, type=_SerializedParameters)
            vectors = _unpack_floats(fields.vectors).reshape(len(fields.classes), fields.dimension)
            regressor = (
                None if fields.box_regressor is None else _unpack_floats(fields.box_regressor).reshape(-1, 4)
            )
            return cls(model, weights, fields.classes, vectors, _unpack_floats(fields.biases), regressor)
        except (msgspec.MsgspecError, ValueError) as error:
            raise InvalidInputError(f"the learned arrays are corrupt: {error}") from error


def _unpack_floats(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, "<f4").astype(np.float32)
