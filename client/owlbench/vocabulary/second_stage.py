"""The second stage that tuning adds to a vocabulary: a network that rescores and corrects each candidate."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Self

from owlbench._internal.validation import validate_keys
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_CANDIDATES, MAX_NETWORK_BYTES


@dataclass(frozen=True)
class SecondStageSettings:
    """How the network is applied. Each share is from 0 (the first stage's value) to 1 (the network's)."""

    candidate_count: int  # boxes cropped from each image
    box_share: float
    quality_share: float  # of the score that a box holds any object
    class_share: float  # of the choice among the classes

    def __post_init__(self) -> None:
        for field in fields(self):  # so that 1, 1.0 and a NumPy scalar are saved and hashed alike
            vars(self)[field.name] = field.type(getattr(self, field.name))  # type: ignore[operator]
        if not 1 <= self.candidate_count <= MAX_CANDIDATES:
            raise InvalidInputError(
                f"the second stage's candidate_count must be from 1 to {MAX_CANDIDATES:,}, "
                f"not {self.candidate_count}"
            )
        for name in ("box_share", "quality_share", "class_share"):
            if not 0 <= (share := getattr(self, name)) <= 1:
                raise InvalidInputError(f"the second stage's {name} must be from 0 to 1, not {share}")

    @classmethod
    def from_strings(cls, values: Mapping[str, str]) -> Self:
        """Return the settings of a file or a request, or raise InvalidInputError."""
        import msgspec  # a client that only sends a vocabulary does not need it

        validate_keys(values, cls.__annotations__, "second-stage setting")
        try:
            return msgspec.convert(dict(values), cls, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidInputError(f"the second stage's settings are invalid: {error}") from error

    def to_strings(self) -> dict[str, str]:
        return {name: str(value) for name, value in asdict(self).items()}


@dataclass(frozen=True, eq=False)
class NetworkWeights:
    """A network's tensors in the safetensors format. Only the process that runs the network parses them."""

    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) > MAX_NETWORK_BYTES:
            raise InvalidInputError(
                f"the second stage's {len(self.data):,} bytes are over the limit of {MAX_NETWORK_BYTES:,}"
            )

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data`, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkWeights) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"NetworkWeights({self.digest[:16]})"


@dataclass(frozen=True)
class SecondStage:
    """A trained network and its settings. A class that is not in `classes` keeps its first-stage result."""

    classes: tuple[str, ...]  # the class of each output; empty for an output that the vocabulary dropped
    settings: SecondStageSettings
    weights: NetworkWeights

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        """Return a copy with each class renamed to its value in `names`, and the others dropped."""
        return replace(self, classes=tuple(names.get(name, "") for name in self.classes))
