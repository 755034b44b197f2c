"""The result of a detect call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's N detections, by descending score."""

    boxes: NDArray[np.float32]  # (N, 4) xyxy in pixels of the upright image
    scores: NDArray[np.float32]  # (N,) from 0 to 1
    labels: list[str]  # N class names, as written
    class_ids: NDArray[np.int64]  # (N,) indices into the list of prompts, or of the vocabulary's classes
    width: int  # of the upright image
    height: int
    revision: str = ""  # of the model that produced the detections
    vocabulary_hash: str = ""  # of the vocabulary, with the effective options
    timings: Mapping[str, float] = field(default_factory=dict)  # seconds in each stage
    truncated: bool = False  # whether top_k dropped detections that reached their threshold

    def __len__(self) -> int:
        return len(self.scores)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable values, with scores rounded to 9 decimals and boxes to 3."""
        scores, boxes = self.scores.astype(float).round(9), self.boxes.astype(float).round(3)
        rows = zip(self.labels, self.class_ids.tolist(), scores.tolist(), boxes.tolist(), strict=True)
        return {
            "width": self.width,
            "height": self.height,
            "revision": self.revision,
            "vocabulary_hash": self.vocabulary_hash,
            "detections": [
                {"label": label, "class_id": class_id, "score": score, "box": box}
                for label, class_id, score, box in rows
            ],
        }

    def to_supervision(self) -> "supervision.Detections":
        """Return a copy as `supervision.Detections`. Requires the package supervision."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            data={"class_name": np.array(self.labels, dtype=str)},
        )
