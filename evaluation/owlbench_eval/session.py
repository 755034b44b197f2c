"""An open model with its embedding cache and its device, on which `evaluate`, `tune` and `detect` run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import owlbench
import owlbench_server
from owlbench._internal.files import StrPath
from owlbench.detections import Detections
from owlbench.encoder import EncoderInfo, make_no_regions_error
from owlbench.errors import InvalidImageError, InvalidInputError, Parameter
from owlbench.options import Options
from owlbench.request import make_request
from owlbench.vocabulary import Vocabulary
from owlbench_eval.progress import Progress, hide_progress
from owlbench_server import DEFAULT_MODEL
from owlbench_server.predictor import PerImagePredictor, Predictor

if TYPE_CHECKING:
    import torch

    from owlbench.client import Client
    from owlbench_eval.encoding.cache import EmbeddingCache
    from owlbench_server import Detector

# `type` statements are evaluated lazily, so reading EncoderConfig's annotations imports neither class.
type ModelSource = StrPath | Detector | Client
type ServerSource = str | Client


@dataclass(frozen=True)
class EncoderConfig:
    """Which model to run, and where: in this process, on `server`, or on `ray`.

    An open `Detector` or `Client` is used as it is, and is never closed here.
    """

    model: ModelSource | None = None  # None: the server's model, or else DEFAULT_MODEL
    device: str = "auto"
    precision: str = "auto"
    cache: StrPath | None = None
    server: ServerSource | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.server and self.ray:
            raise InvalidInputError("give ", Parameter("server"), " or ", Parameter("ray"), ", not both")
        if not isinstance(self.server, str | None) and not _is_client(self.server):
            raise InvalidInputError(
                Parameter("server"), f" must be an address or a Client, not {type(self.server).__name__}"
            )
        if isinstance(self.model, str | os.PathLike | None):
            return
        if not (_is_client(self.model) or isinstance(self.model, owlbench_server.Detector)):
            raise InvalidInputError(
                Parameter("model"),
                f" must be a name, a directory, a Detector or a Client, not {type(self.model).__name__}",
            )
        if self.server or self.ray:
            raise InvalidInputError(
                Parameter("model"),
                f" is an open {type(self.model).__name__}; leave out ",
                Parameter("server" if self.server else "ray"),
            )

    @property
    def server_name(self) -> str | None:
        """The server as messages name it, or None if the model is not on a server."""
        if isinstance(self.server, str):
            return f"the server at {self.server}" if self.server else None
        client = self.server or self.model
        return f"the server of {client!r}" if _is_client(client) else None

    @contextmanager
    def open_model(self) -> Iterator[Any]:
        """Yield a `Client`, a `RayEncoder` or a `Detector`."""
        model = DEFAULT_MODEL if self.model is None else self.model
        if not isinstance(model, str | os.PathLike):
            self._validate_running_model(model.info)
            yield model
        elif self.server:
            from owlbench.client import Client

            with Client(self.server) if isinstance(self.server, str) else nullcontext(self.server) as client:
                self._validate_running_model(client.info)
                yield client
        elif self.ray:
            configure_ray(self.ray)
            from owlbench_eval.encoding.ray_cluster import RayEncoder

            with closing(
                RayEncoder(self.ray, model, device=self.device, precision=self.precision, cache=self.cache)
            ) as encoder:
                yield encoder
        else:
            with owlbench_server.Detector(
                model, device=self.device, precision=self.precision, cache=self.cache
            ) as detector:
                yield detector

    def _validate_running_model(self, info: EncoderInfo) -> None:
        """Raise if `model` or `precision` differs from what a server or an open `Detector` already runs."""
        model_names = (info.model, f"{info.model}@{info.revision}")
        model_matches = not isinstance(self.model, str | os.PathLike) or str(self.model) in model_names
        if not model_matches or self.precision not in ("auto", info.precision):
            name = "precision" if model_matches else "model"
            raise InvalidInputError(
                f"{self.server_name or 'the Detector'} runs {info.model} at {info.precision}, not "
                f"{getattr(self, name)}; leave out ",
                Parameter(name),
                f" (and OWLBENCH_{name.upper()}) to use it, or give that value to `owlbench serve`"
                if self.server_name
                else " to use it, or give that value to the Detector",
            )


def _is_client(value: object) -> bool:
    """Return whether `value` is a `Client`. For a path or None, grpc is not imported."""
    return not isinstance(value, str | os.PathLike | None) and isinstance(value, owlbench.Client)


class Session(AbstractContextManager["Session"]):
    """Opens the model on first use, and on exit closes what it opened. It owns no images and no labels.

    `cache_regions` says whether predictions go through the embedding cache; None means if the model has
    regions.
    """

    def __init__(
        self, config: EncoderConfig, progress: Progress = hide_progress, *, cache_regions: bool | None = None
    ) -> None:
        self.config, self.progress, self._cache_regions = config, progress, cache_regions
        self._exit_stack = ExitStack()

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @cached_property
    def model(self) -> Any:
        """The open `Client`, `RayEncoder` or `Detector`. Each is an `Encoder`."""
        return self._exit_stack.enter_context(self.config.open_model())

    @cached_property
    def info(self) -> EncoderInfo:
        info: EncoderInfo = self.model.info
        if not info.regions and (self._cache_regions or self.config.ray):
            raise make_no_regions_error(info)
        return info

    @cached_property
    def cache(self) -> EmbeddingCache:
        from owlbench_eval.encoding.cache import EmbeddingCache

        return EmbeddingCache(self.model, self.config.cache, self.progress)

    @property
    def _uses_cache(self) -> bool:
        return self.info.regions > 0 and self._cache_regions is not False

    @cached_property
    def predictor(self) -> Predictor:
        if not (self._uses_cache or self.config.ray):
            return PerImagePredictor(self.model)
        from owlbench_server.region_predictor import RegionPredictor

        return RegionPredictor(self.cache if self._uses_cache else self.model, str(self.device))

    @cached_property
    def device(self) -> torch.device:
        """The device on this machine for decoding and training."""
        from owlbench_server.models.runtime import limit_torch_threads, select_device

        limit_torch_threads()
        device_name = "auto" if self.config.ray else self.config.device
        is_local = not (self.config.ray or self.config.server_name)
        return select_device(self.info.device if is_local and device_name == "auto" else device_name)

    def resolve_examples(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return `vocabulary` with learned queries in place of its examples."""
        if not vocabulary.examples:
            return vocabulary
        if not (self._uses_cache or self.config.ray):  # a Client resolves on its server, without torch here
            resolved: Vocabulary = self.model.resolve_examples(vocabulary)
            return resolved
        from owlbench_server.examples import resolve_examples
        from owlbench_server.models.runtime import limit_torch_threads

        limit_torch_threads()
        return resolve_examples(vocabulary, self.cache if self._uses_cache else self.model)

    def detect_images(
        self, paths: Iterable[Path], vocabulary: Vocabulary | str, options: Options
    ) -> Iterator[Detections | InvalidImageError]:
        """Yield each image's detections or error, in order. A string names a vocabulary on the server."""
        if isinstance(vocabulary, str):
            yield from self.model.detect_many(paths, vocabulary=vocabulary, return_errors=True, **options)
            return
        request = make_request(None, vocabulary, None, options)
        for prediction in self.predictor.predict(paths, [request]):
            if isinstance(prediction, InvalidImageError):
                yield prediction
            else:
                yield from prediction[0].split_by_image(request, self.info.revision)


def configure_ray(address: str) -> None:
    """Set the variables that Ray reads on import. Raises InvalidInputError if Ray is not installed."""
    if not find_spec("ray"):
        raise InvalidInputError(
            Parameter("ray"),
            " needs Python 3.14, the newest that Ray has a build for, and owlbench's extra `ray`; "
            "in a clone, run: python3.14 -m pip install '.[ray]'",
        )
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":  # binds every component to loopback, and skips Ray's search for a default route
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
