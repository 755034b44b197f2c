"""The asyncio client. It has `Client`'s methods, and shares their logic through `owlbench.rpc`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Literal, Self, overload

import grpc

from owlbench._internal.arrays import Embeddings
from owlbench.detections import Detections
from owlbench.errors import InvalidImageError, OwlbenchError
from owlbench.images import ImageInput, validate_image_iterable
from owlbench.options import WHOLE_FRAME, Options, TileGrid
from owlbench.regions import Regions
from owlbench.request import combine_examples
from owlbench.rpc import calls
from owlbench.rpc.base_client import BaseClient
from owlbench.rpc.serialization import ServerInfo
from owlbench.vocabulary import ExamplesByClass, Texts, Vocabulary

Images = Iterable[ImageInput] | AsyncIterable[ImageInput]


class AsyncClient(BaseClient):
    """A client for one event loop. Cancelling a task cancels its work on the server.

    async with AsyncClient("localhost:50051") as client:
        detections = await client.detect("kitchen.jpg", ["cup", "red kettle"])
    """

    def _initialize_state(self) -> None:
        self._closed = False
        self._channel: grpc.aio.Channel | None = None  # opened by the first call, on the loop that runs it
        self._pinned_info: ServerInfo | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the in-flight calls and close the channel."""
        self._closed = True
        if self._channel:
            await self._channel.close()

    async def detect(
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
        """Detect `prompts`, or a vocabulary's classes, in one image. See `Client.detect`."""
        request = await self._serialize_request(prompts, vocabulary, templates, examples, options)
        return await self._execute_call(
            await _make_call_off_loop(lambda image: calls.make_detect_call(image, bgr, request), image)
        )

    @overload
    def detect_many(
        self,
        images: Images,
        prompts: Texts | None = None,
        *,
        vocabulary: Vocabulary | str | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: Literal[False] = False,
        **options: Any,
    ) -> AsyncIterator[Detections]: ...

    @overload
    def detect_many(
        self,
        images: Images,
        prompts: Texts | None = None,
        *,
        vocabulary: Vocabulary | str | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: bool,
        **options: Any,
    ) -> AsyncIterator[Detections | InvalidImageError]: ...

    async def detect_many(
        self,
        images: Images,
        prompts: Texts | None = None,
        *,
        vocabulary: Vocabulary | str | None = None,
        templates: Texts | None = None,
        examples: ExamplesByClass | None = None,
        bgr: bool = False,
        return_errors: bool = False,
        **options: Any,
    ) -> AsyncIterator[Detections | InvalidImageError]:
        """Yield each image's detections in order. `images` may be asynchronous. See `Client.detect_many`."""
        validate_image_iterable(images)
        request = await self._serialize_request(prompts, vocabulary, templates, examples, options)
        server_info = await self.server_info()
        fingerprint = server_info.encoder.fingerprint
        results = self._map_calls(
            lambda image: calls.make_detect_call(image, bgr, request, fingerprint), images, server_info
        )
        async with aclosing(results):
            async for result in results:
                if isinstance(result, InvalidImageError) and not return_errors:
                    raise result
                yield result

    async def resolve_examples(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return `vocabulary` with learned queries in place of its examples. The result is cached."""
        if resolved := self._get_resolved(vocabulary):
            return resolved
        call = await asyncio.to_thread(calls.make_resolve_examples_call, vocabulary)
        return self._store_resolved(vocabulary, await self._execute_call(call))

    async def server_info(self) -> ServerInfo:
        """Fetch a server's current model and vocabularies."""
        return await self._execute_call(calls.GET_INFO_CALL)

    async def get_vocabulary(self, name: str) -> Vocabulary:
        """Fetch the served vocabulary `name`."""
        return await self._execute_call(calls.make_get_vocabulary_call(name))

    async def embed_images(
        self, images: Images, tiles: TileGrid = WHOLE_FRAME
    ) -> AsyncIterator[Regions | InvalidImageError]:
        """Yield each image's regions, in order and with bounded memory. An invalid image yields its error."""
        validate_image_iterable(images)
        server_info = await self._get_pinned_info()
        fingerprint = server_info.encoder.fingerprint
        results = self._map_calls(
            lambda image: calls.make_embed_image_call(image, tiles, fingerprint),
            images,
            server_info,
            tiles.view_count,
        )
        async with aclosing(results):
            async for result in results:
                yield result

    async def embed_texts(self, texts: Sequence[str]) -> Embeddings:
        """Return the (T, D) unit embeddings of `texts`, with no template applied."""
        info = (await self._get_pinned_info()).encoder
        batches = [
            await self._execute_call(call) for call in calls.make_embed_text_calls(texts, info.fingerprint)
        ]
        return calls.concatenate_embeddings(batches, info.dimension)

    async def _get_pinned_info(self) -> ServerInfo:
        server_info = self._pinned_info or await self.server_info()
        self._pinned_info = self._pinned_info or server_info  # another task may have pinned one first
        return self._pinned_info

    async def _serialize_request(
        self,
        prompts: Texts | None,
        vocabulary: Vocabulary | str | None,
        templates: Texts | None,
        examples: ExamplesByClass | None,
        options: Options,
    ) -> calls.SerializedRequest:
        if combined := combine_examples(prompts, vocabulary, templates, examples, options):
            vocabulary, class_ids = combined
            return calls.serialize_request(
                None, await self.resolve_examples(vocabulary), None, options, class_ids
            )
        return calls.serialize_request(prompts, vocabulary, templates, options)

    async def _map_calls[R](
        self,
        make_call: Callable[[ImageInput], calls.Call[R]],
        images: Images,
        server_info: ServerInfo,
        view_count: int = 1,
    ) -> AsyncGenerator[R | InvalidImageError]:
        async def get_result(call: calls.Call[R] | InvalidImageError) -> R | InvalidImageError:
            try:
                return call if isinstance(call, InvalidImageError) else await self._execute_call(call)
            except InvalidImageError as error:
                return InvalidImageError(str(error))

        max_in_flight = self._get_max_in_flight(server_info, view_count)
        pending: deque[asyncio.Task[R | InvalidImageError]] = deque()
        try:
            async for image in images if isinstance(images, AsyncIterable) else _iterate_async(images):
                try:
                    pending.append(
                        asyncio.create_task(get_result(await _make_call_off_loop(make_call, image)))
                    )
                except InvalidImageError as error:
                    pending.append(asyncio.create_task(get_result(error)))
                while pending and (len(pending) >= max_in_flight or pending[0].done()):
                    yield await pending.popleft()
            while pending:
                yield await pending.popleft()
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    async def _execute_call[R](self, call: calls.Call[R]) -> R:
        with self._start_attempts(call) as attempts:
            while not self._closed:
                self._channel = self._channel or self._channel_config.open_channel(grpc.aio)
                try:
                    if (request := attempts.make_request()) is not None:
                        return attempts.parse_reply(
                            await self._send_request(self._channel, request, attempts)
                        )
                except grpc.RpcError as error:
                    attempts.record_failure(error)
                await asyncio.sleep(attempts.delay)
        raise OwlbenchError("the client is closed")


async def _make_call_off_loop[R](
    make_call: Callable[[ImageInput], calls.Call[R]], image: ImageInput
) -> calls.Call[R]:
    """Return `make_call(image)`, on a thread if it reads a file or converts pixels, which would block."""
    return make_call(image) if isinstance(image, bytes) else await asyncio.to_thread(make_call, image)


async def _iterate_async(images: Iterable[ImageInput]) -> AsyncIterator[ImageInput]:
    for image in images:
        yield image
