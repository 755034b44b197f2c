"""Deadlines, retries, replicas and credentials."""

import asyncio
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import owlbench
from owlbench import (
    AsyncClient,
    AuthError,
    Client,
    DeadlineError,
    InvalidInputError,
    OverloadedError,
    OwlbenchError,
    UnavailableError,
)
from owlbench.rpc.channel import Address
from owlbench_server.rpc import Server, Settings, serving
from tests.server.rpc.support import (
    GatedDetector,
    assert_same_detections,
    get_metric,
    make_certificates,
    make_test_jpeg,
    run_server,
    wait_until,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def unreachable_address():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("pems"))


def count_detect_calls(server, code="OK"):
    return get_metric(server, "requests_total", method="Detect", code=code)


def detect_async(address, **settings):
    async def run_detect():
        async with AsyncClient(address, **settings) as client:
            return await client.detect(make_test_jpeg(), "cat")

    return asyncio.run(run_detect())


def detect_blocking(address, **settings):
    with Client(address, **settings) as client:
        return client.detect(make_test_jpeg(), "cat")


parametrize_clients = pytest.mark.parametrize("detect", [detect_blocking, detect_async])


@pytest.mark.parametrize(
    ("text", "expected"), [("gpu-1", "gpu-1:50051"), (" a.b:7 ", "a.b:7"), ("[::1]:7", "[::1]:7")]
)
def test_address_parses_host_and_port(text, expected):
    assert str(Address.from_string(text)) == expected


@pytest.mark.parametrize(
    "address", ["", [], "http://localhost:1", "localhost:x", "localhost:70000", "localhost:1,"]
)
def test_invalid_address_is_rejected(address):
    with pytest.raises(InvalidInputError, match="HOST:PORT"):
        Client(address)


@pytest.mark.parametrize(
    "settings",
    [{"timeout": 0}, {"retries": -1}, {"token": "a b"}, {"tls": False, "ca": "x"}, {"cert": "x"}],
    ids=str,
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InvalidInputError):
        Client(**settings)


def test_unavailable_error_names_the_unreachable_server(unreachable_address):
    with pytest.raises(UnavailableError, match=f"cannot reach {unreachable_address}.*owlbench serve"):
        detect_blocking(unreachable_address)


@parametrize_clients
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loading_server_is_reported_as_loading(detect, host):
    with Server([], Settings()) as server, pytest.raises(UnavailableError, match="loading its model or"):
        detect(f"{host}:{server.listeners.address.port}", retries=2)


def test_loading_replicas_are_reported_as_loading():
    with (
        Server([], Settings()) as first,
        Server([], Settings()) as second,
        pytest.raises(UnavailableError, match="loading its model or"),
    ):
        detect_blocking([first.address, second.address], retries=0)


@parametrize_clients
def test_timeout_raises_and_cancels_the_server_work(tiny_detector, detect):
    gated_detector = GatedDetector(tiny_detector)
    with run_server(gated_detector) as server:
        with pytest.raises(DeadlineError):
            detect(server.address, timeout=0.3)
        wait_until(lambda: gated_detector.futures)
        [future] = gated_detector.futures
        wait_until(future.cancelled)


@parametrize_clients
def test_overload_is_retried_a_bounded_number_of_times(tiny_detector, detect):
    gated_detector = GatedDetector(tiny_detector)
    with run_server(gated_detector, max_requests=1) as server, ThreadPoolExecutor() as executor:
        first = executor.submit(detect, server.address)
        wait_until(lambda: gated_detector.futures)
        with pytest.raises(OverloadedError):
            detect(server.address, retries=2)
        assert count_detect_calls(server, "UNAVAILABLE") == 3
        second = executor.submit(detect, server.address)
        wait_until(lambda: count_detect_calls(server, "UNAVAILABLE") > 3)
        gated_detector.open_gate()
        assert_same_detections(second.result(), first.result())


def test_close_cancels_an_in_flight_call(tiny_detector):
    gated_detector = GatedDetector(tiny_detector)
    with run_server(gated_detector) as server, ThreadPoolExecutor() as executor:
        with Client(server.address) as client:
            future = executor.submit(client.detect, make_test_jpeg(), "cat")
            wait_until(lambda: gated_detector.futures)
        assert isinstance(future.exception(), OwlbenchError)
        wait_until(gated_detector.futures[0].cancelled)


def test_call_is_retried_across_a_server_restart(tiny_detector):
    with run_server(tiny_detector) as server:
        client = Client(server.address)
        expected = client.detect(make_test_jpeg(), "cat")
    with client, ThreadPoolExecutor() as executor:
        future = executor.submit(client.detect, make_test_jpeg(), "cat")
        with run_server(tiny_detector, port=server.listeners.address.port):
            assert_same_detections(future.result(), expected)


def test_load_balancing_skips_unreachable_and_loading_replicas(tiny_detector, unreachable_address):
    with (
        run_server(tiny_detector) as first_replica,
        run_server(tiny_detector) as second_replica,
        Server([], Settings()) as loading_replica,
    ):
        addresses = [
            unreachable_address,
            loading_replica.address,
            first_replica.address,
            f"localhost:{second_replica.listeners.address.port}",
        ]
        with Client(",".join(addresses), retries=0) as client:
            wait_until(
                lambda: (
                    client.detect(make_test_jpeg(), "cat")
                    and min(count_detect_calls(first_replica), count_detect_calls(second_replica)) >= 5
                )
            )
        assert count_detect_calls(loading_replica, "UNAVAILABLE") == 0


