"""The torch back end, for GPUs and for CPUs that OpenVINO has no wheel for."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from owlbench.encoder import EncoderInfo
from owlbench_server.backends.base import TowerOutput
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.models.towers import load_towers
from owlbench_server.preprocessing.views import View, make_blank_view

_GPU_BATCH_REGION_COUNT = 64 * 576  # enough to saturate a large GPU
_CPU_BATCH_SIZE = 2

_TowerFunction = Callable[[Tensor], tuple[Tensor, ...]]


class TorchBackend:
    def __init__(self, checkpoint: Checkpoint, info: EncoderInfo) -> None:
        self._device = torch.device(info.device)
        self._is_cuda = self._device.type == "cuda"
        self._blank_view = make_blank_view(checkpoint, info.precision)
        self._image_tower, self._text_tower, self.tokenizer_json = load_towers(checkpoint, info.precision)
        self._image_tower.to(self._device)
        self._text_tower.to(self._device)
        self._graphs: dict[int, _TowerFunction] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if self._is_cuda else None
        self._lock = threading.Lock()  # graphs share their memory, so one runs at a time
        # On a GPU, one worker copies inputs or decodes while the other runs the tower.
        self.worker_count = 2 if self._is_cuda else 1
        saturating_size = min(64, max(1, _GPU_BATCH_REGION_COUNT // checkpoint.region_count))
        self.batch_size = _round_up_to_power_of_two(saturating_size) if self._is_cuda else _CPU_BATCH_SIZE

    @torch.inference_mode()
    def run_images(self, views: Sequence[View], *, throughput_mode: bool) -> TowerOutput:
        outputs = []
        while views:
            batch = views[: self.batch_size]
            try:
                outputs.append(self._run_batch(batch))
                views = views[len(batch) :]
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._reduce_batch_size(_round_up_to_power_of_two(len(batch)) // 2)
        return TowerOutput(
            *(
                torch.cat(tensors) if len(tensors) > 1 else tensors[0]
                for tensors in zip(*outputs, strict=True)
            )
        )

    @torch.inference_mode()
    def run_texts(self, token_ids: NDArray[np.int64]) -> NDArray[np.float32]:
        with self._lock:
            embeddings: Tensor = self._text_tower(torch.from_numpy(token_ids).to(self._device))
        return embeddings.cpu().numpy()

    def warm_up(self) -> None:
        # Largest first, so that the smaller graphs fit into its memory.
        for power in reversed(range(self.batch_size.bit_length() if self._is_cuda else 1)):
            self.run_images([self._blank_view] * 2**power, throughput_mode=False)

    def _run_batch(self, views: Sequence[View]) -> tuple[Tensor, ...]:
        """Run the image tower on `views`, padded to a power of two so that a few graphs cover all sizes."""
        size = _round_up_to_power_of_two(len(views))
        blank_view = torch.from_numpy(self._blank_view)
        host_batch = torch.empty((size, *blank_view.shape), dtype=blank_view.dtype, pin_memory=self._is_cuda)
        np.stack(views, out=host_batch.numpy()[: len(views)])  # rows past these are ignored
        with self._lock:
            if size not in self._graphs:
                self._graphs[size] = self._capture_graph(host_batch) if self._is_cuda else self._image_tower
            return tuple(output[: len(views)].clone() for output in self._graphs[size](host_batch))

    def _capture_graph(self, example: Tensor) -> _TowerFunction:
        """Capture the tower at `example`'s batch size as a CUDA graph, and return its replay function."""
        # cuDNN would otherwise embed the patches in TensorFloat-32, which rounds like 16 bits.
        with torch.cuda.device(self._device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            pixels = example.to(self._device)
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):  # libraries choose kernels and allocate on their first calls
                    self._image_tower(pixels)
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
                outputs: tuple[Tensor, ...] = self._image_tower(pixels)

        def replay_graph(host_batch: Tensor) -> tuple[Tensor, ...]:
            with torch.cuda.device(self._device):
                pixels.copy_(host_batch, non_blocking=True)
                graph.replay()
            return outputs

        return replay_graph

    def _reduce_batch_size(self, size: int) -> None:
        """Limit the batch size to `size`, and free the captured graphs."""
        with self._lock:
            self.batch_size = min(self.batch_size, size)
            self._graphs.clear()
            if self._is_cuda:
                self._graph_pool = torch.cuda.graph_pool_handle()
                torch.cuda.empty_cache()


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
