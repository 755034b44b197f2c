"""The service through generated stubs, as a non-Python client uses it: replies, statuses and trailers."""

import logging
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from owlbench import InvalidInputError, Vocabulary
from owlbench.v1 import detection_pb2 as pb
from owlbench_server.rpc import Server, Settings, serving
from owlbench_server.rpc.probe import is_serving
from tests.samples import encode_image, make_png_with_header_size
from tests.server.rpc.support import (
    CHANNEL_OPTIONS,
    GatedDetector,
    assert_same_detections,
    capture_rpc_error,
    get_health_status,
    make_detect_request,
    make_test_image,
    make_test_jpeg,
    open_stub,
    run_server,
    scrape_metrics,
)


def test_detect_matches_the_detector_and_reports_revision_and_fingerprint(stub, tiny_detector):
    reply = stub.Detect(make_detect_request())
    assert_same_detections(reply, tiny_detector.detect(make_test_jpeg(), ["cat", "dog"]))
    assert (reply.revision, reply.fingerprint) == (
        tiny_detector.info.revision,
        tiny_detector.info.fingerprint,
    )
    assert reply.timings["server"] >= reply.timings["tower"] > 0


def test_concurrent_requests_receive_their_corresponding_replies(stub, tiny_detector):
    nouns = ["cat", "dog", "cup", "car"]
    cases = [(make_test_jpeg(n, (60 + n, 90)), nouns[: 1 + n % 4], 1 + n % 9) for n in range(32)]

    def send_request(image, prompts, top_k):
        return stub.Detect(
            make_detect_request(image, prompts, options=pb.DecodeOptions(top_k=top_k, threshold=0))
        )

    with ThreadPoolExecutor(16) as executor:
        for (image, prompts, top_k), reply in zip(
            cases, executor.map(send_request, *zip(*cases, strict=True)), strict=True
        ):
            assert_same_detections(reply, tiny_detector.detect(image, prompts, top_k=top_k, threshold=0))


def test_zero_threshold_is_distinct_from_unset(stub):
    unfiltered = stub.Detect(make_detect_request(options=pb.DecodeOptions(threshold=0, no_nms=True)))
    default = stub.Detect(make_detect_request(options=pb.DecodeOptions(no_nms=True)))
    assert len(unfiltered.scores) == 36 * 2
    assert min(unfiltered.scores) < 0.1 <= min(default.scores)


def test_served_vocabularies_are_listed_and_selectable_by_name(stub, pets, tiny_detector):
    [summary] = stub.GetInfo(pb.GetInfoRequest()).vocabularies
    assert (summary.name, summary.hash, summary.classes) == ("pets", pets.hash, ["cat", "dog"])
    assert_same_detections(
        stub.Detect(make_detect_request(prompts=[], vocabulary_name="pets")),
        tiny_detector.detect(make_test_jpeg(), vocabulary=pets),
    )


def test_request_options_override_vocabulary_options(stub):
    def count_detections(**options):
        request = make_detect_request(
            prompts=[], vocabulary_name="pets", options=pb.DecodeOptions(threshold=0, **options)
        )
        return len(stub.Detect(request).scores)

    assert (count_detections(), count_detections(top_k=9)) == (7, 9)


def test_a_class_without_phrases_is_prompted_by_its_name(stub, tiny_detector):
    vocabulary = pb.Vocabulary(classes=[pb.VocabularyClass(name="small_dog")])
    expected = tiny_detector.detect(make_test_jpeg(), vocabulary=Vocabulary({"small_dog": "small dog"}))
    assert_same_detections(stub.Detect(make_detect_request(prompts=[], vocabulary=vocabulary)), expected)


def test_paths_in_vocabulary_name_or_image_bytes_are_never_opened(stub, pets, tmp_path):
    pets.save(tmp_path / "pets.yaml")
    (tmp_path / "cat.jpg").write_bytes(make_test_jpeg())
    rejection = capture_rpc_error(
        stub.Detect, make_detect_request(prompts=[], vocabulary_name=str(tmp_path / "pets.yaml"))
    )
    assert "holds no vocabulary" in rejection.message
    assert (
        "not one of JPEG"
        in capture_rpc_error(stub.Detect, make_detect_request(bytes(tmp_path / "cat.jpg"))).message
    )


