"""`Detector`: the public interface to a model in this process."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from owlbench._internal.files import StrPath
from owlbench._internal.pipelining import map_pipelined
from owlbench._internal.prompt_notices import log_prompt_notices
from owlbench.detections import Detections
from owlbench.encoder import EncodedImage
from owlbench.errors import InvalidImageError, InvalidInputError, Parameter
from owlbench.images import ImageInput, validate_image_iterable
from owlbench.options import WHOLE_FRAME, Options, TileGrid
from owlbench.regions import Regions
from owlbench.request import DetectionRequest, combine_examples, make_request
from owlbench.vocabulary import ExamplesByClass, Texts, Vocabulary, VocabularySource
from owlbench.vocabulary.file_cache import load_cached_vocabulary
from owlbench_server import DEFAULT_MODEL
from owlbench_server.cores import count_usable_cores
from owlbench_server.example_resolver import ExampleResolver
from owlbench_server.models.checkpoint import read_checkpoint
from owlbench_server.models.files import OWL_MODEL_TYPES, find_model_files
from owlbench_server.models.runtime import limit_torch_threads
from owlbench_server.runners.base import ModelRunner
from owlbench_server.runners.owl_runner import OwlRunner
from owlbench_server.runners.transformers_runner import TransformersRunner


class Detector:
    """The same `detect` as `Client`, without a server. Safe to share between threads.

    The weights load on first use. `cores` limits the threads of OpenVINO, of the image decoders and (in the
    whole process) of torch. Its default is the cores that the process's affinity and cgroup allow.
    """

    def __init__(
        self,
        model: StrPath = DEFAULT_MODEL,
        *,
        device: str = "auto",
        precision: str = "auto",
        cache: StrPath | None = None,
        backend: str = "auto",
        cores: int | None = None,
    ) -> None:
        if cores is not None and cores < 1:
            raise InvalidInputError(Parameter("cores"), f" must be 1 or more, or None, not {cores!r}")
        files, cores = find_model_files(model), cores or count_usable_cores()
        limit_torch_threads(cores)
        self.runner: ModelRunner = (
            OwlRunner(read_checkpoint(files), str(device), precision, backend, cache, cores)
            if files.model_type in OWL_MODEL_TYPES
            else TransformersRunner(files, str(device), precision, backend)
        )
        self.info = self.runner.info
        self._example_resolver = ExampleResolver(self)

    def detect(
        self,
        image: ImageInput,
        prompts: Texts | None = None,
        *,
        vocabulary: VocabularySource | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        **options: Any,
    ) -> Detections:
        """Return the detections of `prompts` or a `vocabulary`, and of any `examples`, in one image."""
        return self.runner.submit_detect(
            image, self._build_request(prompts, vocabulary, templates, examples, options), bgr=bgr
        ).result()

    @overload
    def detect_many(
        self,
        images: Iterable[ImageInput],
        prompts: Texts | None = None,
        *,
        vocabulary: VocabularySource | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: Literal[False] = False,
        **options: Any,
    ) -> Iterator[Detections]: ...

    @overload
    def detect_many(
        self,
        images: Iterable[ImageInput],
        prompts: Texts | None = None,
        *,
        vocabulary: VocabularySource | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: bool,
        **options: Any,
    ) -> Iterator[Detections | InvalidImageError]: ...

    def detect_many(
        self,
        images: Iterable[ImageInput],
        prompts: Texts | None = None,
        *,
        vocabulary: VocabularySource | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: bool = False,
        **options: Any,
    ) -> Iterator[Detections | InvalidImageError]:
        """Yield each image's detections in order. With `return_errors`, an invalid image yields its error."""
        validate_image_iterable(images)
        request = self._build_request(prompts, vocabulary, templates, examples, options)
        self.runner.submit_queries(request.vocabulary).result()
        frames = (_copy_if_mutable(image) for image in images)
        for result in map_pipelined(
            lambda image: self.runner.submit_detect(image, request, bgr=bgr), frames, self.runner.capacity
        ):
            if isinstance(result, InvalidImageError) and not return_errors:
                raise result
            yield result

    def resolve_examples(self, vocabulary: VocabularySource) -> Vocabulary:
        """Return `vocabulary` with learned queries in place of its examples. The result is cached."""
        vocabulary = Vocabulary.load(vocabulary)
        if not (resolution := self._example_resolver.get_cached(vocabulary)):
            resolution = self._example_resolver.resolve_examples(vocabulary)
            for notice in resolution.notices:
                logging.getLogger("owlbench").warning("%s", notice)
        return resolution.vocabulary

    def embed_images(
        self, images: Iterable[EncodedImage], tiles: TileGrid = WHOLE_FRAME
    ) -> Iterator[Regions | InvalidImageError]:
        return map_pipelined(
            lambda image: self.runner.submit_image(image, tiles), images, self.runner.capacity
        )

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return self.runner.submit_texts(texts).result()

    def warm_up(self) -> None:
        """Load and run the model now, so that the first request has no start-up latency."""
        self.runner.warm_up()

    def close(self) -> None:
        """Finish the work in flight, and stop the threads."""
        self.runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_request(
        self,
        prompts: Texts | None,
        source: VocabularySource | None,
        templates: Texts | None,
        examples: ExamplesByClass | None,
        options: Options,
    ) -> DetectionRequest:
        vocabulary = None if source is None else load_cached_vocabulary(source)
        if combined := combine_examples(prompts, vocabulary, templates, examples, options):
            vocabulary, class_ids = combined
            request = make_request(None, self.resolve_examples(vocabulary), None, options)
            request = replace(request, class_ids=class_ids)
        else:
            request = make_request(prompts, vocabulary, templates, options)
        log_prompt_notices(request.vocabulary)
        return request


def _copy_if_mutable(image: ImageInput) -> ImageInput:
    """Copy a mutable image: a video reader reuses one buffer while earlier frames are still queued."""
    with suppress(OSError):  # a corrupt PIL image raises later, at its position in the results
        return image.copy() if isinstance(image, np.ndarray | Image.Image | bytearray) else image
    return image
