"""Model downloads, from a mock hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# Imports the hub's library first, as a program that also uses transformers does. Its retries do not pause.
PROGRAM = """
import time, huggingface_hub.constants
time.sleep = lambda seconds: None
from owlbench_cli.main import main
main()
"""


class FailingHubHandler(BaseHTTPRequestHandler):
    """A mock hub with the one repository `owner/model`, whose downloads drop their connection."""

    def do_HEAD(self):
        self.server.user_agents.append(self.headers["User-Agent"])
        exists = self.path.startswith("/owner/model/")
        self.send_response(200 if exists else 404)
        headers = (
            {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40} if exists else {"X-Error-Code": "RepoNotFound"}
        )
        for name, value in {**headers, "Content-Length": "1000"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "exit_code", "message"),
    [("owner/model", 1, "then retry the command"), ("owner/absent", 2, "cannot be fetched from the hub")],
)
def test_failed_download_reports_its_cause_and_sends_no_telemetry(model, exit_code, message, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingHubHandler) as hub:
        hub.user_agents = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        process = subprocess.run(
            [sys.executable, "-c", PROGRAM, "serve", "--port", "0", "--model", model],
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        hub.shutdown()
    assert (process.returncode, "Traceback" in process.stderr) == (exit_code, False), process.stderr
    assert message in process.stderr
    assert hub.user_agents
    assert [agent for agent in hub.user_agents if "torch" in agent] == []
