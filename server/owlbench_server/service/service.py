"""The implementation of each RPC. Admission and status codes are in `rpc.handlers`."""

import asyncio
import time
import uuid
from typing import TYPE_CHECKING

import owlbench
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_TEXTS
from owlbench.options import DecodeOptions
from owlbench.rpc import serialization
from owlbench.rpc.vocabulary_serialization import serialize_vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench.vocabulary import Vocabulary, validate_texts
from owlbench_server.service.admission import Ticket
from owlbench_server.service.catalog import Catalog
from owlbench_server.service.metrics import Metrics
from owlbench_server.service.receiver import VocabularyReceiver, needs_receiver
from owlbench_server.service.weights_cache import WeightsCache

if TYPE_CHECKING:
    from owlbench_server.detector import Detector


class Service:
    """Implements the RPCs on a runner. Cancelling a coroutine cancels its work in the runner."""

    def __init__(
        self, detector: "Detector", catalog: Catalog, metrics: Metrics, max_weights_bytes: int
    ) -> None:
        runner = detector.runner
        self.catalog = catalog
        self.capacity = runner.capacity
        self._runner = runner
        self._info = runner.info
        self._metrics = metrics
        self._server_id = uuid.uuid4().hex
        weights_cache = WeightsCache(max_weights_bytes, self._server_id)
        metrics.watch_weights(weights_cache)
        self._receiver = VocabularyReceiver(detector, weights_cache)

    def close(self) -> None:
        self._receiver.close()

    async def detect_objects(
        self, request: pb.DetectRequest, ticket: Ticket, method: str = "Detect"
    ) -> pb.DetectResponse:
        start_time = time.perf_counter()
        image = request.image
        request.ClearField("image")
        received, notices = None, []
        if needs_receiver(request.vocabulary):
            resolution = await self._receiver.receive_vocabulary(request.vocabulary, ticket)
            received, notices = resolution.vocabulary, list(resolution.notices)
        detection_request = await self.catalog.resolve_request(request, received)
        if query_bytes := self._runner.estimate_query_bytes(detection_request.vocabulary):
            ticket.reserve_bytes(query_bytes, detection_request.vocabulary.hash)
        detections = await asyncio.wrap_future(
            self._runner.submit_detect(serialization.deserialize_image(image), detection_request)
        )
        response = serialization.serialize_detections(detections)
        response.server_id = self._server_id
        response.notices.extend(notices)
        if stage := detection_request.vocabulary.second_stage:
            response.second_stage_digest = stage.weights.digest
        return self._finalize_response(response, method, start_time)

    async def embed_image(self, request: pb.EmbedImageRequest, ticket: Ticket) -> pb.EmbedImageResponse:
        start_time = time.perf_counter()
        options = pb.DecodeOptions(tiles=request.tiles if request.HasField("tiles") else None)
        tiles = DecodeOptions().merge_options(serialization.deserialize_decode_options(options)).tiles
        ticket.reserve_bytes(tiles.view_count * self._info.regions * self._info.dimension * 2)  # float16
        image = serialization.deserialize_image(request.image)
        regions = await asyncio.wrap_future(self._runner.submit_image(image, tiles))
        return self._finalize_response(serialization.serialize_regions(regions), "EmbedImage", start_time)

    async def embed_text(self, request: pb.EmbedTextRequest, ticket: Ticket) -> pb.EmbedTextResponse:
        start_time = time.perf_counter()
        if not 0 < len(request.texts) <= MAX_TEXTS:
            raise InvalidInputError(f"give 1 to {MAX_TEXTS:,} texts, not {len(request.texts):,}")
        ticket.reserve_bytes(len(request.texts) * self._info.dimension * 4)  # float32
        texts = await asyncio.to_thread(validate_texts, request.texts, "prompt")
        embeddings = await asyncio.wrap_future(self._runner.submit_texts(texts))
        return self._finalize_response(
            serialization.serialize_embeddings(embeddings), "EmbedText", start_time
        )

    async def get_vocabulary(
        self, request: pb.GetVocabularyRequest, ticket: Ticket
    ) -> pb.GetVocabularyResponse:
        vocabulary = self.catalog.get_vocabulary(request.name)
        message = await _serialize_vocabulary(vocabulary, ticket)
        return pb.GetVocabularyResponse(vocabulary=message, fitted_on=vocabulary.fitted_on)

    async def resolve_examples(
        self, request: pb.ResolveExamplesRequest, ticket: Ticket
    ) -> pb.ResolveExamplesResponse:
        if not request.vocabulary.examples:
            raise InvalidInputError("the request has no examples; set vocabulary.examples")
        resolution = await self._receiver.receive_vocabulary(request.vocabulary, ticket)
        return pb.ResolveExamplesResponse(
            vocabulary=await _serialize_vocabulary(resolution.vocabulary, ticket),
            fitted_on=resolution.vocabulary.fitted_on,
            notices=resolution.notices,
        )

    def get_info(self) -> pb.GetInfoResponse:
        info = serialization.ServerInfo(
            self._info, self.catalog.summaries, self.capacity, owlbench.__version__
        )
        return serialization.serialize_info(info)

    def _finalize_response[Reply: (pb.DetectResponse, pb.EmbedImageResponse, pb.EmbedTextResponse)](
        self, response: Reply, method: str, start_time: float
    ) -> Reply:
        """Add the revision, fingerprint and server time to `response`, and record its timings."""
        response.revision = self._info.revision
        response.fingerprint = self._info.fingerprint
        seconds = time.perf_counter() - start_time
        self._metrics.record_timings(method, seconds, response.timings)
        response.timings["server"] = seconds
        return response


async def _serialize_vocabulary(vocabulary: Vocabulary, ticket: Ticket) -> pb.Vocabulary:
    ticket.reserve_bytes(vocabulary.array_bytes)
    return await asyncio.to_thread(serialize_vocabulary, vocabulary)
