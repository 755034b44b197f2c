"""The OpenVINO back end, for CPUs. Once the towers are converted, transformers is never imported."""

import os
import queue
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch
from numpy.typing import NDArray

from owlbench._internal.files import StrPath
from owlbench.encoder import EncoderInfo
from owlbench_server.backends.base import TowerOutput
from owlbench_server.backends.openvino_cache import get_converted_towers
from owlbench_server.lazy_value import LazyValue
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.models.runtime import get_fastest_precision
from owlbench_server.preprocessing.views import View, make_blank_view

_NO_PRECISION_HINT = "dynamic"  # each operation keeps the dtype that it was converted with
_MAX_STREAM_COUNT = 8  # beyond this, a stream gets more cores instead
# OpenVINO's bindings set up numpy on first use, under a C++ lock and with the GIL released. Two threads
# that pass their first array at the same time deadlock.
_NUMPY_BINDING_LOCK = threading.Lock()


class _InferencePool:
    """One compiled model, whose cores are divided among `stream_count` concurrent inferences."""

    def __init__(
        self, path: Path, cores: int, stream_count: int = 1, precision_hint: str = _NO_PRECISION_HINT
    ) -> None:
        config = {
            "INFERENCE_PRECISION_HINT": precision_hint,
            "PERFORMANCE_HINT": "LATENCY" if stream_count == 1 else "THROUGHPUT",
            "NUM_STREAMS": stream_count,
            # 0 is OpenVINO's default of all cores, which ignores a cgroup's CPU quota.
            "INFERENCE_NUM_THREADS": 0 if cores == os.cpu_count() else cores,
            "ENABLE_CPU_PINNING": False,  # several models, and the image decoders, share the cores
        }
        model = ov.Core().compile_model(path, "CPU", config)
        self._idle_requests: queue.SimpleQueue[ov.InferRequest] = queue.SimpleQueue()
        for _ in range(stream_count):
            self._idle_requests.put(model.create_infer_request())

    def run_inference(self, batch: NDArray[Any]) -> list[NDArray[np.float32]]:
        request = self._idle_requests.get()
        try:
            with _NUMPY_BINDING_LOCK:
                request.start_async([batch])
            request.wait()
            with _NUMPY_BINDING_LOCK:
                return [tensor.data.copy() for tensor in request.output_tensors]
        finally:
            self._idle_requests.put(request)


class OpenVinoBackend:
    """Compiles the image tower twice, because OpenVINO fixes the stream count at compile time.

    One stream on all cores minimises the latency of a single image; several streams maximise throughput.
    """

    batch_size = 1

    def __init__(self, checkpoint: Checkpoint, info: EncoderInfo, cache: StrPath | None, cores: int) -> None:
        self.worker_count = min(cores, _MAX_STREAM_COUNT)
        self._blank_view = make_blank_view(checkpoint, info.precision)
        paths = get_converted_towers(checkpoint, info.precision, cache)
        self.tokenizer_json = paths.tokenizer.read_bytes().decode()
        precision_hint = _NO_PRECISION_HINT
        if info.precision == "int8":  # for the operations that are not quantised
            precision_hint = {"bfloat16": "bf16", "float32": "f32"}[
                get_fastest_precision(torch.device("cpu"))
            ]
        self._text_pool = LazyValue(lambda: _InferencePool(paths.text, cores))
        self._latency_pool = LazyValue(lambda: _InferencePool(paths.image, cores, 1, precision_hint))
        self._throughput_pool = (
            LazyValue(lambda: _InferencePool(paths.image, cores, self.worker_count, precision_hint))
            if self.worker_count > 1
            else self._latency_pool
        )

    def run_images(self, views: Sequence[View], *, throughput_mode: bool) -> TowerOutput:
        pool = self._throughput_pool() if throughput_mode else self._latency_pool()
        outputs = zip(*(pool.run_inference(view[None]) for view in views), strict=True)
        return TowerOutput(
            *(
                torch.from_numpy(np.concatenate(arrays) if len(arrays) > 1 else arrays[0])
                for arrays in outputs
            )
        )

    def run_texts(self, token_ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._text_pool().run_inference(token_ids)[0]

    def warm_up(self) -> None:
        for throughput_mode in (False, True):
            self.run_images([self._blank_view], throughput_mode=throughput_mode)
