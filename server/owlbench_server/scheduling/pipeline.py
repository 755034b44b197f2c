"""The image pipeline: decoding in worker threads, dynamic batching, the tower, then postprocessing."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from owlbench.errors import InvalidInputError
from owlbench.images import ImageInput, OpenImage, open_image
from owlbench_server.backends.base import Backend, TowerOutput
from owlbench_server.lazy_value import LazyValue
from owlbench_server.models.checkpoint import Checkpoint
from owlbench_server.postprocessing.region_batch import RegionBatch
from owlbench_server.preprocessing.views import Views, estimate_peak_bytes, make_blank_view, make_views
from owlbench_server.scheduling.postprocessors import Postprocessor
from owlbench_server.scheduling.semaphore import WeightedSemaphore
from owlbench_server.second_stage.crops import decode_crop_source, get_max_source_side

MAX_DECODING_BYTES = 2**30  # for the images being decoded concurrently
MAX_QUEUED_VIEW_BYTES = 2**29  # for the views that wait for the tower

# malloc keeps freed blocks of up to 32 MiB for the thread that used them, so with Pillow's 16 MiB blocks
# every decoder would retain its largest image. Larger blocks are returned to the system.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]


class Job:
    """One image in the pipeline, with its future and its seconds per stage."""

    def __init__(self, image: ImageInput, bgr: bool = False) -> None:
        self.future: Future[Any] = Future()
        self.timings: dict[str, float] = {}
        self._stage_start_time, self._bgr = time.perf_counter(), bgr
        image_slot = self._image_slot = [image]
        self.future.add_done_callback(lambda _: image_slot.clear())  # a cancelled job may stay queued

    def take_image(self) -> OpenImage:
        """Open the image and drop the reference to it. If cancelled, raise IndexError, which is ignored."""
        return open_image(self._image_slot.pop(), bgr=self._bgr)

    def record_stage(self, stage: str) -> None:
        """Add the seconds since the previous call to `timings[stage]`."""
        self._stage_start_time, start_time = time.perf_counter(), self._stage_start_time
        self.timings[stage] = self.timings.get(stage, 0) + self._stage_start_time - start_time

    def set_error(self, error: BaseException) -> None:
        if isinstance(error, InvalidInputError):  # its traceback would keep the image alive
            error = type(error)(*error.args)
        with suppress(InvalidStateError):  # already cancelled or resolved
            self.future.set_exception(error)


@dataclass(frozen=True, eq=False)
class _PreparedJob:
    job: Job
    postprocessor: Postprocessor
    views: Views
    crop_source: torch.Tensor | None


class Pipeline:
    """Batches the queued images, up to the back end's `batch_size`, with no batching delay."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Callable[[], Backend],
        batch_callback: Callable[[int], None],
        precision: str,
        cores: int,
    ) -> None:
        self._checkpoint, self._backend, self._batch_callback, self._precision = (
            checkpoint,
            backend,
            batch_callback,
            precision,
        )
        self._view_bytes = make_blank_view(checkpoint, precision).nbytes
        self._decoder_executor = ThreadPoolExecutor(max(2, min(cores, 32)), "owlbench-image")
        self._tower_executor = LazyValue(lambda: ThreadPoolExecutor(backend().worker_count, "owlbench-tower"))
        self._decoding_semaphore, self._queue_semaphore = (
            WeightedSemaphore(MAX_DECODING_BYTES),
            WeightedSemaphore(MAX_QUEUED_VIEW_BYTES),
        )
        self._prepared_jobs: deque[_PreparedJob] = deque()
        self._in_flight: set[Future[Any]] = set()
        self._lock = threading.Lock()

    def submit(self, job: Job, postprocessor: Postprocessor) -> None:
        """Schedule `job`, and resolve `job.future` later. Cancelling it before the tower drops the work."""
        self._in_flight.add(job.future)
        job.future.add_done_callback(self._in_flight.discard)
        self._decoder_executor.submit(self._prepare_job, job, postprocessor)

    def close(self) -> None:
        """Finish the jobs in flight, and stop the threads."""
        self._decoder_executor.shutdown()
        if executor := self._tower_executor.get_if_initialized():
            executor.shutdown()

    def _compute_view_bytes(self, postprocessor: Postprocessor) -> int:
        source_bytes = postprocessor.needs_crop_source * 3 * get_max_source_side(postprocessor.tiles) ** 2
        return postprocessor.tiles.view_count * self._view_bytes + source_bytes

    def _prepare_job(self, job: Job, postprocessor: Postprocessor) -> None:
        self._queue_semaphore.acquire(self._compute_view_bytes(postprocessor))
        try:
            job.record_stage("queue")
            image = job.take_image()
            with self._decoding_semaphore.hold_weight(estimate_peak_bytes(image.header, self._checkpoint)):
                views = make_views(image, postprocessor.tiles, self._checkpoint, self._precision)
                needs_source = postprocessor.needs_crop_source
                crop_source = decode_crop_source(image, postprocessor.tiles) if needs_source else None
                del image  # frees the pixels before the semaphore is released
            job.record_stage("image")
            executor = self._tower_executor()
        except Exception as error:
            self._queue_semaphore.release(self._compute_view_bytes(postprocessor))
            job.set_error(error)
        else:
            self._prepared_jobs.append(_PreparedJob(job, postprocessor, views, crop_source))
            executor.submit(self._run_batch)

    def _take_batch(self) -> list[_PreparedJob]:
        """Dequeue uncancelled jobs until their views reach the back end's `batch_size`."""
        batch: list[_PreparedJob] = []
        free_view_count = self._backend().batch_size
        with self._lock:
            while self._prepared_jobs and free_view_count > 0:
                item = self._prepared_jobs.popleft()
                self._queue_semaphore.release(self._compute_view_bytes(item.postprocessor))
                if item.job.future.set_running_or_notify_cancel():
                    item.job.record_stage("queue")
                    batch.append(item)
                    free_view_count -= len(item.views.pixels)
        return batch

    @torch.inference_mode()
    def _run_batch(self) -> None:
        groups: list[list[_PreparedJob]] = []
        for item in self._take_batch():
            if (
                group := next(
                    (group for group in groups if group[0].postprocessor == item.postprocessor), None
                )
            ) is None:
                groups.append(group := [])
            group.append(item)
        if not groups:
            return
        backend, batch = self._backend(), [item for group in groups for item in group]
        try:
            views = [view for item in batch for view in item.views.pixels]
            self._batch_callback(len(views))
            output = backend.run_images(
                views, throughput_mode=len(self._in_flight) > backend.worker_count // 2
            )
        except Exception as error:
            for item in batch:
                item.job.set_error(error)
            return
        sizes = [sum(len(item.views.pixels) for item in group) for group in groups]
        for group, *tensors in zip(groups, *(tensor.split(sizes) for tensor in output), strict=True):
            self._postprocess_group(group, TowerOutput(*tensors))

    def _postprocess_group(self, group: list[_PreparedJob], output: TowerOutput) -> None:
        """Resolve the jobs that share a postprocessor. When out of memory, retry each separately."""
        postprocessor, jobs = group[0].postprocessor, [item.job for item in group]
        try:
            # On a GPU this first copy waits for the tower's kernels, so the tower is timed after it.
            regions = RegionBatch.from_tower(output, [item.views for item in group], postprocessor.tiles)
            for job in jobs:
                job.record_stage("tower")
            crop_sources = [item.crop_source for item in group if item.crop_source is not None]
            results = postprocessor.process_regions(regions, crop_sources, [job.timings for job in jobs])
            for job, result in zip(jobs, results, strict=True):
                job.record_stage("decode")
                self._in_flight.discard(job.future)  # before its caller can send the next image
                job.future.set_result(result)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and len(group) > 1:
                for item, *tensors in zip(
                    group, *(tensor.chunk(len(group)) for tensor in output), strict=True
                ):
                    self._postprocess_group([item], TowerOutput(*tensors))
            for job in jobs:
                job.set_error(error)  # has no effect on resolved futures
