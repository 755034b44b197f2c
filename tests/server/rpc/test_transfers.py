"""Limits on calls that are not in the queue: idle calls, partial uploads and unread replies."""

import gzip
import sys
import tracemalloc
import zlib
from contextlib import ExitStack

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2

from owlbench.rpc.serialization import MAX_MESSAGE_BYTES, SERVICE_NAME
from owlbench.v1 import detection_pb2 as pb
from owlbench_server.rpc.call import _parse_peer
from owlbench_server.service import transfers
from tests.server.rpc.http2_client import Http2Client, frame_message
from tests.server.rpc.support import (
    CHANNEL_OPTIONS,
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

MIB = 2**20
LIMIT_MIB = 8
HEALTH_SERVICE = "grpc.health.v1.Health"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and TCP_INFO")


@pytest.fixture
def limited_server(tiny_detector, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_MESSAGE_BYTES", 6 * MIB)  # the floor of the limits
    with run_server(tiny_detector, max_queue_mib=LIMIT_MIB) as server:
        yield server


def make_framed_request(size):
    return frame_message(make_detect_request(make_test_jpeg().ljust(size)).SerializeToString())


def parse_reply(client, stream_id):
    wait_until(lambda: stream_id in client.ended_streams)
    return pb.DetectResponse.FromString(client.replies[stream_id][5:])


def test_idle_calls_use_no_capacity_and_are_ended_by_shutdown(tiny_detector):
    with ExitStack() as clients:
        with (
            run_server(tiny_detector, max_requests=1, grace=1000) as server,
            open_stub(server.address) as stub,
        ):
            client = clients.enter_context(Http2Client(server.address))
            stream_ids = {client.open_call(method) for method in ["Detect", "DetectStream"] * 64}
            wait_until(lambda: get_metric(server, "open_calls") == 128)
            assert get_metric(server, "queue_requests") == 0
            assert_same_detections(
                stub.Detect(make_detect_request()), tiny_detector.detect(make_test_jpeg(), ["cat", "dog"])
            )
        wait_until(lambda: client.ended_streams == stream_ids)
    assert get_metric(server, "requests_total", method="Detect", code="UNAVAILABLE") == 64


def test_call_limit_evicts_the_oldest_call_of_the_largest_connection(tiny_detector, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_OPEN_CALLS", 9)
    message = make_framed_request(0)
    with (
        run_server(tiny_detector, max_requests=1) as server,
        Http2Client(server.address) as slow_client,
        Http2Client(server.address) as idle_client,
    ):
        slow_id = slow_client.open_call("Detect")
        slow_client.send_data(slow_id, message[:100])
        stream_ids = [idle_client.open_call("Detect") for _ in range(30)]
        wait_until(lambda: len(idle_client.ended_streams) == 21)
        assert idle_client.ended_streams == set(stream_ids[:21])
        assert (get_metric(server, "open_calls"), get_metric(server, "evictions_total")) == (10, 21)
        slow_client.send_data(slow_id, message[100:], end_stream=True)
        assert_same_detections(
            parse_reply(slow_client, slow_id), tiny_detector.detect(make_test_jpeg(), ["cat", "dog"])
        )


@linux_only
@pytest.mark.parametrize(
    "method",
    [("Detect", SERVICE_NAME), ("DetectStream", SERVICE_NAME), ("Check", HEALTH_SERVICE)],
    ids=lambda m: m[0],
)
@pytest.mark.parametrize("connection_count", [1, 6])
def test_stalled_uploads_are_evicted_and_a_slow_one_succeeds(
    limited_server, tiny_detector, method, connection_count
):
    stalled_message, slow_message = make_framed_request(5 * MIB)[:-1], make_framed_request(600_000)
    with ExitStack() as stack:
        slow_client, *clients = (
            stack.enter_context(Http2Client(limited_server.address)) for _ in range(1 + connection_count)
        )
        slow_id = slow_client.open_call("Detect")
        for index in range(6):
            client = clients[index % connection_count]
            client.send_data(client.open_call(*method), stalled_message)
            slow_client.send_data(slow_id, slow_message[index * 100_000 : (index + 1) * 100_000])
        # Two stalled uploads are over the limit.
        wait_until(lambda: sum(len(client.ended_streams) for client in clients) == 5)
        wait_until(lambda: 5 * MIB + 600_000 <= get_metric(limited_server, "upload_bytes") <= LIMIT_MIB * MIB)
        slow_client.send_data(slow_id, slow_message[600_000:], end_stream=True)
        assert_same_detections(
            parse_reply(slow_client, slow_id), tiny_detector.detect(make_test_jpeg(), ["cat", "dog"])
        )
    wait_until(
        lambda: get_metric(limited_server, "upload_bytes") == get_metric(limited_server, "open_calls") == 0
    )


@linux_only
def test_completed_requests_do_not_count_against_idle_calls_on_their_connection(limited_server):
    with Http2Client(limited_server.address) as client:
        idle_ids = {client.open_call("Detect") for _ in range(4)}
        for _ in range(10):
            stream_id = client.open_call("Detect")
            client.send_data(stream_id, make_framed_request(3 * MIB), end_stream=True)
            assert parse_reply(client, stream_id).scores
        wait_until(lambda: get_metric(limited_server, "upload_bytes") < 100_000)
        assert not idle_ids & client.ended_streams


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("ipv4:127.0.0.1:7", ("127.0.0.1", 7)),
        ("ipv6:%5B::1%5D:7", ("::1", 7)),
        ("ipv6:%5B::ffff:127.0.0.1%5D:7", ("127.0.0.1", 7)),
        ("ipv6:%5Bfe80::1%25eth0%5D:7", ("fe80::1", 7)),
        ("", ("", 0)),
    ],
)
def test_a_peer_uri_is_normalized_like_a_socket_address(uri, expected):
    assert _parse_peer(uri) == expected


def test_an_idle_stream_retains_no_item(server):
    message = frame_message(
        pb.DetectStreamRequest(
            request=make_detect_request(make_test_jpeg().ljust(8 * MIB))
        ).SerializeToString()
    )
    with Http2Client(server.address) as client:
        tracemalloc.start()
        try:
            stream_id = client.open_call("DetectStream")
            client.send_data(stream_id, message)
            wait_until(lambda: client.replies[stream_id])
            wait_until(lambda: tracemalloc.get_traced_memory()[0] < 8 * MIB)
            assert tracemalloc.get_traced_memory()[1] > 8 * MIB
        finally:
            tracemalloc.stop()
        assert stream_id not in client.ended_streams


def request_unread_reply(client, text_count):
    stream_id = client.open_call("EmbedText")
    message = frame_message(pb.EmbedTextRequest(texts=["cat"] * text_count).SerializeToString())
    client.send_data(stream_id, message, end_stream=True)
    return stream_id


@linux_only
def test_over_the_limit_the_connection_with_the_most_unread_replies_is_closed(limited_server, tiny_detector):
    texts_per_mib = MIB // (4 * tiny_detector.info.dimension)
    with (
        Http2Client(limited_server.address) as large_client,
        Http2Client(limited_server.address) as small_client,
    ):
        request_unread_reply(large_client, 6 * texts_per_mib)
        wait_until(lambda: get_metric(limited_server, "reply_bytes") >= 6 * MIB)
        assert get_metric(limited_server, "queue_requests") == get_metric(limited_server, "queue_bytes") == 0
        # A client's unread replies count against its next request.
        rejected_id = request_unread_reply(large_client, 3 * texts_per_mib)
        wait_until(lambda: rejected_id in large_client.ended_streams)
        assert not large_client.is_closed
        request_unread_reply(small_client, 3 * texts_per_mib)
        wait_until(lambda: large_client.is_closed)
        assert not small_client.is_closed
        assert 3 * MIB <= get_metric(limited_server, "reply_bytes") < 4 * MIB
    wait_until(lambda: get_metric(limited_server, "reply_bytes") == 0)


def test_the_embeddings_of_new_prompts_are_reserved_once_for_each_vocabulary(tiny_detector):
    gated_detector = GatedDetector(tiny_detector)
    first, second = (
        make_detect_request(prompts=[f"{noun} {n}" for n in range(5000)]) for noun in ("cat", "dog")
    )
    with run_server(gated_detector, max_queue_mib=1) as server, open_stub(server.address) as stub:
        calls = [stub.Detect.future(first) for _ in range(3)]
        wait_until(lambda: len(gated_detector.futures) == 3)
        assert (
            get_metric(server, "queue_bytes")
            == 3 * first.ByteSize() + 5000 * tiny_detector.info.dimension * 4
        )
        assert capture_rpc_error(stub.Detect, second).trailers["owlbench-error"] == "overloaded"
        for call in calls:
            call.cancel()
        wait_until(lambda: get_metric(server, "queue_bytes") == 0)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_requests_are_accepted(server, tiny_detector, compression):
    padded_request = make_detect_request(make_test_jpeg().ljust(MIB))
    expected = tiny_detector.detect(make_test_jpeg(), ["cat", "dog"])
    with open_stub(server.address) as stub:
        assert_same_detections(stub.Detect(padded_request, compression=compression), expected)
        [reply] = stub.DetectStream(
            iter([pb.DetectStreamRequest(request=padded_request)]), compression=compression
        )
    assert_same_detections(reply.response, expected)


@pytest.mark.parametrize(
    ("make_message", "code"),
    [
        (lambda: zlib.compress(bytes(MAX_MESSAGE_BYTES + 1), 1), StatusCode.RESOURCE_EXHAUSTED),
        (lambda: gzip.compress(make_detect_request().SerializeToString())[:-20], StatusCode.INVALID_ARGUMENT),
        (lambda: b"\x1f\x8bjunk", StatusCode.INVALID_ARGUMENT),
    ],
    ids=["too large", "truncated", "corrupt"],
)
def test_invalid_compressed_request_is_rejected(server, make_message, code):
    message = make_message()
    with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        assert capture_rpc_error(channel.unary_unary(f"/{SERVICE_NAME}/Detect"), message).code == code
        assert (
            capture_rpc_error(
                list, channel.stream_stream(f"/{SERVICE_NAME}/DetectStream")(iter([message]))
            ).code
            == code
        )


def test_no_request_field_tag_collides_with_the_zlib_header():
    messages = [method.input_type for method in pb.DESCRIPTOR.services_by_name["DetectionService"].methods]
    assert messages
    assert [message.name for message in messages if 0x78 >> 3 in message.fields_by_number] == []


def test_oversized_health_request_is_rejected(server):
    message = health_pb2.HealthCheckRequest(service="x" * 5000).SerializeToString()
    with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        check = channel.unary_unary(f"/{HEALTH_SERVICE}/Check")
        assert capture_rpc_error(check, message).code == StatusCode.RESOURCE_EXHAUSTED
    assert capture_rpc_error(get_health_status, server.address, "unknown").code == StatusCode.NOT_FOUND
