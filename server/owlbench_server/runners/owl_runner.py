"""The runner for OWL-ViT and OWLv2: images go to the pipeline, and prompts to the text tower."""

import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future

from cachetools import LRUCache

from owlbench._internal.arrays import Embeddings
from owlbench._internal.files import StrPath
from owlbench.detections import Detections
from owlbench.errors import InvalidInputError
from owlbench.images import ImageInput
from owlbench.limits import MAX_TEXTS
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions
from owlbench.request import DetectionRequest
from owlbench.vocabulary import Vocabulary, validate_texts
from owlbench_server.backends.base import Backend
from owlbench_server.lazy_value import LazyValue
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.models.runtime import resolve_runtime
from owlbench_server.postprocessing.decode import validate_score_count
from owlbench_server.postprocessing.queries import Queries, build_queries, list_query_texts
from owlbench_server.runners.base import ModelRunner
from owlbench_server.scheduling.pipeline import Job, Pipeline
from owlbench_server.scheduling.postprocessors import DetectPostprocessor, EmbedPostprocessor
from owlbench_server.scheduling.round_robin import RoundRobinExecutor
from owlbench_server.scheduling.text_embedder import TextEmbedder
from owlbench_server.second_stage.weights import load_network

_MAX_CACHED_QUERIES = 2 * MAX_TEXTS
_QUERIES_OVERHEAD = 100  # counted per vocabulary, so that tiny ones are bounded too


class OwlRunner(ModelRunner):
    """Loads its back end on first use, and caches each vocabulary's queries."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        precision: str,
        backend: str,
        cache: StrPath | None,
        cores: int,
    ) -> None:
        self._checkpoint = checkpoint
        self.info = resolve_runtime(checkpoint, device, precision, backend)
        self.capacity = 2 * min(cores, 8) if self.info.device == "cpu" else 256
        self._backend = LazyValue(lambda: self._load_backend(cache, cores))
        self._pipeline = Pipeline(
            self._checkpoint, self._backend, self._report_batch, self.info.precision, cores
        )
        self._text_embedder, self._text_executor = (
            TextEmbedder(self._checkpoint, self._backend),
            RoundRobinExecutor("owlbench-text"),
        )
        self._query_cache: LRUCache[str, Queries] = LRUCache(
            _MAX_CACHED_QUERIES, lambda queries: len(queries.vectors) + _QUERIES_OVERHEAD
        )
        self._query_cache_lock = threading.Lock()
        self._hashes_in_progress: set[str] = set()

    def submit_detect(
        self, image: ImageInput, request: DetectionRequest, *, bgr: bool = False
    ) -> Future[Detections]:
        job = Job(image, bgr)
        queries = self.submit_queries(request.vocabulary)

        def submit_job(_: object) -> None:
            try:
                job.record_stage("prompts")
                postprocessor = DetectPostprocessor(queries.result(), request, self.info)
                validate_score_count(
                    self.info.regions * postprocessor.tiles.view_count, len(postprocessor.queries.vectors)
                )
                self._pipeline.submit(job, postprocessor)
            except Exception as error:
                job.set_error(error)

        if queries.done():
            submit_job(queries)
        else:
            job.future.add_done_callback(lambda _: queries.cancel())
            queries.add_done_callback(submit_job)
        return job.future

    def submit_image(self, image: ImageInput, tiles: TileGrid = WHOLE_FRAME) -> Future[Regions]:
        self._validate_open()
        job = Job(image)
        self._pipeline.submit(job, EmbedPostprocessor(tiles))
        return job.future

    def submit_texts(self, texts: Sequence[str]) -> Future[Embeddings]:
        self._validate_open()
        return self._text_executor.submit(self._validate_and_embed_texts(texts))

    def submit_queries(self, vocabulary: Vocabulary) -> Future[Queries]:
        self._validate_open()
        if (cached := self._get_cached_queries(vocabulary)) is None:
            return self._text_executor.submit(self._make_queries(vocabulary))
        future: Future[Queries] = Future()
        future.set_result(cached)
        return future

    def estimate_query_bytes(self, vocabulary: Vocabulary) -> int:
        """Return an upper bound on the embeddings that `submit_queries` would compute: 0 if cached."""
        if self._get_cached_queries(vocabulary) is not None:
            return 0
        phrase_count = len(vocabulary.background) + sum(map(len, vocabulary.classes.values()))
        template_count = max(map(len, (vocabulary.templates, *vocabulary.class_templates.values())))
        return min(phrase_count * template_count, MAX_TEXTS) * self.info.dimension * 4  # float32

    def warm_up(self) -> None:
        queries = self.submit_queries(Vocabulary("a", templates="{}"))
        self._backend().warm_up()
        queries.result()

    def close(self) -> None:
        super().close()
        self._text_executor.close()
        self._pipeline.close()

    def _load_backend(self, cache: StrPath | None, cores: int) -> Backend:
        if self.info.backend == "openvino":
            from owlbench_server.backends.openvino_backend import OpenVinoBackend

            return OpenVinoBackend(self._checkpoint, self.info, cache, cores)
        from owlbench_server.backends.torch_backend import TorchBackend

        return TorchBackend(self._checkpoint, self.info)

    def _validate_and_embed_texts(self, texts: Sequence[str]) -> Generator[None, None, Embeddings]:
        texts = validate_texts(texts, "prompt")
        if len(texts) > MAX_TEXTS:
            raise InvalidInputError(f"{len(texts):,} texts are over the limit of {MAX_TEXTS:,}")
        return (yield from self._text_embedder.embed_texts(texts))

    def _get_cached_queries(self, vocabulary: Vocabulary) -> Queries | None:
        with self._query_cache_lock:
            return self._query_cache.get(vocabulary.hash)

    def _make_queries(self, vocabulary: Vocabulary) -> Generator[None, None, Queries]:
        while vocabulary.hash in self._hashes_in_progress:  # concurrent requests share one computation
            yield
        if (cached := self._get_cached_queries(vocabulary)) is not None:
            return cached
        self._hashes_in_progress.add(vocabulary.hash)
        try:
            embeddings = yield from self._text_embedder.embed_texts(list_query_texts(vocabulary, self.info))
            queries = build_queries(vocabulary, embeddings, self.info.device)
            if vocabulary.second_stage:  # validates it; `load_network` has its own bounded cache
                load_network(vocabulary.second_stage, queries.vectors.device)
            with self._query_cache_lock:
                return self._query_cache.setdefault(vocabulary.hash, queries)
        finally:
            self._hashes_in_progress.discard(vocabulary.hash)
