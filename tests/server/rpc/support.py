"""Images, servers and certificates for the tests of the service and its clients."""

import datetime
import ipaddress
import os
import queue
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from owlbench.v1 import detection_pb2 as pb
from owlbench.v1.detection_pb2_grpc import DetectionServiceStub
from owlbench_server.rpc import Server, Settings
from tests.samples import encode_image, make_random_image

TIMEOUT_SECONDS = 120
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def make_test_image(seed=0, size=(120, 90)):
    return make_random_image(*size, seed)


def make_test_jpeg(seed=0, size=(120, 90)):
    return encode_image(make_test_image(seed, size), "JPEG")


def make_detect_request(image=None, prompts=("cat", "dog"), **fields):
    return pb.DetectRequest(
        image=pb.Image(encoded=make_test_jpeg() if image is None else image), prompts=prompts, **fields
    )


def assert_same_detections(actual, expected):
    """Assert equality up to rounding. `actual` is a Detections or a DetectResponse."""
    assert len(expected) > 0
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert list(actual.labels) == expected.labels
    assert list(actual.class_ids) == expected.class_ids.tolist()
    assert actual.vocabulary_hash == expected.vocabulary_hash
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(np.reshape(actual.boxes, (-1, 4)), expected.boxes, atol=0.01)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"`condition` was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.005)


def capture_rpc_error(call, *arguments, **options):
    """Invoke `call`, which must raise RpcError, and return the code, message and trailers."""
    with pytest.raises(grpc.RpcError) as error_info:
        call(*arguments, **options)
    error = error_info.value
    return SimpleNamespace(
        code=error.code(), message=error.details(), trailers=dict(error.trailing_metadata())
    )


@contextmanager
def open_stub(address, options=()):
    with grpc.insecure_channel(address, [*CHANNEL_OPTIONS, *options]) as channel:
        yield DetectionServiceStub(channel)


def get_health_status(address, service=""):
    with grpc.insecure_channel(str(address), CHANNEL_OPTIONS) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=TIMEOUT_SECONDS).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def scrape_metrics(address):
    """Return the Prometheus samples at `address`, keyed by name and label values."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as response:
        families = text_string_to_metric_families(response.read().decode())
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


@contextmanager
def run_server(detector, vocabularies=(), **settings):
    with Server(vocabularies, Settings(**settings)) as server:
        server.start_serving(detector)
        yield server


def get_metric(server, name, **labels):
    return server.metrics.registry.get_sample_value(f"owlbench_{name}", labels) or 0


class GatedDetector:
    """A detector that blocks detection until its gate opens, so that a test controls the queue length."""

    def __init__(self, detector, *, is_open=False, **info):
        self.info = replace(detector.info, **info)
        self.runner, self.futures = self, []
        self._runner, self._is_open, self._blocked, self._lock = (
            detector.runner,
            is_open,
            [],
            threading.Lock(),
        )

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def submit_detect(self, image, request):
        with self._lock:
            future = self._runner.submit_detect(image, request) if self._is_open else Future()
            if not self._is_open:
                self._blocked.append((future, image, request))
            self.futures.append(future)
            return future

    def open_gate(self):
        with self._lock:
            self._is_open = True
        for future, image, request in self._blocked:
            if future.set_running_or_notify_cancel():
                future.set_result(self._runner.submit_detect(image, request).result())
        self._blocked = []


class ServeProcess:
    """An `owlbench serve` subprocess on a free loopback port."""

    def __init__(self, model, *arguments, env=None):
        command = [sys.executable, "-m", "owlbench_cli", "serve", "--model", model, *arguments]
        settings = {"OWLBENCH_PORT": "0", "OWLBENCH_DEVICE": "cpu", "OWLBENCH_PRECISION": "float32"}
        self.process = subprocess.Popen(
            list(map(str, command)),
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **settings, **(env or {})},
        )
        self.log = ""
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._read_log, daemon=True).start()

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log += line
                self._lines.put(line)
        self._lines.put(None)

    def wait_for_log(self, pattern):
        """Wait for the next log line that matches `pattern`, and return its first group."""
        while (line := self._lines.get(timeout=TIMEOUT_SECONDS)) is not None:
            if match := re.search(pattern, line):
                return match[1]
        raise AssertionError(f"the server ended without {pattern!r}:\n{self.log}")

    def wait_until_serving(self):
        return self.wait_for_log(r"serving on (\S+)")

    def wait_for_exit(self):
        while self._lines.get(timeout=TIMEOUT_SECONDS) is not None:
            pass
        return self.process.wait(TIMEOUT_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def make_certificates(directory):
    """Write a CA, its server and client certificates, and another CA's client certificate to `directory`."""

    def issue_certificate(name, issuer=None):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        signer, signer_name = issuer or (key, subject)
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        certificate = (
            x509.CertificateBuilder(signer_name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .sign(signer, hashes.SHA256())
        )
        pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
        (directory / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
        (directory / f"{name}.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
        )
        return key, subject

    authority = issue_certificate("ca")
    issue_certificate("server", authority)
    issue_certificate("client", authority)
    issue_certificate("stranger", issue_certificate("other-ca"))
    return directory
