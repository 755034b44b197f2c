"""The stage that trains a crop network, validates it, and trains it further on all the images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from owlbench._internal.arrays import Mask
from owlbench._internal.text import format_count
from owlbench.limits import MAX_CANDIDATES
from owlbench.options import Options
from owlbench.vocabulary.second_stage import SecondStage
from owlbench_eval.datasets import Dataset
from owlbench_eval.detection_limits import count_objects_per_image
from owlbench_eval.report.tuning_schema import Effort
from owlbench_eval.tuning.clusters import renumber_clusters
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.second_stage.backbone import load_backbone, make_initial_network
from owlbench_eval.tuning.second_stage.images import (
    collect_training_images,
    iter_first_stage_outputs,
    make_source_loader,
)
from owlbench_eval.tuning.second_stage.training import Trainer
from owlbench_eval.tuning.second_stage.validation import ShareValidator, ValidationImage
from owlbench_eval.tuning.splits import get_labelled_mask
from owlbench_eval.tuning.stages.state import TuningState
from owlbench_server.cache_directory import get_cache_directory
from owlbench_server.second_stage.candidates import select_candidates
from owlbench_server.second_stage.crops import ImagePyramid
from owlbench_server.second_stage.fusion import ClassMapping
from owlbench_server.second_stage.inference import get_network_dtype, predict_crops
from owlbench_server.second_stage.network import CropNetwork
from owlbench_server.second_stage.weights import MAX_CLASS_COUNT, serialize_network

# Without the validation images, then with them.
STEP_COUNTS: dict[Effort, tuple[int, int]] = {"normal": (1300, 700), "thorough": (3600, 1800)}

_NAME = "second stage"
_MIN_CLASS_BOX_COUNT = 3  # a rarer class keeps its first-stage result
_MAX_VALIDATION_IMAGES = 100
_MIN_AP_GAIN = 0.01  # the choice of shares alone can give a smaller one
_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_OBJECT = 64, 2.5
_SOFT_NMS: Options = {"nms_mode": "soft", "soft_sigma": 0.3}  # corrected boxes overlap more than regions do


def add_second_stage(
    state: TuningState, validator: CrossValidator, effort: Effort, *, is_nms_fixed: bool
) -> TuningState:
    """Return `state` with a second stage, if that gains on the validation images."""
    dataset, session = validator.runner.dataset, validator.runner.session
    validation_mask = _choose_validation_images(validator)
    output_names = _get_frequent_classes(dataset, validator.full_mask)
    validated_names = _get_frequent_classes(dataset, ~validation_mask)
    if not validated_names:
        return state.add_stage(_NAME, None, "too few boxes", kept=False)
    output_indices = {name: index for index, name in enumerate(output_names)}
    outputs = torch.tensor([output_indices.get(name, len(output_names)) for name in dataset.class_names])
    output_names.append("")  # one output for all the rare classes
    object_count = int(count_objects_per_image(dataset).max())
    candidate_count = min(
        max(_MIN_CANDIDATE_COUNT, round(_CANDIDATES_PER_OBJECT * object_count)), MAX_CANDIDATES
    )

    images = collect_training_images(validator, state.fold_vocabularies, outputs, candidate_count)
    trainer = Trainer(
        make_source_loader(validator.runner.lookup.tiles),
        session.device,
        get_network_dtype(session.info.precision, session.device),
        validator.seed,
        get_cache_directory(session.config.cache),
        session.progress,
    )
    network = make_initial_network(load_backbone(), len(output_names), validator.seed)
    first_images = [images[index] for index in np.flatnonzero(~validation_mask)]
    trainer.train_network(network, first_images, STEP_COUNTS[effort][0], "Training the second stage (1 of 2)")

    names = [name if name in validated_names else "" for name in output_names]
    shares = _predict_validation_images(
        state, validator, validation_mask, trainer, network, names, candidate_count
    )
    vocabulary = state.vocabulary.resolve(dataset.class_names, **({} if is_nms_fixed else _SOFT_NMS))
    options = vocabulary.get_decode_options()
    settings = shares.choose_settings(candidate_count, options)
    trial = shares.run_trial(settings, options)
    first_ap = max(
        shares.run_trial(None, each).ap for each in (options, state.vocabulary.get_decode_options())
    )
    setting = (
        f"box {settings.box_share:g}, quality {settings.quality_share:g}, class {settings.class_share:g}; "
        f"from {first_ap * 100:.1f} on {format_count(int(validation_mask.sum()), 'image')}"
    )
    if not trial.ap >= first_ap + _MIN_AP_GAIN:
        return state.add_stage(_NAME, trial.ap, setting, kept=False)

    images += [images[index] for index in np.flatnonzero(validation_mask)]  # twice, as they are new to it
    trainer.train_network(network, images, STEP_COUNTS[effort][1], "Training the second stage (2 of 2)")
    stage = SecondStage(tuple(output_names), settings, serialize_network(network))
    state = replace(state, vocabulary=replace(vocabulary, second_stage=stage), trial=trial)
    return state.add_stage(_NAME, trial.ap, setting, kept=True)


def _choose_validation_images(validator: CrossValidator) -> Mask:
    """Return the (I,) mask of the fold that covers the classes best, cut to about _MAX_VALIDATION_IMAGES."""
    fold_masks = [~mask for mask in validator.training_masks]
    mask = max(fold_masks, key=lambda mask: np.sqrt(validator.count_labelled_clusters(mask)[1:]).sum())
    order = np.lexsort((validator.clusters, ~get_labelled_mask(validator.runner.dataset), ~mask))
    return mask & np.isin(validator.clusters, validator.clusters[order[:_MAX_VALIDATION_IMAGES]])


def _get_frequent_classes(dataset: Dataset, mask: Mask) -> list[str]:
    truth = dataset.truth
    counts = np.bincount(truth.classes[mask[truth.images] & ~truth.crowd])
    indices = np.sort(np.argsort(-counts, kind="stable")[: MAX_CLASS_COUNT - 1])
    return [dataset.class_names[index] for index in indices[counts[indices] >= _MIN_CLASS_BOX_COUNT]]


def _predict_validation_images(
    state: TuningState,
    validator: CrossValidator,
    mask: Mask,
    trainer: Trainer,
    network: CropNetwork,
    output_names: Sequence[str],
    candidate_count: int,
) -> ShareValidator:
    runner, images = validator.runner.select_images(mask), []
    mapping = ClassMapping.from_names(runner.dataset.class_names, output_names, trainer.device)
    first_stage = iter_first_stage_outputs(validator, state.fold_vocabularies, mask)
    outputs = zip(runner.dataset.get_image_paths(), first_stage, strict=True)
    for path, (header, boxes, logits) in trainer.progress(
        outputs, len(runner), "Validating the second stage"
    ):
        boxes, logits, predictions = boxes.to(trainer.device), logits.to(trainer.device), None
        candidates = select_candidates(boxes, logits[:, mapping.class_indices], candidate_count)
        if len(candidates.boxes):
            pyramid = ImagePyramid(trainer.load_source(path), trainer.device)
            predictions = predict_crops(network, pyramid, candidates, trainer.dtype)
        images.append(ValidationImage((header.width, header.height), boxes, logits, candidates, predictions))
    clusters = renumber_clusters(validator.clusters[mask])
    subset = replace(validator, runner=runner, clusters=clusters, folds=np.zeros_like(clusters))
    return ShareValidator(subset, images, mapping)
