"""The modules that importing each public name loads in a new process."""

import os
import subprocess
import sys

import pytest

IMPORT_LOGGER_SOURCE = """
import os, sys
class ImportLogger:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers"):
            print(name, os.environ.get("OMP_WAIT_POLICY"), os.environ.get("OPENVINO_TELEMETRY_OPTOUT"))
sys.meta_path.insert(0, ImportLogger())
"""


def trace_model_library_imports(code):
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "OPENVINO_"))
    }
    process = subprocess.run(
        [sys.executable, "-c", IMPORT_LOGGER_SOURCE + code],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return set(process.stdout.splitlines())


def test_client_datasets_metrics_and_reports_do_not_import_torch():
    code = "from owlbench import *; from owlbench_eval import Report, score, datasets, metrics"
    assert trace_model_library_imports(f"{code}; from owlbench_eval.report import build_report") == set()


@pytest.mark.parametrize("code", ["from owlbench_server import Detector", "from owlbench_eval import tune"])
def test_torch_is_imported_with_passive_wait_policy_and_telemetry_disabled(code):
    assert trace_model_library_imports(code) == {"torch PASSIVE 1"}
