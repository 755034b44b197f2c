import json
import threading
from pathlib import Path

import pytest
from grpc import StatusCode

from owlbench.v1 import detection_pb2 as pb
from tests.server.rpc.support import (
    GatedDetector,
    assert_same_detections,
    capture_rpc_error,
    get_health_status,
    get_metric,
    make_detect_request,
    make_test_jpeg,
    open_stub,
    run_server,
    wait_until,
)

SERVICE_CONFIG = Path(__file__).parents[3] / "proto" / "service_config.json"


@pytest.fixture
def gated_detector(tiny_detector):
    return GatedDetector(tiny_detector)


def test_requests_over_capacity_are_rejected_while_admitted_requests_wait(gated_detector, tiny_detector):
    with run_server(gated_detector, max_requests=8) as server, open_stub(server.address) as stub:
        calls = [stub.Detect.future(make_detect_request()) for _ in range(80)]
        wait_until(lambda: sum(call.done() for call in calls) == 72 and len(gated_detector.futures) == 8)
        accepted = [call for call in calls if not call.done()]
        for rejection in (capture_rpc_error(call.result) for call in calls if call.done()):
            assert (rejection.code, rejection.trailers["owlbench-error"]) == (
                StatusCode.UNAVAILABLE,
                "overloaded",
            )
            assert int(rejection.trailers["grpc-retry-pushback-ms"]) > 0
        assert get_health_status(server.address) == "SERVING"
        assert stub.GetInfo(pb.GetInfoRequest()).capacity == tiny_detector.runner.capacity
        assert get_metric(server, "queue_requests") == 8
        gated_detector.open_gate()
        for call in accepted:
            assert_same_detections(call.result(), tiny_detector.detect(make_test_jpeg(), ["cat", "dog"]))


def test_the_queue_is_bounded_in_bytes(gated_detector):
    large_request = make_detect_request(make_test_jpeg().ljust(600_000))
    with run_server(gated_detector, max_queue_mib=1) as server, open_stub(server.address) as stub:
        large_call = stub.Detect.future(large_request)
        wait_until(lambda: gated_detector.futures)
        assert capture_rpc_error(stub.Detect, large_request).trailers["owlbench-error"] == "overloaded"
        assert get_metric(server, "queue_bytes") == large_request.ByteSize()
        small_call = stub.Detect.future(make_detect_request())
        wait_until(lambda: len(gated_detector.futures) == 2)
        gated_detector.open_gate()
        assert large_call.result().scores == small_call.result().scores
        assert stub.Detect(
            make_detect_request(make_test_jpeg().ljust(2**21))
        ).scores  # over the limit, but the queue is empty


def test_cancelled_expired_and_disconnected_work_is_dropped(gated_detector):
    with run_server(gated_detector) as server:
        with open_stub(server.address) as stub:
            cancelled, abandoned = (
                stub.Detect.future(make_detect_request()),
                stub.Detect.future(make_detect_request()),
            )
            wait_until(lambda: len(gated_detector.futures) == 2)
            cancelled.cancel()
            assert (
                capture_rpc_error(stub.Detect, make_detect_request(), timeout=1).code
                == StatusCode.DEADLINE_EXCEEDED
            )
            assert not abandoned.done()
        wait_until(
            lambda: (
                get_metric(server, "queue_requests") == 0
                and all(f.cancelled() for f in gated_detector.futures)
            )
        )
        wait_until(lambda: get_metric(server, "requests_total", method="Detect", code="CANCELLED") == 2)
        assert get_metric(server, "requests_total", method="Detect", code="DEADLINE_EXCEEDED") == 1


def test_shutdown_rejects_new_requests_and_drains_admitted_requests(gated_detector):
    context = run_server(gated_detector)
    server = context.__enter__()
    shutdown_thread = threading.Thread(target=context.__exit__, args=(None, None, None))
    with open_stub(server.address) as stub:
        accepted = [stub.Detect.future(make_detect_request()) for _ in range(5)]
        wait_until(lambda: len(gated_detector.futures) == 5)
        shutdown_thread.start()
        wait_until(lambda: get_health_status(server.address) == "NOT_SERVING")
        assert capture_rpc_error(stub.Detect, make_detect_request()).code == StatusCode.UNAVAILABLE
        gated_detector.open_gate()
        assert all(call.result().scores for call in accepted)
    shutdown_thread.join()


def test_published_service_config_balances_calls_and_retries_overload(gated_detector, tiny_detector):
    config = [("grpc.service_config", json.dumps(json.loads(SERVICE_CONFIG.read_text())))]
    with (
        run_server(gated_detector, max_requests=1) as full_server,
        run_server(tiny_detector) as idle_server,
        open_stub(full_server.address) as direct_stub,
        open_stub(f"ipv4:{full_server.address},{idle_server.address}", config) as balanced_stub,
    ):
        blocked_call = direct_stub.Detect.future(make_detect_request())
        wait_until(lambda: gated_detector.futures)
        wait_until(
            lambda: (
                balanced_stub.Detect(make_detect_request()).scores
                and get_metric(full_server, "requests_total", method="Detect", code="UNAVAILABLE") >= 3
                and get_metric(idle_server, "requests_total", method="Detect", code="OK") >= 3
            )
        )
        gated_detector.open_gate()
        assert blocked_call.result().scores
