import ipaddress
import json
import sys

import pytest

from owlbench import InvalidInputError, Vocabulary
from owlbench_eval import evaluate
from owlbench_eval.datasets import load_dataset
from tests.isolation import run_isolated
from tests.samples import write_dataset
from tests.server.second_stage.networks import make_second_stage


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15")
def test_ray_gives_the_single_process_metrics_after_an_actor_is_killed(tiny_detector, tiny_model, tmp_path):
    dataset = write_dataset(tmp_path / "data", tiny_detector, count=60)
    class_names, vocabulary = load_dataset(dataset).class_names, dataset.with_name("staged.yaml")
    Vocabulary(class_names, second_stage=make_second_stage(class_names[:1])).save(vocabulary)
    process = run_isolated(
        sys.executable, "-m", "tests.evaluation.on_ray", dataset, tiny_model, tmp_path / "ray"
    )
    assert process.returncode == 0, process.stderr
    observed = json.loads(process.stdout)
    expected = json.loads(
        evaluate(
            dataset, vocabulary, model=tiny_model, precision="float32", cache=tmp_path / "local"
        ).to_json()
    )
    assert observed["killed"] >= 1
    assert observed["metrics"] == pytest.approx(expected["runs"][0]["metrics"], abs=1e-4)
    width, corrupt, absent = observed["results"]
    assert (width, "instances.json" in corrupt, "absent.png" in absent) == (120, True, True)
    assert observed["listening"]
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in observed["listening"])


def test_without_ray_the_error_names_the_python_release_and_the_extra(tiny_detector, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InvalidInputError, match=r"needs Python 3\.14.*'\.\[ray\]'"):
        evaluate(write_dataset(tmp_path, tiny_detector, count=1), ray="local")
