"""An `Encoder` on a Ray cluster: a Ray Data pool with one actor per GPU, or per share of CPU cores."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from owlbench._internal.files import StrPath
from owlbench.encoder import EncodedImage, EncoderInfo
from owlbench.errors import InvalidImageError, InvalidInputError, OwlbenchError, Parameter, UnavailableError
from owlbench.images import read_image_file
from owlbench.options import WHOLE_FRAME, TileGrid
from owlbench.regions import Regions
from owlbench_eval.encoding.cache_entries import pack_regions, unpack_regions

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # read on import; Ray otherwise sends usage statistics

import ray
import ray.data

_MAX_CORES_PER_ACTOR = 8
_MAX_READER_COUNT = 4  # processes that read files on this machine
_VIEWS_PER_BLOCK = {"cpu": 24, "cuda": 512}  # a few seconds of work, which is repeated if an actor dies

_Batch = dict[str, Any]


class RayEncoder:
    """Reads image files on this machine and sends their bytes to the actors, which need no shared storage."""

    def __init__(
        self, address: str, model: StrPath, *, device: str, precision: str, cache: StrPath | None
    ) -> None:
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray reports lost workers with `print`
            if not ray.is_initialized():
                _connect_to_cluster(address)
                stack.callback(ray.shutdown)
            self._resources, self._actor_count = _allocate_resources(device)
            on_gpu = "num_gpus" in self._resources
            self._detector_options: dict[str, Any] = {
                "model": Path(model).absolute() if Path(model).is_dir() else model,
                "device": "cuda" if on_gpu else "cpu",
                "precision": precision,
                "cache": cache if address == "local" else None,  # other machines use their default
                "cores": None if on_gpu else int(self._resources["num_cpus"]),
            }
            self.info: EncoderInfo = self._run_remote_task(None)
            self._exit_stack = stack.pop_all()

    def close(self) -> None:
        self._exit_stack.close()

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        embeddings: NDArray[np.float32] = self._run_remote_task(list(texts))
        return embeddings

    def embed_images(
        self, images: Iterable[EncodedImage], tiles: TileGrid = WHOLE_FRAME
    ) -> Iterator[Regions | InvalidImageError]:
        rows = [
            {"path": b"", "image": image}
            if isinstance(image, bytes)
            else {"path": bytes(image.absolute()), "image": b""}
            for image in images
        ]
        if not rows:
            return
        block_count = -(-len(rows) * tiles.view_count // _VIEWS_PER_BLOCK[self._detector_options["device"]])
        source = ray.data.from_items(rows, override_num_blocks=min(block_count, len(rows)))
        source.context.execution_options.preserve_order = True
        local_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        readers = ray.data.TaskPoolStrategy(size=min(self._actor_count, _MAX_READER_COUNT))
        file_blocks = source.map_batches(
            _read_image_files, batch_size=None, num_cpus=0, compute=readers, label_selector=local_node
        )
        encoded = file_blocks.map_batches(
            _EncoderActor,
            batch_size=None,
            fn_constructor_args=(self._detector_options, tiles),
            compute=ray.data.ActorPoolStrategy(size=min(self._actor_count, block_count)),
            **self._resources,
        )
        try:
            for row in encoded.iter_rows():
                if row["fingerprint"] != self.info.fingerprint:
                    raise InvalidInputError(
                        "the cluster's machines differ in model or precision; give ",
                        Parameter("precision"),
                        " float32, and ",
                        Parameter("model"),
                        " with a revision",
                    )
                yield (
                    InvalidImageError(row["error"])
                    if row["error"]
                    else unpack_regions(bytearray(row["regions"]))
                )
        except ray.exceptions.RayError as error:
            raise OwlbenchError(f"encoding on Ray failed: {error}") from error

    def _run_remote_task(self, texts: list[str] | None) -> Any:
        task = ray.remote(_get_info_or_embed_texts).options(**self._resources)
        try:
            return ray.get(task.remote(self._detector_options, texts))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise (
                cause if isinstance(cause, OwlbenchError) else OwlbenchError(f"Ray failed: {error}")
            ) from error


def _connect_to_cluster(address: str) -> None:
    local_options = (
        {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local_options)
    except (ConnectionError, ValueError) as error:
        raise UnavailableError(f"no Ray cluster answers at {address}: {error}") from error
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False


def _allocate_resources(device: str) -> tuple[dict[str, float], int]:
    """Return one actor's Ray resources, and the number of such actors that the cluster can run."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpu_count = int(sum(node.get("GPU", 0) for node in nodes))
    core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if gpu_count and device in ("auto", "cuda"):
        return {"num_gpus": 1, "num_cpus": 0}, gpu_count
    if core_counts and device in ("auto", "cpu"):
        cores_per_actor = min(_MAX_CORES_PER_ACTOR, *core_counts)
        return {"num_cpus": cores_per_actor}, sum(count // cores_per_actor for count in core_counts)
    raise InvalidInputError(
        f"the Ray cluster has no device {device!r}; it has {sum(core_counts)} cores and {gpu_count} GPUs"
    )


def _get_info_or_embed_texts(detector_options: dict[str, Any], texts: list[str] | None) -> object:
    from owlbench_server import Detector

    with Detector(**detector_options) as detector:
        return detector.info if texts is None else detector.embed_texts(texts)


def _read_image_files(batch: _Batch) -> _Batch:
    names, images, errors = [], [], []
    for path, image in zip(batch["path"], batch["image"], strict=True):
        error = ""
        try:
            image = read_image_file(os.fsdecode(path)) if path else image
        except InvalidImageError as read_error:
            error = str(read_error)
        names.append(f"{path.decode(errors='replace')}: " if path else "")
        images.append(image)
        errors.append(error)
    return {"name": names, "image": np.array(images, object), "error": errors}


class _EncoderActor:
    def __init__(self, detector_options: dict[str, Any], tiles: TileGrid) -> None:
        from owlbench_server import Detector

        self._detector, self._tiles = Detector(**detector_options), tiles

    def __call__(self, batch: _Batch) -> _Batch:
        results = self._detector.embed_images(batch["image"], self._tiles)
        regions, errors = [], []
        for name, error, result in zip(batch["name"], batch["error"], results, strict=True):
            failed = isinstance(result, InvalidImageError)
            regions.append(b"" if isinstance(result, InvalidImageError) else pack_regions(result))
            errors.append(error or f"{name}{result}" if failed else "")
        fingerprints = [self._detector.info.fingerprint] * len(errors)
        return {"regions": np.array(regions, object), "error": errors, "fingerprint": fingerprints}
