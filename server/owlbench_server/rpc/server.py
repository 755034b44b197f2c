"""The server lifecycle: bind, warm up, reload and stop. The event loop runs on a dedicated thread."""

import asyncio
import logging
import threading
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench.limits import MAX_NETWORK_BYTES
from owlbench.vocabulary import VocabularySource
from owlbench_server.rpc.handlers import ServingState
from owlbench_server.rpc.listeners import Listeners
from owlbench_server.rpc.settings import Settings
from owlbench_server.service.admission import Admission
from owlbench_server.service.catalog import Catalog, index_by_name, load_vocabulary, prepare_vocabulary
from owlbench_server.service.metrics import Metrics
from owlbench_server.service.service import Service

if TYPE_CHECKING:
    from owlbench_server.detector import Detector

_logger = logging.getLogger("owlbench")

_MIN_QUEUE_SIZE = 64
_QUEUE_SIZE_PER_CAPACITY = 4


class Server:
    """A context manager: entering binds the ports, and exiting drains the admitted requests."""

    def __init__(self, vocabularies: Iterable[VocabularySource], settings: Settings) -> None:
        self._settings = settings
        self._sources = list(vocabularies)
        self._vocabularies = [load_vocabulary(source) for source in self._sources]
        index_by_name(self._vocabularies)
        self.has_started = False  # whether any request can have been accepted
        self.metrics = Metrics()
        self.listeners = Listeners(self._settings, self.metrics)

    @property
    def address(self) -> str:
        return str(self.listeners.address)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._loop = stack.enter_context(_run_background_loop())
            self._service_stack = stack.enter_context(ExitStack())  # unwinds after the listeners drain
            stack.callback(lambda: self._run_coroutine(self.listeners.close()))
            self._run_coroutine(self.listeners.bind_ports())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_serving(self, detector: "Detector") -> None:
        """Load the model, prepare the vocabularies, and set the health status to SERVING.

        The caller retains ownership of `detector`, and closes it after the server.
        """
        self._detector, runner = detector, detector.runner
        settings = self._settings
        runner.warm_up()
        self._vocabularies = [
            prepare_vocabulary(detector, source, vocabulary)
            for source, vocabulary in zip(self._sources, self._vocabularies, strict=True)
        ]
        self._stack.callback(setattr, runner, "batch_callback", runner.batch_callback)
        runner.batch_callback = self.metrics.batch_size.observe
        max_requests = settings.max_requests or max(
            _MIN_QUEUE_SIZE, _QUEUE_SIZE_PER_CAPACITY * runner.capacity
        )
        admission = Admission(max_requests, settings.max_queue_mib * 2**20)
        self.metrics.watch_admission(admission)
        max_weights_bytes = max(settings.max_queue_mib * 2**20 // 4, MAX_NETWORK_BYTES)
        self._service = Service(detector, Catalog(self._vocabularies), self.metrics, max_weights_bytes)
        self._service_stack.callback(self._service.close)
        self.has_started = True
        self._run_coroutine(self.listeners.start_serving(ServingState(self._service, admission)))

    def reload_vocabularies(self) -> None:
        """Reload the vocabulary files. For an invalid file, log a warning and keep the previous version."""
        for index, source in enumerate(self._sources):
            vocabularies = list(self._vocabularies)
            try:
                vocabulary = prepare_vocabulary(self._detector, source, load_vocabulary(source))
                vocabularies[index] = vocabulary
                catalog = Catalog(vocabularies)
            except Exception as error:
                reason = error if isinstance(error, InvalidInputError) else f"{source}: {quote_value(error)}"
                _logger.warning(
                    "keeping the earlier version of %r: %s", self._vocabularies[index].name, reason
                )
            else:
                self._vocabularies, self._service.catalog = vocabularies, catalog
                _logger.info("reloaded %r (hash %s)", vocabulary.name, vocabulary.hash)

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


@contextmanager
def serving(
    detector: "Detector", vocabularies: Iterable[VocabularySource] = (), **settings: Any
) -> Iterator[str]:
    """Serve `detector` in the background, by default on a free loopback port. Yields HOST:PORT.

    `vocabularies` are Vocabulary objects or files. The keywords are the fields of `Settings`.
    """
    with Server(vocabularies, Settings(**settings)) as server:
        server.start_serving(detector)
        yield server.address


@contextmanager
def _run_background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop, stop_event = asyncio.new_event_loop(), asyncio.Event()

    def run_loop() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop_event.wait())

    thread = threading.Thread(target=run_loop, name="owlbench-rpc", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop_event.set)
        thread.join()
