import os

import joblib
import openvino as ov
import pytest
import torch

from owlbench import InvalidInputError
from owlbench_server import Detector


@pytest.mark.parametrize(("container_cores", "cores"), [(1, None), (64, 1)])
def test_thread_counts_respect_the_cgroup_limit_or_cores_argument(
    tiny_model, monkeypatch, container_cores, cores
):
    torch_threads, openvino_threads, compile_model = [], [], ov.Core.compile_model

    def record_settings(core, path, device, settings):
        openvino_threads.append(settings["INFERENCE_NUM_THREADS"])
        return compile_model(core, path, device, settings)

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(joblib, "cpu_count", lambda: container_cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", torch_threads.append)
    monkeypatch.setattr(ov.Core, "compile_model", record_settings)
    with Detector(tiny_model, device="cpu", precision="float32", cores=cores) as detector:
        detector.warm_up()
    assert (detector.runner.capacity, torch_threads, set(openvino_threads)) == (2, [1], {1})


def test_zero_cores_is_rejected(tiny_model):
    with pytest.raises(InvalidInputError, match="`cores` must be 1 or more"):
        Detector(tiny_model, cores=0)
