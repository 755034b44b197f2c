"""The runner for transformers' other detectors: Grounding DINO, and closed-set models such as DETR.

They run in float32 with transformers' processors. Thresholds, NMS and top-k are owlbench's.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache, cachedmethod
from PIL import Image
from torch import Tensor

from owlbench._internal.text import format_list, format_suggestion, quote_value
from owlbench.boxes import convert_cxcywh_to_xyxy
from owlbench.detections import Detections
from owlbench.encoder import make_no_regions_error
from owlbench.errors import InvalidInputError, Parameter
from owlbench.images import ImageInput, open_image
from owlbench.options import WHOLE_FRAME
from owlbench.request import DetectionRequest
from owlbench.vocabulary import Vocabulary, match_names
from owlbench_server.models.files import GROUNDING_MODEL_TYPES, ModelFiles
from owlbench_server.models.loading import load_pretrained
from owlbench_server.models.runtime import resolve_runtime
from owlbench_server.postprocessing.decode import select_detections, validate_score_count
from owlbench_server.runners.base import ModelRunner

_MAX_INPUT_SIDE = 4096  # pixels. A larger image is reduced first, because processors copy it as floats
_MAX_ASPECT_RATIO = 16  # a thinner image is stretched, because processors would resize it to 0 pixels


class _ClosedSetScorer:
    """Scores the model's fixed labels. A class matches the labels that equal its name or a phrase."""

    def __init__(self, files: ModelFiles, device: str) -> None:
        self._name = files.name
        self._model, self._processor = load_pretrained(
            files, "AutoModelForObjectDetection", "AutoImageProcessor"
        )
        self._model.to(device)

    def build_queries(self, vocabulary: Vocabulary) -> Tensor:
        """Return a (2, M) tensor of label ids and their class indices; the background's index is C."""
        label_ids = {label: label_id for label_id, label in self._model.config.id2label.items()}
        groups = [(name, *phrases) for name, phrases in vocabulary.classes.items()]
        groups += [(phrase,) for phrase in vocabulary.background]
        labels = {text: match_names(label_ids, [text]).get(text) for group in groups for text in group}
        if unmatched := [group[0] for group in groups if not any(map(labels.get, group))]:
            hints = [quote_value(name) + format_suggestion(name, label_ids) for name in unmatched[:5]]
            raise InvalidInputError(
                f"{self._name} is a closed-set model with no label for "
                f"{format_list(hints + unmatched[5:])}; give one of its labels as the class's phrase in a "
                "vocabulary, or leave the class out"
            )
        return torch.tensor(
            [
                (label_ids[label], min(index, len(vocabulary.classes)))
                for index, group in enumerate(groups)
                for text in group
                if (label := labels[text])
            ]
        ).T

    def score_image(self, image: Image.Image, queries: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        outputs = self._model(**self._processor(images=image, return_tensors="pt").to(self._model.device))
        [result] = self._processor.post_process_object_detection(outputs, threshold=0, target_sizes=[(1, 1)])
        # A model with a sigmoid per label returns one box several times.
        boxes, box_indices = result["boxes"].unique(dim=0, return_inverse=True)
        scores = boxes.new_zeros(len(boxes), max(self._model.config.id2label) + 1)
        scores[box_indices, result["labels"]] = result["scores"]
        label_ids, class_indices = queries.to(boxes.device)
        yield boxes, scores[:, label_ids].logit(), class_indices


class _GroundingScorer:
    """Scores prompts that are joined into captions, with one forward pass for each caption.

    A prompt's logit is the maximum over its tokens. A phrase's templates share a caption, so that they
    can be averaged, and every caption holds the background prompts.
    """

    def __init__(self, files: ModelFiles, device: str) -> None:
        self._model, self._processor = load_pretrained(
            files, "AutoModelForZeroShotObjectDetection", "AutoProcessor"
        )
        self._model.to(device)

    def build_queries(self, vocabulary: Vocabulary) -> list[list[tuple[int, tuple[str, ...]]]]:
        """Return each caption's phrases, as a class index (C for the background) and the phrase's prompts."""
        background = [(len(vocabulary.classes), texts) for texts in vocabulary.get_background_prompts()]
        token_limit = self._model.config.max_text_len - 2  # less [CLS] and [SEP]
        token_limit -= sum(sum(self._count_tokens(texts)) for _, texts in background)
        captions: list[list[tuple[int, tuple[str, ...]]]] = []
        free_count, long_prompts = 0, []
        for class_index, name in enumerate(vocabulary.classes):
            for texts in vocabulary.prompts(name):
                if (token_count := sum(self._count_tokens(texts))) > token_limit:
                    long_prompts.append(
                        f"the prompt {quote_value(texts[0])} is too long: {token_count} tokens"
                    )
                if token_count > free_count:
                    captions.append(list(background))
                    free_count = token_limit
                captions[-1].append((class_index, texts))
                free_count -= token_count
        if long_prompts:
            raise InvalidInputError(
                format_list(long_prompts, 500, "\n"),
                f"\nThat counts all templates, and {max(token_limit, 0)} tokens fit beside the background "
                "prompts; use fewer words",
            )
        return captions

    def score_image(
        self, image: Image.Image, queries: list[list[tuple[int, tuple[str, ...]]]]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        pixels = self._processor(images=image, return_tensors="pt").to(self._model.device)
        for phrases in queries:
            texts = [text for _, phrase_texts in phrases for text in phrase_texts]
            caption = " ".join(f"{text.lower()}." for text in texts)
            tokens = self._processor(text=caption, return_tensors="pt").to(self._model.device)
            outputs = self._model(**pixels, **tokens)
            token_counts = self._count_tokens(texts)
            spans = outputs.logits[0, :, 1 : 1 + sum(token_counts)].split(token_counts, -1)
            text_logits = torch.stack([span[:, : max(span.shape[1] - 1, 1)].amax(-1) for span in spans], -1)
            templates = text_logits.split([len(phrase_texts) for _, phrase_texts in phrases], -1)
            yield (
                convert_cxcywh_to_xyxy(outputs.pred_boxes[0]),
                torch.stack([logits.mean(-1) for logits in templates], -1),
                torch.tensor([class_index for class_index, _ in phrases], device=text_logits.device),
            )

    def _count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return each text's length in a caption, its full stop included."""
        sentences = [f"{text.lower()}." for text in texts]
        return [*map(len, self._processor.tokenizer(sentences, add_special_tokens=False).input_ids)]


class TransformersRunner(ModelRunner):
    """Runs one image at a time, on one thread.

    A scorer yields, for each forward pass, (R, 4) xyxy boxes as fractions, (R, Q) logits and (Q,) classes.
    """

    capacity = 2

    def __init__(self, files: ModelFiles, device: str, precision: str, backend: str) -> None:
        for name, value, supported in ("precision", precision, "float32"), ("backend", backend, "torch"):
            if value not in ("auto", supported):
                raise InvalidInputError(
                    Parameter(name),
                    f" must be auto or {supported} for {files.name}, not {quote_value(value)}",
                )
        self.info = resolve_runtime(files, device, "float32", "torch")
        self._files = files
        self._executor = ThreadPoolExecutor(1, "owlbench-model")
        self._query_cache: LRUCache[str, Any] = LRUCache(16)

    def submit_detect(
        self, image: ImageInput, request: DetectionRequest, *, bgr: bool = False
    ) -> Future[Detections]:
        self._validate_open()
        return self._executor.submit(self._detect_image, image, request, bgr, time.perf_counter())

    def submit_queries(self, vocabulary: Vocabulary) -> Future[Any]:
        self._validate_open()
        return self._executor.submit(self._get_queries, vocabulary)

    def warm_up(self) -> None:
        self._executor.submit(lambda: self._scorer).result()

    def close(self) -> None:
        super().close()
        self._executor.shutdown()

    @cached_property
    def _scorer(self) -> Any:
        is_grounding = self._files.model_type in GROUNDING_MODEL_TYPES
        return (_GroundingScorer if is_grounding else _ClosedSetScorer)(self._files, self.info.device)

    @cachedmethod(lambda self: self._query_cache, key=lambda _, vocabulary: vocabulary.hash)
    def _get_queries(self, vocabulary: Vocabulary) -> Any:
        if vocabulary.learned or vocabulary.second_stage:
            raise make_no_regions_error(self.info)
        return self._scorer.build_queries(vocabulary)

    @torch.inference_mode()
    def _detect_image(
        self, source: ImageInput, request: DetectionRequest, bgr: bool, submit_time: float
    ) -> Detections:
        if request.options.tiles != WHOLE_FRAME:
            raise make_no_regions_error(self.info)
        times = [submit_time, time.perf_counter()]
        queries = self._get_queries(request.vocabulary)
        times.append(time.perf_counter())
        image = open_image(source, bgr=bgr).decode_pixels()
        model_input = _limit_size(image)
        times.append(time.perf_counter())
        class_names = tuple(request.vocabulary.classes)
        pass_boxes, pass_logits = [], []
        for boxes, logits, class_indices in self._scorer.score_image(model_input, queries):
            self._report_batch(1)
            pass_boxes.append(boxes.clamp(0, 1))
            validate_score_count(sum(map(len, pass_boxes)), len(class_names))
            class_logits = logits.new_full((len(boxes), len(class_names) + 1), -torch.inf)
            class_logits.scatter_reduce_(-1, class_indices.expand_as(logits), logits, "amax")
            is_empty = (pass_boxes[-1][:, 2:] <= pass_boxes[-1][:, :2]).any(-1, keepdim=True)
            pass_logits.append(
                class_logits[:, :-1].masked_fill(
                    is_empty | (class_logits[:, :-1] < class_logits[:, -1:]), -torch.inf
                )
            )
        times.append(time.perf_counter())
        scored = (torch.cat(pass_boxes)[None], torch.cat(pass_logits)[None])
        batch = select_detections([scored], [image.size], class_names, request.options)
        [detections] = batch.split_by_image(request, self.info.revision)
        seconds = np.diff([*times, time.perf_counter()]).tolist()
        stages = ("queue", "prompts", "image", "tower", "decode")
        return replace(detections, timings=dict(zip(stages, seconds, strict=True)))


def _limit_size(image: Image.Image) -> Image.Image:
    """Return `image`, resized if a processor could not take it. Boxes are fractions, so they still fit."""
    size = np.array(image.size) * min(1, _MAX_INPUT_SIDE / max(image.size))
    width, height = np.ceil(size.clip(min=max(size.max() / _MAX_ASPECT_RATIO, 4))).astype(int).tolist()
    return image if (width, height) == image.size else image.resize((width, height), reducing_gap=2)