def make_vocabulary_message(*names):
    return pb.Vocabulary(classes=[pb.VocabularyClass(name=name) for name in names])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": ["cat", " "]}, "blank"),
        ({"prompts": ["cat " * 60]}, "tokens"),
        ({"prompts": ["猫" * 900]}, "tokens"),
        ({"prompts": [f"p{n}" for n in range(50_001)]}, "50,000"),
        ({"templates": ["no braces"]}, "{}"),
        ({"vocabulary_name": "pets"}, "not both"),
        ({"prompts": [], "vocabulary_name": "pest"}, "'pets'"),
        (
            {"prompts": [], "vocabulary_name": "pets", "vocabulary": make_vocabulary_message("cat")},
            "not both",
        ),
        ({"prompts": [], "vocabulary": make_vocabulary_message()}, "no classes"),
        ({"prompts": [], "vocabulary": make_vocabulary_message("cat", "cat")}, "twice"),
        ({"options": pb.DecodeOptions(threshold=float("nan"))}, "threshold"),
        ({"options": pb.DecodeOptions(threshold=1.5)}, "threshold"),
        ({"options": pb.DecodeOptions(top_k=0)}, "top_k"),
        ({"options": pb.DecodeOptions(nms=-1)}, "nms"),
        ({"options": pb.DecodeOptions(nms_mode=9)}, "nms_mode"),
        ({"options": pb.DecodeOptions(class_thresholds={"cow": 0.5})}, "cow"),
        ({"options": pb.DecodeOptions(tiles=pb.Grid(columns=9, rows=9))}, "tiles"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_invalid_argument(stub, fields, message):
    rejection = capture_rpc_error(stub.Detect, make_detect_request(**fields))
    assert (rejection.code, rejection.trailers) == (StatusCode.INVALID_ARGUMENT, {})
    assert message in rejection.message


@pytest.mark.parametrize(
    ("make_image", "message"),
    [
        (lambda: None, "no image"),
        (lambda: pb.Image(encoded=b""), "empty"),
        (lambda: pb.Image(encoded=make_test_jpeg()[:900]), "truncated"),
        (lambda: pb.Image(encoded=encode_image(make_test_image(), "EPS")), "not one of"),
        (lambda: pb.Image(encoded=make_png_with_header_size(20_000, 11_000)), "120 megapixels"),
        (lambda: pb.Image(encoded=make_test_jpeg().ljust(64 * 2**20 + 1)), "64 MiB"),
        (lambda: pb.Image(pixels=pb.Pixels(width=2, height=2, rgb=bytes(11))), "2 × 2"),
        (lambda: pb.Image(pixels=pb.Pixels(width=-2, height=-2, rgb=bytes(12))), "-2 × -2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_returns_invalid_argument_with_the_image_trailer(stub, make_image, message):
    for rejection in (
        capture_rpc_error(stub.Detect, pb.DetectRequest(image=make_image(), prompts=["cat"])),
        capture_rpc_error(stub.EmbedImage, pb.EmbedImageRequest(image=make_image())),
    ):
        assert (rejection.code, rejection.trailers) == (
            StatusCode.INVALID_ARGUMENT,
            {"owlbench-error": "image"},
        )
        assert message in rejection.message


def test_oversized_message_returns_resource_exhausted_without_overload_trailer(stub):
    rejection = capture_rpc_error(stub.Detect, make_detect_request(bytes(128 * 2**20)))
    assert (rejection.code, rejection.trailers) == (StatusCode.RESOURCE_EXHAUSTED, {})


def test_malformed_protobuf_returns_invalid_argument(server):
    with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        rejection = capture_rpc_error(
            channel.unary_unary("/owlbench.v1.DetectionService/Detect"), b"\xff\xff"
        )
    assert rejection.code == StatusCode.INVALID_ARGUMENT


def test_score_formula_in_the_proto_reproduces_detect_scores(stub):
    image = stub.EmbedImage(pb.EmbedImageRequest(image=pb.Image(encoded=make_test_jpeg())))
    text = stub.EmbedText(pb.EmbedTextRequest(texts=["a photo of a cat"]))
    embeddings = np.frombuffer(image.embeddings, "<f2").reshape(-1, image.dimension)
    shift, scale, query = (np.frombuffer(data, "<f4") for data in (image.shift, image.scale, text.embeddings))
    scores = 1 / (1 + np.exp(-(embeddings @ query + shift) * scale))
    reply = stub.Detect(
        make_detect_request(prompts=["cat"], options=pb.DecodeOptions(threshold=0, no_nms=True))
    )
    np.testing.assert_allclose(reply.scores, np.sort(scores)[::-1], atol=1e-3)


@pytest.mark.parametrize("texts", [[], [""], ["cat " * 60], ["a"] * 50_001], ids=len)
def test_invalid_texts_return_invalid_argument(stub, texts):
    assert (
        capture_rpc_error(stub.EmbedText, pb.EmbedTextRequest(texts=texts)).code
        == StatusCode.INVALID_ARGUMENT
    )


def test_health_is_serving_only_after_warm_up(tiny_detector):
    with Server([], Settings(health_port=0)) as server, open_stub(server.address) as stub:
        probe_port = server.listeners.health_address.port
        assert (get_health_status(server.address), is_serving(probe_port)) == ("NOT_SERVING", False)
        assert capture_rpc_error(stub.Detect, make_detect_request()).code == StatusCode.UNAVAILABLE
        server.start_serving(tiny_detector)
        assert (
            get_health_status(server.address)
            == get_health_status(server.address, "owlbench.v1.DetectionService")
            == "SERVING"
        )
        assert is_serving(probe_port)


def test_metrics_count_requests_batches_and_stages(tiny_detector):
    with run_server(tiny_detector, metrics_port=0) as server, open_stub(server.address) as stub:
        for _ in range(3):
            stub.Detect(make_detect_request())
        capture_rpc_error(stub.Detect, make_detect_request(b"junk"))
        samples = scrape_metrics(server.listeners.metrics_address)
    assert samples["owlbench_requests_total", "Detect", "OK"] == 3
    assert samples["owlbench_requests_total", "Detect", "INVALID_ARGUMENT"] == 1
    assert samples["owlbench_request_seconds_count", "Detect"] == 3
    assert samples["owlbench_stage_seconds_count", "tower"] == 3
    assert samples["owlbench_batch_size_sum",] == 3
    assert samples["owlbench_queue_requests",] == samples["owlbench_queue_bytes",] == 0


def test_unexpected_error_returns_internal_and_logs_no_prompt(tiny_detector, caplog):
    class FailingDetector(GatedDetector):
        def submit_detect(self, image, request):
            raise KeyError(next(iter(request.vocabulary.classes)))

    with serving(FailingDetector(tiny_detector)) as address, open_stub(address) as stub:
        assert (
            capture_rpc_error(stub.Detect, make_detect_request(prompts=["private"])).code
            == StatusCode.INTERNAL
        )
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    "content", ["classes: [", "templates: ['{}']", f"classes: [{'cat ' * 60}]", "name: pets\nclasses: [cup]"]
)
def test_invalid_file_keeps_its_previous_version_while_others_reload(
    tiny_detector, tmp_path, caplog, content
):
    things_path, pets_path = tmp_path / "things.yaml", tmp_path / "pets.yaml"
    things_path.write_text("classes: [cup]")
    pets_path.write_text("classes: [cat]")
    with run_server(tiny_detector, [things_path, pets_path]) as server, open_stub(server.address) as stub:

        def get_top_labels():
            requests = (
                make_detect_request(prompts=[], vocabulary_name=name, options={"threshold": 0})
                for name in ("things", "pets")
            )
            return [stub.Detect(request).labels[0] for request in requests]

        assert get_top_labels() == ["cup", "cat"]
        things_path.write_text(content)
        pets_path.write_text("classes: [dog]")
        with caplog.at_level(logging.WARNING, "owlbench"):
            server.reload_vocabularies()
        assert get_top_labels() == ["cup", "dog"]
    assert "keeping the earlier version of 'things'" in caplog.text


def test_vocabulary_rejected_by_the_model_aborts_startup(tiny_detector, tmp_path):
    (tmp_path / "long.yaml").write_text(f"classes: [{'cat ' * 60}]")
    with (
        pytest.raises(InvalidInputError, match=r"long\.yaml.*tokens"),
        serving(tiny_detector, [tmp_path / "long.yaml"]),
    ):
        pass
