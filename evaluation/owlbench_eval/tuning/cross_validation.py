"""Cross-validation: each image is decoded by a vocabulary that was fitted without its fold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from owlbench._internal.arrays import Counts, Floats, Indices, Mask
from owlbench.detection_batch import DetectionBatch
from owlbench.vocabulary import Vocabulary
from owlbench_eval.inference import DatasetRunner, convert_to_results
from owlbench_eval.metrics import Matches, compute_nan_mean, match
from owlbench_eval.metrics.accumulation import ImageWeights
from owlbench_eval.statistics import draw_weights, estimate_intervals, resample_ap
from owlbench_eval.statistics.significance import Estimates

_RESAMPLE_COUNT = 255
_ONE_STANDARD_ERROR_P = 0.32  # the p-value of a gain of one standard error, with many clusters
_MIN_AP_GAIN = 1e-4


@dataclass(frozen=True, eq=False)
class Trial:
    """The out-of-fold result of one candidate configuration."""

    matches: Matches
    clusters: Indices  # (I,) of the images that `matches` covers
    ap_samples: Floats  # (1 + B,) the AP, followed by the AP of each bootstrap resample
    cluster_counts: Counts  # (1,) the labelled clusters

    @property
    def ap(self) -> float:
        return float(self.ap_samples[0])

    def is_better_than(self, other: Trial, alpha: float = _ONE_STANDARD_ERROR_P) -> bool:
        """Return whether the AP exceeds that of `other`, with a two-sided p-value below `alpha`."""
        return self.ap - other.ap > _MIN_AP_GAIN and bool(self.estimate_gain(other).p[0] < alpha)

    def estimate_gain(self, other: Trial) -> Estimates:
        """Return the (1,) AP gain over `other`, with its paired interval and p-value."""
        gains = self.ap_samples - other.ap_samples
        return estimate_intervals(gains[:1], gains[None, 1:], self.cluster_counts)


@dataclass(frozen=True, eq=False)
class CrossValidator:
    runner: DatasetRunner
    clusters: Indices  # (I,) the bootstrap resamples whole clusters
    folds: Indices  # (I,)
    seed: int
    max_detections: int | None = None  # per class and image; None: derived from the labels

    @cached_property
    def training_masks(self) -> list[Mask]:
        """For each fold, an (I,) mask of the images outside it."""
        return [self.folds != fold for fold in range(self.folds.max() + 1)]

    @cached_property
    def full_mask(self) -> Mask:
        return np.ones(len(self.runner), bool)

    @cached_property
    def weights(self) -> ImageWeights:
        """(I, 1 + B) a column of ones, followed by the image weights of each bootstrap resample."""
        return np.insert(draw_weights(self.clusters, _RESAMPLE_COUNT, self.seed), 0, 1, axis=1)

    def match_detections(
        self, batches: Sequence[DetectionBatch], image_indices: Indices | None = None
    ) -> Matches:
        """Match detections on all images of `runner`, with the same `max_detections` in every stage."""
        return match(self.runner.dataset, convert_to_results(batches, image_indices), self.max_detections)

    def resample_class_ap(self, matches: Matches, masks: Sequence[Mask]) -> Floats:
        """Return (M, C, 1 + B) each class's AP and its resamples, on each of M (I,) image `masks`."""
        return np.array(
            [resample_ap(matches, self.weights * mask[:, None], by_size=False)[0] for mask in masks]
        )

    def count_labelled_clusters(self, mask: Mask) -> Counts:
        """Return (1 + C,) the number of clusters in `mask` with any box, then with a box of each class."""
        dataset = self.runner.dataset
        truth = dataset.truth.select_rows(mask[dataset.truth.images] & ~dataset.truth.crowd)
        clusters, classes = np.unique([self.clusters[truth.images], truth.classes], axis=1)
        return np.insert(np.bincount(classes, minlength=len(dataset.class_ids)), 0, len(np.unique(clusters)))

    def run_trials(self, *candidates: Sequence[Vocabulary]) -> list[Trial]:
        """Return the trial of each candidate, which is one vocabulary per fold. Regions are read once."""
        fold_masks = [~mask for mask in self.training_masks]
        runs: list[list[DetectionBatch]] = [[] for _ in candidates]
        for mask, vocabularies in zip(fold_masks, zip(*candidates, strict=True), strict=True):
            for run, batches in zip(runs, self.runner.select_images(mask).predict(vocabularies), strict=True):
                run += batches
        image_indices = np.argsort(self.folds, kind="stable").astype(np.int32)
        counts = self.count_labelled_clusters(self.full_mask)[:1]
        # AP is computed per fold, then averaged. Pooling the folds' scores would penalise any fitting: if a
        # fold has many of a class's boxes, the fit without that fold gives the class low scores.
        return [
            Trial(
                matches,
                self.clusters,
                compute_nan_mean(compute_nan_mean(self.resample_class_ap(matches, fold_masks))),
                counts,
            )
            for matches in (self.match_detections(run, image_indices) for run in runs)
        ]
