"""Ten thousand valid and invalid requests against a server subprocess."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from grpc import StatusCode

from tests.samples import make_png_with_header_size
from tests.server.rpc.support import (
    ServeProcess,
    assert_same_detections,
    capture_rpc_error,
    make_detect_request,
    make_test_jpeg,
    open_stub,
    scrape_metrics,
    wait_until,
)

REQUEST_WEIGHTS = {
    "valid": 640,
    "corrupt": 120,
    "too many pixels": 60,
    "cancelled": 90,
    "expired": 60,
    "disconnected": 30,
}
REQUEST_BYTES = 100_000  # large enough that a leak in any one kind of request is measurable


def test_each_request_gets_the_correct_reply_or_status_without_a_memory_leak(tiny_model, tiny_detector):
    nouns = ["cat", "dog", "cup", "car", "person"]
    cases = [
        (make_test_jpeg(n, (70 + n, 60)).ljust(REQUEST_BYTES), nouns[n % 5 :], 1 + n % 4) for n in range(40)
    ]
    valid_requests = [
        make_detect_request(image, prompts, options={"top_k": k, "threshold": 0})
        for image, prompts, k in cases
    ]
    expected = [tiny_detector.detect(image, prompts, top_k=k, threshold=0) for image, prompts, k in cases]
    invalid_requests = {
        "corrupt": make_detect_request(bytes(REQUEST_BYTES)),
        "too many pixels": make_detect_request(
            make_png_with_header_size(20_000, 20_000).ljust(REQUEST_BYTES)
        ),
        "too many bytes": make_detect_request(bytes(64 * 2**20 + 1)),
    }

    def send_request(kind, case_index):
        if kind == "valid":
            assert_same_detections(stub.Detect(valid_requests[case_index]), expected[case_index])
        elif kind in invalid_requests:
            assert capture_rpc_error(stub.Detect, invalid_requests[kind]).code == StatusCode.INVALID_ARGUMENT
        elif kind == "disconnected":
            with open_stub(address) as temporary_stub:
                call = temporary_stub.Detect.future(valid_requests[case_index])
                capture_rpc_error(
                    temporary_stub.Detect, invalid_requests["corrupt"]
                )  # by now the first has arrived too
            assert_outcome(call, case_index, StatusCode.CANCELLED)
        elif kind == "cancelled":
            call = stub.Detect.future(valid_requests[case_index])
            capture_rpc_error(stub.Detect, invalid_requests["corrupt"])
            if not call.cancel():
                assert_outcome(call, case_index)
        else:
            assert_outcome(
                stub.Detect.future(valid_requests[case_index], timeout=0.002 + case_index / 5000),
                case_index,
                StatusCode.DEADLINE_EXCEEDED,
            )
        return kind

    def assert_outcome(call, case_index, status=None):
        """Assert that `call` ended with `status`, or with the correct reply if that won the race."""
        if call.code() == StatusCode.OK:
            assert_same_detections(call.result(), expected[case_index])
        else:
            assert call.code() == status

    rng, sent_counts, rss_mib = random.Random(0), Counter(), []
    with ServeProcess(tiny_model, "--metrics-port", 0) as serve_process, ThreadPoolExecutor(8) as executor:
        metrics, address = (
            serve_process.wait_for_log(r"metrics at http://(\S+)/metrics"),
            serve_process.wait_until_serving(),
        )
        with open_stub(address) as stub:
            for round_index in range(10):
                kinds = rng.sample(list(REQUEST_WEIGHTS), 1000, counts=REQUEST_WEIGHTS.values())
                if round_index < 5:
                    kinds[333] = kinds[666] = "too many bytes"
                sent_counts.update(executor.map(send_request, kinds, rng.choices(range(40), k=1000)))
                wait_until(lambda: scrape_metrics(metrics)["owlbench_queue_requests",] == 0)
                rss_mib.append(psutil.Process(serve_process.process.pid).memory_info().rss / 2**20)
        samples = scrape_metrics(metrics)
        serve_process.process.terminate()
        assert serve_process.wait_for_exit() == 0
    assert (sent_counts.total(), set(sent_counts)) == (10_000, {*REQUEST_WEIGHTS, "too many bytes"})
    assert samples["owlbench_queue_bytes",] == 0
    assert samples["owlbench_requests_total", "CANCELLED", "Detect"] > 0
    # The allocator may retain or release a 64 MiB message's pages. Those messages therefore have
    # a coarse bound (ten leaked would be 640 MiB), and the other requests a tight one.
    assert rss_mib[-1] - rss_mib[0] < 4 * 64, rss_mib
    assert min(rss_mib[-2:]) - max(rss_mib[4:6]) < 8, rss_mib
    assert serve_process.log.splitlines()[-1].startswith("serving on"), serve_process.log
