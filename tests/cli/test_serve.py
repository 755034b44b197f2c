import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import typer.main

from owlbench import AuthError, Client, InvalidInputError
from owlbench_cli.main import build_app
from owlbench_eval import evaluate
from owlbench_server.rpc import serving
from tests.samples import write_dataset
from tests.server.rpc.support import (
    ServeProcess,
    assert_same_detections,
    get_health_status,
    make_detect_request,
    make_test_jpeg,
    open_stub,
    scrape_metrics,
    wait_until,
)


def test_every_flag_has_a_matching_environment_variable():
    flags = typer.main.get_command(build_app(("serve",))).commands["serve"].params
    assert len(flags) > 10
    for flag in flags:
        assert flag.envvar == "OWLBENCH" + flag.opts[0][1:].upper().replace("-", "_")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "--insecure"),
        (["-v", "absent.yaml"], "absent.yaml"),
        (["-v", "photo"], "lists no classes"),
        (["--token-file", "absent"], "cannot read absent"),
    ],
)
def test_invalid_input_exits_2_before_the_model_loads(run_cli, tmp_path, arguments, message):
    result = run_cli("serve", "--port", 0, "--model", tmp_path, *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_a_port_in_use_exits_2_before_the_model_loads(run_cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        port = listener.getsockname()[1]
        result = run_cli("serve", "--port", port, "--model", tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith(f"error: cannot listen on 127.0.0.1:{port}")


def test_sigterm_while_loading_exits_0(tiny_model):
    with ServeProcess(tiny_model) as server:
        assert get_health_status(server.wait_for_log(r"NOT_SERVING at (\S+)")) == "NOT_SERVING"
        server.process.terminate()
        assert server.wait_for_exit() == 0


def test_sighup_reloads_vocabularies_and_the_log_omits_tokens_and_prompts(tiny_model, tmp_path):
    file, token = tmp_path / "my pets.yaml", tmp_path / "token"
    file.write_text("classes: [cat]")
    token.write_text("s3cret\n")
    (other_file := tmp_path / "other things.yaml").write_text("classes: [cup]")
    environment = {
        "OWLBENCH_TOKEN_FILE": str(token),
        "OWLBENCH_VOCABULARY": f"{other_file}{os.pathsep}{file}",
    }
    with ServeProcess(tiny_model, env=environment) as server:
        address = server.wait_until_serving()
        with Client(address, token="guessed") as client, pytest.raises(AuthError):
            client.server_info()
        with Client(address, token="s3cret") as client:
            with pytest.raises(InvalidInputError):
                client.detect(make_test_jpeg(), "private " * 30)
            for content, expected_status in [
                ("classes: [dog]", "reloaded"),
                ("classes: [", "keeping"),
                ("%YAML 1.3\n---\nclasses: [cat]", "keeping"),
            ]:
                file.write_text(content)
                server.process.send_signal(signal.SIGHUP)
                assert server.wait_for_log("(reloaded|keeping).* 'my pets'") == expected_status
                assert client.detect(make_test_jpeg(), vocabulary="my pets", threshold=0).labels[0] == "dog"
        server.process.send_signal(signal.SIGINT)
        assert server.wait_for_exit() == 0
    assert not any(word in server.log for word in ("s3cret", "guessed", "private", "Traceback"))


def test_sigterm_under_load_loses_no_accepted_request(tiny_model, tiny_detector):
    large_jpeg = make_test_jpeg(size=(3000, 2000))
    expected = tiny_detector.detect(large_jpeg, ["cat", "dog"])
    with ServeProcess(tiny_model, "--metrics-port", 0) as server:
        metrics, address = (
            server.wait_for_log(r"metrics at http://(\S+)/metrics"),
            server.wait_until_serving(),
        )
        with open_stub(address) as stub, ThreadPoolExecutor(4) as pool:

            def count_accepted_requests():
                samples = scrape_metrics(metrics)
                return samples["owlbench_queue_requests",] + samples.get(
                    ("owlbench_requests_total", "Detect", "OK"), 0
                )

            def call_until_rejected(_):
                for _ in range(1000):
                    if (
                        call := stub.Detect.future(make_detect_request(large_jpeg))
                    ).code() != grpc.StatusCode.OK:
                        return call.code()
                    assert_same_detections(call.result(), expected)
                return None

            calls = [stub.Detect.future(make_detect_request(large_jpeg)) for _ in range(30)]
            wait_until(lambda: count_accepted_requests() == 30)
            late_status_codes = pool.map(call_until_rejected, range(4))
            server.process.terminate()
            assert not all(call.done() for call in calls)
            for call in calls:
                assert_same_detections(call.result(), expected)
            assert set(late_status_codes) <= {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED}
        assert server.wait_for_exit() == 0


def test_detect_many_results_are_unchanged_when_a_replica_is_killed(tiny_model, tiny_detector):
    images, results = [make_test_jpeg(seed) for seed in range(150)], []
    with (
        ServeProcess(tiny_model, "--metrics-port", 0) as killed_replica,
        serving(tiny_detector) as surviving_address,
    ):
        metrics = killed_replica.wait_for_log(r"metrics at http://(\S+)/metrics")
        with Client([killed_replica.wait_until_serving(), surviving_address]) as client:
            for detections in client.detect_many(images, "cat", threshold=0):
                results.append(detections)
                if len(results) == 50:
                    assert scrape_metrics(metrics)["owlbench_requests_total", "Detect", "OK"] > 0
                    killed_replica.process.kill()
    for detections, expected in zip(
        results, tiny_detector.detect_many(images, "cat", threshold=0), strict=True
    ):
        assert_same_detections(detections, expected)


def test_evaluate_results_are_unchanged_when_a_replica_is_killed(tiny_model, tiny_detector, tmp_path):
    dataset = write_dataset(tmp_path / "data", tiny_detector, count=80)

    def get_detections_json(name, server, **options):
        evaluate(dataset, server=server, cache=tmp_path / name / "cache", out=tmp_path / name, **options)
        return (tmp_path / name / "detections" / "photo.json").read_text()

    with ServeProcess(tiny_model) as killed_replica, serving(tiny_detector) as surviving_address:

        def kill_replica_midway(items, total, description):
            for index, item in enumerate(items):
                if index == 30:
                    killed_replica.process.kill()
                yield item

        interrupted = get_detections_json(
            "two", f"{killed_replica.wait_until_serving()},{surviving_address}", progress=kill_replica_midway
        )
        assert killed_replica.wait_for_exit() == -signal.SIGKILL
        assert interrupted == get_detections_json("one", surviving_address)
