"""Batching, cancellation and memory limits in the image pipeline."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

from owlbench.request import make_request
from owlbench_server import Detector
from owlbench_server.backends.torch_backend import TorchBackend
from owlbench_server.scheduling import postprocessors
from owlbench_server.second_stage.decode import decode_request
from tests.samples import make_random_image
from tests.server.assertions import assert_detections_close

CAT_REQUEST = make_request("cat", None, None, {})
TIMEOUT_SECONDS = 60


@pytest.fixture
def torch_detector(tiny_model):
    with Detector(tiny_model, device="cpu", precision="float32", backend="torch") as detector:
        yield detector


def block_tower(detector):
    """Submit an image that blocks the tower. Return the event that unblocks it, and the batch sizes."""
    entered_event, release_event, batch_sizes = threading.Event(), threading.Event(), []

    def record_and_block(size):
        batch_sizes.append(size)
        entered_event.set()
        release_event.wait(TIMEOUT_SECONDS)

    detector.runner.batch_callback = record_and_block
    detector.runner.submit_image(make_random_image())
    assert entered_event.wait(TIMEOUT_SECONDS)
    return release_event, batch_sizes


def wait_for_prepared_jobs(detector, count):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(detector.runner._pipeline._prepared_jobs) < count:
        assert time.monotonic() < deadline, f"fewer than {count} jobs were prepared in {TIMEOUT_SECONDS} s"
        time.sleep(0.01)


def test_batched_results_equal_unbatched_results(torch_detector):
    cases = [
        (make_random_image(seed=1), make_request(["cat", "dog"], None, None, {"top_k": 5})),
        (make_random_image(60, 200, 2), make_request("cup", None, None, {"nms": 0.2, "tiles": "2x1"})),
        *[(make_random_image(seed=seed), CAT_REQUEST) for seed in (3, 4)],
    ]
    unbatched = [torch_detector.runner.submit_detect(*case).result() for case in cases]
    torch_detector.runner._backend().batch_size = 8
    release_event, batch_sizes = block_tower(torch_detector)
    futures = [torch_detector.runner.submit_detect(*case) for case in cases]
    wait_for_prepared_jobs(torch_detector, 4)
    release_event.set()
    for future, expected in zip(futures, unbatched, strict=True):
        assert_detections_close(future.result(), expected)
    assert batch_sizes == [1, 6]


def test_cancelled_jobs_skip_the_tower(torch_detector):
    release_event, batch_sizes = block_tower(torch_detector)
    futures = [torch_detector.runner.submit_detect(make_random_image(), CAT_REQUEST) for _ in range(3)]
    wait_for_prepared_jobs(torch_detector, 3)
    assert [future.cancel() for future in futures[:2]] == [True, True]
    release_event.set()
    assert len(futures[2].result())
    assert batch_sizes == [1, 1]


def test_out_of_memory_splits_the_batch(torch_detector, monkeypatch):
    views = [np.asarray(make_random_image(96, 96, seed)) for seed in range(7)]
    backend, run_batch = torch_detector.runner._backend(), TorchBackend._run_batch
    expected = backend.run_images(views, throughput_mode=False)

    def raise_if_batch_too_large(self, batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return run_batch(self, batch)

    monkeypatch.setattr(TorchBackend, "_run_batch", raise_if_batch_too_large)
    backend.batch_size = 8
    torch.testing.assert_close(backend.run_images(views, throughput_mode=False), expected)
    assert backend.batch_size == 2


def test_out_of_memory_in_decoding_retries_each_image_separately(torch_detector, monkeypatch):
    def raise_if_batch_too_large(regions, *arguments):
        if len(regions) > 1:
            raise torch.OutOfMemoryError
        return decode_request(regions, *arguments)

    expected = [
        torch_detector.runner.submit_detect(make_random_image(seed=seed), CAT_REQUEST).result()
        for seed in (1, 2)
    ]
    monkeypatch.setattr(postprocessors, "decode_request", raise_if_batch_too_large)
    release_event, batch_sizes = block_tower(torch_detector)
    futures = [
        torch_detector.runner.submit_detect(make_random_image(seed=seed), CAT_REQUEST) for seed in (1, 2)
    ]
    wait_for_prepared_jobs(torch_detector, 2)
    release_event.set()
    for future, expected_detections in zip(futures, expected, strict=True):
        assert_detections_close(future.result(), expected_detections)
    assert batch_sizes == [1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_concurrent_large_images_stay_within_the_decoding_memory_limit(tiny_detector, tiny_model, tmp_path):
    tiny_detector.warm_up()
    Image.new("RGB", (8000, 6000), "red").save(tmp_path / "huge.png", compress_level=1)  # 192 MB decoded
    script = f"""
import owlbench_server
from owlbench_server.scheduling import pipeline
detector = owlbench_server.Detector({os.fspath(tiny_model)!r}, device="cpu", precision="float32", cores=16)
detector.warm_up()
get_peak = lambda: int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
before = get_peak()
futures = [detector.runner.submit_image({os.fspath(tmp_path / "huge.png")!r}) for _ in range(16)]
assert all(future.result().width == 8000 for future in futures)
print((get_peak() - before) / pipeline.MAX_DECODING_BYTES)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120, check=True)
    assert 0 < float(process.stdout) < 1
