"""The blocking client."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Literal, Self, overload

import grpc

from owlbench._internal.arrays import Embeddings
from owlbench._internal.pipelining import map_pipelined
from owlbench.detections import Detections
from owlbench.encoder import EncoderInfo
from owlbench.errors import InvalidImageError, OwlbenchError
from owlbench.images import ImageInput, validate_image_iterable
from owlbench.options import WHOLE_FRAME, Options, TileGrid
from owlbench.regions import Regions
from owlbench.request import combine_examples
from owlbench.rpc import calls
from owlbench.rpc.base_client import BaseClient
from owlbench.rpc.serialization import ServerInfo
from owlbench.vocabulary import ExamplesByClass, Texts, Vocabulary


class Client(BaseClient):
    """A thread-safe client of an owlbench server.

    with Client("localhost:50051") as client:
        detections = client.detect("kitchen.jpg", ["cup", "red kettle"])
    """

    def _initialize_state(self) -> None:
        self._closed = threading.Event()
        self._channel: grpc.Channel = self._channel_config.open_channel(grpc)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the in-flight calls and close the channel."""
        self._closed.set()
        self._channel.close()

    def detect(
        self,
        image: ImageInput,
        prompts: Texts | None = None,
        *,
        vocabulary: Vocabulary | str | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        **options: Any,
    ) -> Detections:
        """Detect `prompts`, or a vocabulary's classes, in a path, bytes, a PIL image or an array.

        A string `vocabulary` is the name of a served vocabulary. `examples` adds example boxes, by class.
        """
        return self._execute_call(
            calls.make_detect_call(
                image, bgr, self._serialize_request(prompts, vocabulary, templates, examples, options)
            )
        )

    @overload
    def detect_many(
        self,
        images: Iterable[ImageInput],
        prompts: Texts | None = None,
        *,
        vocabulary: Vocabulary | str | None = None,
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
        vocabulary: Vocabulary | str | None = None,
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
        vocabulary: Vocabulary | str | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: bool = False,
        **options: Any,
    ) -> Iterator[Detections | InvalidImageError]:
        """Yield each image's detections in order, with a bounded number of calls in flight.

        All results come from one model. With `return_errors`, an invalid image yields its error instead of
        raising it.
        """
        validate_image_iterable(images)
        request = self._serialize_request(prompts, vocabulary, templates, examples, options)
        server_info = self.server_info()
        fingerprint = server_info.encoder.fingerprint
        for result in self._map_calls(
            lambda image: calls.make_detect_call(image, bgr, request, fingerprint), images, server_info
        ):
            if isinstance(result, InvalidImageError) and not return_errors:
                raise result
            yield result

    def resolve_examples(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return `vocabulary` with learned queries in place of its examples. The result is cached."""
        if resolved := self._get_resolved(vocabulary):
            return resolved
        call = calls.make_resolve_examples_call(vocabulary)
        return self._store_resolved(vocabulary, self._execute_call(call))

    def server_info(self) -> ServerInfo:
        """Fetch a server's current model and vocabularies."""
        return self._execute_call(calls.GET_INFO_CALL)

    def get_vocabulary(self, name: str) -> Vocabulary:
        """Fetch the served vocabulary `name`."""
        return self._execute_call(calls.make_get_vocabulary_call(name))

    @property
    def info(self) -> EncoderInfo:
        """The model of all of this client's embeddings, pinned by the first GetInfo reply."""
        return self._pinned_info.encoder

    def embed_images(
        self, images: Iterable[ImageInput], tiles: TileGrid = WHOLE_FRAME
    ) -> Iterator[Regions | InvalidImageError]:
        """Yield each image's regions, in order and with bounded memory. An invalid image yields its error."""
        validate_image_iterable(images)
        fingerprint = self.info.fingerprint
        return self._map_calls(
            lambda image: calls.make_embed_image_call(image, tiles, fingerprint),
            images,
            self._pinned_info,
            tiles.view_count,
        )

    def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return the (T, D) unit embeddings of `texts`, with no template applied."""
        batches = [
            self._execute_call(call) for call in calls.make_embed_text_calls(texts, self.info.fingerprint)
        ]
        return calls.concatenate_embeddings(batches, self.info.dimension)

    @cached_property
    def _pinned_info(self) -> ServerInfo:
        return self.server_info()

    def _serialize_request(
        self,
        prompts: Texts | None,
        vocabulary: Vocabulary | str | None,
        templates: Texts | None,
        examples: ExamplesByClass | None,
        options: Options,
    ) -> calls.SerializedRequest:
        if combined := combine_examples(prompts, vocabulary, templates, examples, options):
            vocabulary, class_ids = combined
            return calls.serialize_request(None, self.resolve_examples(vocabulary), None, options, class_ids)
        return calls.serialize_request(prompts, vocabulary, templates, options)

    def _map_calls[R](
        self,
        make_call: Callable[[ImageInput], calls.Call[R]],
        images: Iterable[ImageInput],
        server_info: ServerInfo,
        view_count: int = 1,
    ) -> Iterator[R | InvalidImageError]:
        # Separate calls, not one stream: only calls are load-balanced and retried individually.
        max_in_flight = self._get_max_in_flight(server_info, view_count)
        executor = ThreadPoolExecutor(max_in_flight, "owlbench-client")

        def submit_image(image: ImageInput) -> Future[R]:
            try:
                # Serialize on the caller's thread: a video reader reuses one array for every frame.
                return executor.submit(self._execute_call, make_call(image))
            except InvalidImageError as error:
                future: Future[R] = Future()
                future.set_exception(error)
                return future

        try:
            yield from map_pipelined(submit_image, images, max_in_flight)
        finally:
            executor.shutdown(wait=False)

    def _execute_call[R](self, call: calls.Call[R]) -> R:
        with self._start_attempts(call) as attempts:
            while not self._closed.wait(attempts.delay):
                try:
                    if (request := attempts.make_request()) is not None:
                        return attempts.parse_reply(self._send_request(self._channel, request, attempts))
                except grpc.RpcError as error:
                    attempts.record_failure(error)
        raise OwlbenchError("the client is closed")
