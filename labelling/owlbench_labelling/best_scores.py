"""The notice for a run without detections: each prompt's best score, and what to try."""

import math
from collections.abc import Sequence
from pathlib import Path

from owlbench._internal.text import format_list, quote_value
from owlbench.errors import InvalidImageError, Parameter
from owlbench.limits import MAX_TOP_K
from owlbench.options import Options
from owlbench.vocabulary import Vocabulary
from owlbench_eval.progress import logger
from owlbench_eval.session import Session

_MAX_SAMPLED_IMAGES = 8  # each costs another pass through the model
_MAX_LISTED_CLASSES = 20
_MIN_USEFUL_SCORE = 0.01  # below this, a lower threshold returns mostly noise


def log_best_scores(
    session: Session, paths: Sequence[Path], vocabulary: Vocabulary | str, options: Options
) -> None:
    """Detect again with no threshold, on evenly spaced `paths`, and log each class's highest score."""
    step = math.ceil(len(paths) / _MAX_SAMPLED_IMAGES)
    sample = [path for path in paths[::step] if path.is_file()]  # a pipe cannot be read twice
    overrides: Options = {"threshold": 0, "class_thresholds": {}, "top_k": MAX_TOP_K, "nms": None}
    best_scores: dict[str, float] = {}
    for detections in session.detect_images(sample, vocabulary, options | overrides):
        if not isinstance(detections, InvalidImageError):
            # Scores descend, so each label's last entry in reverse order is its highest.
            scores = dict(zip(detections.labels[::-1], detections.scores[::-1].tolist(), strict=True))
            best_scores |= {label: max(score, best_scores.get(label, 0)) for label, score in scores.items()}
    if not best_scores:
        return
    ranking = sorted(best_scores.items(), key=lambda item: -item[1])
    score_texts = (f"{quote_value(label)} {score:.3g}" for label, score in ranking)
    logger.warning(
        "Nothing reached the threshold. Best scores%s: %s",
        f" on {len(sample)} of the {len(paths):,} images" if len(sample) < len(paths) else "",
        format_list(score_texts, _MAX_LISTED_CLASSES),
    )
    advice = "other words (a common English noun), or %s 2x2 for small objects."
    if (best_score := ranking[0][1]) >= _MIN_USEFUL_SCORE:
        threshold = math.floor(best_score * 800) / 1000  # a fifth below the best score
        logger.warning(f"Try %s {threshold:g}, {advice}", Parameter("threshold"), Parameter("tiles"))
    else:
        logger.warning(
            f"A lower %s would give mostly noise. Try {advice}", Parameter("threshold"), Parameter("tiles")
        )
