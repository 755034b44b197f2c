"""Running a command in a network namespace that has only loopback."""

import os
import subprocess
from pathlib import Path

import pytest

ISOLATION_PREFIX = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_isolated(*command, **options):
    if subprocess.run(["env", *ISOLATION_PREFIX, "true"], capture_output=True, check=False).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "needs unshare, ip and user namespaces"
        )
    options.setdefault("cwd", Path(__file__).parents[1])
    command = [*ISOLATION_PREFIX, *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, check=False, **options)
