"""Selection of how much of the network's box and scores to take, on images that it was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from owlbench._internal.arrays import Floats
from owlbench.options import DecodeOptions
from owlbench.vocabulary.second_stage import SecondStageSettings
from owlbench_eval.tuning.cross_validation import CrossValidator, Trial
from owlbench_server.postprocessing.decode import select_detections
from owlbench_server.second_stage.candidates import Candidates
from owlbench_server.second_stage.fusion import ClassMapping, fuse_stages
from owlbench_server.second_stage.inference import CropPredictions

# Box, quality and class. The grid is denser at high shares, since the network then trains further.
_SHARE_GRID = np.array([*product((0, 0.5, 0.85, 1), (0, 0.35, 0.7), (0, 0.5, 0.8, 1))])
_HALF_WEIGHT_BOX_COUNT = 3  # the AP of a class with few boxes is mostly noise, so it counts less
_AP_TEMPERATURE = 0.003  # settings that are about this close in AP share a resample's vote


@dataclass(frozen=True, eq=False)
class ValidationImage:
    size: tuple[int, int]  # upright
    boxes: Tensor  # (R, 4) the first stage's
    logits: Tensor  # (R, C)
    candidates: Candidates
    predictions: CropPredictions | None  # None without candidates


@dataclass(frozen=True, eq=False)
class ShareValidator:
    """Scores settings on stored network outputs. `validator` has only the validation images."""

    validator: CrossValidator
    images: Sequence[ValidationImage]
    mapping: ClassMapping

    def run_trial(self, settings: SecondStageSettings | None, options: DecodeOptions) -> Trial:
        """Return the trial of `settings`, or of the first stage alone if it is None."""
        runner = self.validator.runner
        outputs = (
            fuse_stages(
                image.boxes, image.logits, image.candidates, image.predictions, self.mapping, settings
            )
            if settings and image.predictions
            else (image.boxes, image.logits)
            for image in self.images
        )
        batch = select_detections(
            ((boxes[None], logits[None]) for boxes, logits in outputs),
            [image.size for image in self.images],
            runner.dataset.class_names,
            options.merge_options({"threshold": 0}),
        )
        runner.convert_to_label_frames([[batch]])
        matches, mask = self.validator.match_detections([batch]), self.validator.full_mask
        [class_ap] = self.validator.resample_class_ap(matches, [mask])
        weights = (matches.objects / (matches.objects + _HALF_WEIGHT_BOX_COUNT))[:, None] * ~np.isnan(
            class_ap
        )
        ap_samples = np.nansum(class_ap * weights, 0) / weights.sum(0).clip(min=1e-9)
        counts = self.validator.count_labelled_clusters(mask)[:1]
        return Trial(matches, self.validator.clusters, ap_samples, counts)

    def choose_settings(self, candidate_count: int, options: DecodeOptions) -> SecondStageSettings:
        """Return the mean over bootstrap resamples of the best shares. One argmax would fit the noise."""
        grid = [SecondStageSettings(candidate_count, *shares) for shares in _SHARE_GRID.tolist()]
        ap_samples = np.array([self.run_trial(settings, options).ap_samples for settings in grid])
        return SecondStageSettings(
            candidate_count, *average_best_rows(_SHARE_GRID, ap_samples).round(2).tolist()
        )


def average_best_rows(rows: Floats, ap_samples: Floats) -> Floats:
    """Return the mean of (S, D) `rows`, weighted by how often each has the best of (S, B) `ap_samples`."""
    votes = np.exp((ap_samples - ap_samples.max(0)) / _AP_TEMPERATURE)
    return np.asarray((votes / votes.sum(0)).mean(1) @ rows)
