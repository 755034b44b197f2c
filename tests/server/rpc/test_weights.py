"""Sending a second stage: the weights travel once for each server, and then only their digest."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import grpc
import pytest

from owlbench import AsyncClient, Client, Example, ServerError, UnavailableError, Vocabulary
from owlbench.rpc.serialization import SERVICE_NAME
from owlbench.rpc.vocabulary_serialization import serialize_vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench_server.service.weights_cache import WeightsCache
from tests.client.test_client import BlockingAdapter
from tests.opaque_stage import make_opaque_vocabulary
from tests.server.rpc.support import (
    GatedDetector,
    capture_rpc_error,
    get_metric,
    make_detect_request,
    make_test_jpeg,
    open_stub,
    run_server,
    wait_until,
)

VOCABULARY = make_opaque_vocabulary()
IMAGE = make_test_jpeg()

for_both_clients = pytest.mark.parametrize("open_client", [Client, BlockingAdapter])


class FirstStageDetector(GatedDetector):
    """Records each request's second stage, and runs only the first."""

    def __init__(self, detector, is_open=True):
        super().__init__(detector, is_open=is_open)
        self.stages = []

    def submit_queries(self, vocabulary):
        return self._runner.submit_queries(replace(vocabulary, second_stage=None))

    def estimate_query_bytes(self, vocabulary):
        return 0

    def submit_detect(self, image, request):
        self.stages.append(request.vocabulary.second_stage)
        vocabulary = replace(request.vocabulary, second_stage=None)
        return super().submit_detect(image, replace(request, vocabulary=vocabulary))


@pytest.fixture
def detector(tiny_detector):
    return FirstStageDetector(tiny_detector)


@pytest.fixture
def uploads(monkeypatch):
    """Return a list that gets the receiving cache for each request that carries weights."""
    caches, receive_weights = [], WeightsCache.receive_weights

    def record_upload(cache, message):
        caches.extend([cache] * message.HasField("weights"))
        return receive_weights(cache, message)

    monkeypatch.setattr(WeightsCache, "receive_weights", record_upload)
    return caches


def make_stage_request(vocabulary=VOCABULARY, *, include_weights):
    message = serialize_vocabulary(vocabulary, include_weights=include_weights)
    return make_detect_request(prompts=(), vocabulary=message)


@for_both_clients
def test_weights_are_uploaded_once_and_again_after_a_restart(open_client, detector, uploads):
    with ExitStack() as stack:
        with run_server(detector) as server:
            client = stack.enter_context(open_client(server.address))
            assert len(list(client.detect_many([IMAGE] * 8, vocabulary=VOCABULARY))) == 8
            server.reload_vocabularies()
            client.detect(IMAGE, vocabulary=VOCABULARY, top_k=2)
            assert len(uploads) == 1
        with run_server(detector, port=server.listeners.address.port):
            client.detect(IMAGE, vocabulary=VOCABULARY)
    assert (len(uploads), detector.stages) == (2, [VOCABULARY.second_stage] * 10)
    assert detector.stages[-1].weights.data == VOCABULARY.second_stage.weights.data


def test_concurrent_calls_share_one_upload_and_use_no_retries(detector, uploads):
    async def detect_concurrently(address):
        async with AsyncClient(address, retries=0) as client:
            return await asyncio.gather(*(client.detect(IMAGE, vocabulary=VOCABULARY) for _ in range(12)))

    with run_server(detector) as server:
        assert (len(asyncio.run(detect_concurrently(server.address))), len(uploads)) == (12, 1)


def test_cancelled_upload_does_not_block_other_calls(tiny_detector):
    async def cancel_first_call(address):
        async with AsyncClient(address) as client:
            tasks = [asyncio.create_task(client.detect(IMAGE, vocabulary=VOCABULARY)) for _ in range(2)]
            await asyncio.to_thread(wait_until, lambda: detector.futures)
            tasks[0].cancel()
            await asyncio.to_thread(detector.open_gate)
            return await tasks[1]

    detector = FirstStageDetector(tiny_detector, is_open=False)
    with run_server(detector) as server:
        assert len(asyncio.run(cancel_first_call(server.address))) > 0


@pytest.mark.parametrize("replica_count", [2, 3])
def test_each_replica_gets_one_upload(detector, uploads, replica_count):
    with ExitStack() as stack:
        servers = [stack.enter_context(run_server(detector)) for _ in range(replica_count)]
        client = stack.enter_context(Client([server.address for server in servers]))
        wait_until(
            lambda: (
                client.server_info()
                and all(
                    get_metric(server, "requests_total", method="GetInfo", code="OK") for server in servers
                )
            )
        )
        for _ in range(4 * replica_count):
            client.detect(IMAGE, vocabulary=VOCABULARY)
    assert len(uploads) == len(set(uploads)) == replica_count