@pytest.mark.parametrize(
    "run_calls",
    [
        lambda client: list(client.detect_many([make_test_jpeg()] * 50, "cat")),
        lambda client: list(client.embed_images([make_test_jpeg()] * 50)),
        lambda client: [client.embed_texts(["cat"]) for _ in range(50)],
    ],
    ids=["detect_many", "embed_images", "embed_texts"],
)
def test_replicas_with_different_fingerprints_raise(tiny_detector, run_calls):
    with (
        serving(tiny_detector) as first_replica,
        serving(GatedDetector(tiny_detector, is_open=True, fingerprint="other")) as second_replica,
        Client([first_replica, second_replica]) as client,
    ):
        wait_until(lambda: client.server_info().encoder != client.info)
        with pytest.raises(InvalidInputError, match="same --model and --precision"):
            run_calls(client)


@parametrize_clients
def test_token_precedence_is_argument_then_variable_then_file(tiny_detector, detect, monkeypatch, tmp_path):
    with serving(tiny_detector, token="s3cret") as address:
        with pytest.raises(AuthError, match="OWLBENCH_TOKEN"):
            detect(address)
        (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
        monkeypatch.setenv("OWLBENCH_TOKEN_FILE", str(tmp_path / "token"))
        assert len(detect(address)) > 0
        monkeypatch.setenv("OWLBENCH_TOKEN", "wrong")
        with pytest.raises(AuthError):
            detect(address)
        assert len(detect(address, token="s3cret")) > 0


# An AsyncClient opens no channel before its first call, so these tests contact no address.
@pytest.mark.parametrize("address", ["gpu-1:7", "192.0.2.1:7", "localhost:7,192.0.2.1:7", "[2001:db8::1]:7"])
def test_plaintext_token_is_rejected_for_non_loopback_hosts(address, monkeypatch):
    AsyncClient(address)
    monkeypatch.setenv("OWLBENCH_TOKEN", "s3cret")
    monkeypatch.setenv("OWLBENCH_INSECURE", "1")  # the server's variable
    for settings in ({}, {"tls": False}):
        with pytest.raises(InvalidInputError, match=r"unencrypted.*OWLBENCH_TRUSTED_NETWORK") as error_info:
            AsyncClient(address, **settings)
        assert "s3cret" not in str(error_info.value)
    AsyncClient(address, tls=True)
    AsyncClient(address, trusted_network=True)
    monkeypatch.setenv("OWLBENCH_TRUSTED_NETWORK", "1")
    AsyncClient(address)
    with pytest.raises(InvalidInputError, match="unencrypted"):
        AsyncClient(address, trusted_network=False)


@parametrize_clients
def test_tls_trusts_only_the_configured_ca(tiny_detector, detect, pem_directory):
    with serving(
        tiny_detector, tls_cert=pem_directory / "server.pem", tls_key=pem_directory / "server.key"
    ) as address:
        assert len(detect(address, ca=pem_directory / "ca.pem")) > 0
        for settings in ({}, {"tls": True}, {"ca": pem_directory / "other-ca.pem"}):
            with pytest.raises(UnavailableError, match="TLS"):
                detect(address, retries=0, **settings)


def test_mutual_tls_is_configured_from_the_environment_for_all_replicas(
    tiny_detector, pem_directory, monkeypatch
):
    tls = {
        "tls_cert": pem_directory / "server.pem",
        "tls_key": pem_directory / "server.key",
        "client_ca": pem_directory / "ca.pem",
    }
    for variable, file in {"CA": "ca.pem", "CLIENT_CERT": "client.pem", "CLIENT_KEY": "client.key"}.items():
        monkeypatch.setenv(f"OWLBENCH_{variable}", str(pem_directory / file))
    with (
        run_server(tiny_detector, **tls) as first_replica,
        run_server(tiny_detector, **tls) as second_replica,
    ):
        with Client([f"localhost:{first_replica.listeners.address.port}", second_replica.address]) as client:
            wait_until(
                lambda: (
                    client.detect(make_test_jpeg(), "cat")
                    and count_detect_calls(first_replica)
                    and count_detect_calls(second_replica)
                )
            )
        with pytest.raises(UnavailableError):
            detect_blocking(
                first_replica.address,
                cert=pem_directory / "stranger.pem",
                key=pem_directory / "stranger.key",
                retries=0,
            )


def test_client_process_bypasses_the_proxy_for_loopback_and_imports_no_slow_modules(
    tiny_detector, unreachable_address, tmp_path
):
    (tmp_path / "a.jpg").write_bytes(make_test_jpeg())
    script = """
import sys, owlbench
print(len(owlbench.Client(sys.argv[1], retries=0).detect(sys.argv[2], "cat")))
print(sorted({"torch", "transformers", "owlbench_server", "yaml", "msgspec", "joblib"} & set(sys.modules)))
"""
    proxies = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], f"http://{unreachable_address}")
    with serving(tiny_detector) as address:
        command = [sys.executable, "-c", script, address, tmp_path / "a.jpg"]
        lines = subprocess.check_output(command, env=proxies, text=True).splitlines()
    assert lines == [str(len(tiny_detector.detect(make_test_jpeg(), "cat"))), "[]"]


def test_client_distribution_is_consistent_with_the_full_distribution():
    client_project, full_project = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT / "client", ROOT)
    )
    assert (client_project["name"], client_project["version"]) == (
        full_project["name"],
        f"{owlbench.__version__}+client",
    )
    client_names, full_names = (
        {requirement.partition(">=")[0] for requirement in project["dependencies"]}
        for project in (client_project, full_project)
    )
    assert client_names < full_names
    assert "joblib" in full_names - client_names
