import queue
import threading

from grpc import StatusCode

from owlbench.v1 import detection_pb2 as pb
from tests.server.rpc.support import (
    GatedDetector,
    assert_same_detections,
    capture_rpc_error,
    get_metric,
    make_detect_request,
    make_test_jpeg,
    open_stub,
    run_server,
    wait_until,
)


def make_stream_items(count):
    return (
        pb.DetectStreamRequest(id=str(n), request=make_detect_request(make_test_jpeg(n)))
        for n in range(count)
    )


def test_replies_are_ordered_with_an_error_for_each_invalid_item(stub, tiny_detector):
    # The first image is by far the slowest.
    images = [make_test_jpeg(0, (2000, 1500)), b"junk", *(make_test_jpeg(n) for n in range(20))]
    requests = [*(make_detect_request(image) for image in images), make_detect_request(prompts=[])]
    replies = list(
        stub.DetectStream(
            pb.DetectStreamRequest(id=str(n), request=request) for n, request in enumerate(requests)
        )
    )
    assert [reply.id for reply in replies] == [str(n) for n in range(23)]
    errors = {reply.id: (reply.error.code, reply.error.kind) for reply in replies if reply.HasField("error")}
    assert errors == {"1": (3, "image"), "22": (3, "")}
    for image, reply in zip(images, replies, strict=False):
        if image != b"junk":
            assert_same_detections(reply.response, tiny_detector.detect(image, ["cat", "dog"]))


def test_a_reply_does_not_wait_for_the_next_item(stub):
    request_queue = queue.SimpleQueue()
    replies = stub.DetectStream(iter(request_queue.get, None))
    for item in make_stream_items(3):
        request_queue.put(item)
        assert next(replies).id == item.id
    request_queue.put(None)
    assert list(replies) == []


def test_read_ahead_is_bounded_and_cancellation_drops_pending_items(tiny_detector):
    gated_detector, window = GatedDetector(tiny_detector), tiny_detector.runner.capacity + 1
    with run_server(gated_detector) as server, open_stub(server.address) as stub:
        replies = stub.DetectStream(make_stream_items(100))
        wait_until(lambda: len(gated_detector.futures) >= window)
        stub.EmbedText(pb.EmbedTextRequest(texts=["cat"]))  # lets the event loop read further items
        assert len(gated_detector.futures) == window
        replies.cancel()
        wait_until(
            lambda: (
                get_metric(server, "queue_requests") == 0
                and all(f.cancelled() for f in gated_detector.futures)
            )
        )


def test_stream_applies_backpressure_instead_of_overloading_the_queue(tiny_detector):
    with run_server(tiny_detector, max_requests=1) as server, open_stub(server.address) as stub:
        assert [reply.WhichOneof("outcome") for reply in stub.DetectStream(make_stream_items(20))] == [
            "response"
        ] * 20


def test_full_queue_rejects_a_stream_item_with_retry_pushback(tiny_detector):
    gated_detector = GatedDetector(tiny_detector)
    with run_server(gated_detector, max_requests=1) as server, open_stub(server.address) as stub:
        blocked_call = stub.Detect.future(make_detect_request())
        wait_until(lambda: gated_detector.futures)
        [reply] = stub.DetectStream(make_stream_items(1))
        blocked_call.cancel()
    assert (reply.error.code, reply.error.kind) == (14, "overloaded")
    assert reply.error.retry_pushback_ms > 0


def test_shutdown_replies_to_admitted_items_and_then_ends_the_stream(tiny_detector):
    gated_detector, request_queue = GatedDetector(tiny_detector), queue.SimpleQueue()
    context = run_server(gated_detector)
    server = context.__enter__()
    shutdown_thread = threading.Thread(target=context.__exit__, args=(None, None, None))
    with open_stub(server.address) as stub:
        busy, idle = (
            stub.DetectStream(iter(request_queue.get, None)),
            stub.DetectStream(iter(request_queue.get, None)),
        )
        for item in make_stream_items(1):
            request_queue.put(item)
        wait_until(lambda: gated_detector.futures)
        shutdown_thread.start()
        gated_detector.open_gate()
        replies = []
        for stream in (busy, idle):
            assert capture_rpc_error(replies.extend, stream).code == StatusCode.UNAVAILABLE
            request_queue.put(None)
        assert [(reply.id, reply.WhichOneof("outcome")) for reply in replies] == [("0", "response")]
    shutdown_thread.join()