def test_least_recently_used_weights_are_evicted_and_uploaded_again(detector, uploads):
    vocabularies = [make_opaque_vocabulary(6 * 2**20, seed) for seed in range(3)]
    with run_server(detector, max_queue_mib=64) as server, Client(server.address) as client:
        upload_counts = []
        for index in 0, 1, 0, 2, 0, 1:
            client.detect(IMAGE, vocabulary=vocabularies[index])
            upload_counts.append(len(uploads))
        assert upload_counts == [1, 2, 2, 3, 3, 4]
        assert (get_metric(server, "weights_bytes"), get_metric(server, "queue_bytes")) == (12 * 2**20, 0)


def test_weights_in_use_count_once_against_the_queue(tiny_detector):
    detector, vocabulary = FirstStageDetector(tiny_detector, is_open=False), make_opaque_vocabulary(2**20)
    with run_server(detector) as server, open_stub(server.address) as stub:
        upload = stub.Detect.future(make_stage_request(vocabulary, include_weights=True))
        wait_until(lambda: detector.futures)
        upload.cancel()
        wait_until(lambda: get_metric(server, "queue_bytes") == 0)
        request = make_stage_request(vocabulary, include_weights=False)
        calls = [stub.Detect.future(request) for _ in range(2)]
        wait_until(lambda: len(detector.futures) == 3)
        assert get_metric(server, "queue_bytes") == 2**20 + 2 * request.ByteSize()
        detector.open_gate()
        assert all(call.result().scores for call in calls)


def test_stream_items_use_the_digest_right_after_an_upload(detector):
    items = [
        pb.DetectStreamRequest(request=make_stage_request(include_weights=include_weights))
        for include_weights in (False, True, False, False)
    ]
    with run_server(detector) as server, open_stub(server.address) as stub:
        refusal, *replies = stub.DetectStream(iter(items))
    assert (refusal.error.code, refusal.error.kind) == (9, "weights")
    digest = hashlib.sha256(VOCABULARY.second_stage.weights.data).hexdigest()
    assert [reply.response.second_stage_digest for reply in replies] == [digest] * 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"weights": b"other"}, "not its digest"),
        ({"weights": bytes(16 * 2**20 + 1)}, "over the limit"),
        ({"digest": "../weights"}, "lower-case hexadecimal"),
    ],
    ids=["wrong digest", "too large", "not a digest"],
)
def test_invalid_weights_are_rejected_and_not_cached(detector, fields, cause):
    request = make_stage_request(include_weights=False)
    request.vocabulary.second_stage.MergeFrom(pb.SecondStage(**fields))
    with run_server(detector) as server, open_stub(server.address) as stub:
        error = capture_rpc_error(stub.Detect, request)
        assert (error.code, cause in error.message) == (grpc.StatusCode.INVALID_ARGUMENT, True)
        assert get_metric(server, "weights_bytes") == 0


def test_served_second_stage_is_returned_whole_and_reloaded(detector, tmp_path):
    VOCABULARY.save(path := tmp_path / "staged.yaml")
    with run_server(detector, [path]) as server, Client(server.address) as client:
        assert client.get_vocabulary("staged") == VOCABULARY
        (retuned := make_opaque_vocabulary(seed=1)).save(path)
        server.reload_vocabularies()
        path.write_bytes(path.read_bytes()[:-100])
        server.reload_vocabularies()
        client.detect(IMAGE, vocabulary="staged")
    assert detector.stages == [retuned.second_stage]


@contextmanager
def run_old_server():
    """Yield the address of a server that ignores unknown fields, and has no ResolveExamples."""
    reply = pb.DetectResponse(width=120, height=90).SerializeToString()
    handlers = {"Detect": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
    with ThreadPoolExecutor(1) as executor:
        server = grpc.server(executor, [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


@for_both_clients
def test_old_server_cannot_ignore_a_second_stage_or_examples(open_client):
    with run_old_server() as address, open_client(address) as client:
        assert client.detect(IMAGE, vocabulary=Vocabulary("cat")).width == 120
        with pytest.raises(ServerError, match="ignored the vocabulary's second stage"):
            client.detect(IMAGE, vocabulary=VOCABULARY)
        with pytest.raises(UnavailableError, match="too old"):
            client.detect(IMAGE, "cat", examples={"cat": Example(IMAGE, (10, 10, 60, 60))})
