import grpc
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from owlbench import InvalidInputError
from owlbench.v1 import detection_pb2 as pb
from owlbench.v1.detection_pb2_grpc import DetectionServiceStub
from owlbench_server.rpc import Server, Settings
from tests.server.rpc.support import (
    CHANNEL_OPTIONS,
    capture_rpc_error,
    get_health_status,
    make_certificates,
    make_detect_request,
    open_stub,
    run_server,
)


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("pems"))


def collect_status_codes(channel, metadata=()):
    """Call every RPC except health on `channel`, and return the set of status codes."""
    stub, reflection_stub = DetectionServiceStub(channel), reflection_pb2_grpc.ServerReflectionStub(channel)
    unary_requests = {
        "Detect": make_detect_request(),
        "EmbedImage": pb.EmbedImageRequest(image=make_detect_request().image),
        "EmbedText": pb.EmbedTextRequest(texts=["cat"]),
        "GetInfo": pb.GetInfoRequest(),
        "GetVocabulary": pb.GetVocabularyRequest(name="pets"),
        "ResolveExamples": pb.ResolveExamplesRequest(
            vocabulary=pb.Vocabulary(
                example_images=[make_detect_request().image],
                examples=[pb.Example(class_name="cat", box=[10, 10, 60, 60])],
            )
        ),
    }
    assert {*unary_requests, "DetectStream"} == set(vars(stub))
    calls = [
        getattr(stub, name).future(request, metadata=metadata) for name, request in unary_requests.items()
    ]
    streams = [
        stub.DetectStream(iter([pb.DetectStreamRequest(request=make_detect_request())]), metadata=metadata),
        reflection_stub.ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")]), metadata=metadata
        ),
    ]
    for stream in streams:
        try:
            assert len(list(stream)) == 1
        except grpc.RpcError:
            continue
    return {call.code() for call in calls + streams}


def test_every_rpc_except_health_requires_the_token(tiny_detector, pets):
    with (
        run_server(tiny_detector, [pets], token="s3cret") as server,
        grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel,
    ):
        assert collect_status_codes(channel) == {StatusCode.UNAUTHENTICATED}
        for invalid_header in ("Bearer s3cre", "Bearer s3cret2", "Bearer ", "s3cret", "Basic s3cret"):
            assert collect_status_codes(channel, [("authorization", invalid_header)]) == {
                StatusCode.UNAUTHENTICATED
            }
        assert collect_status_codes(channel, [("authorization", "Bearer s3cret")]) == {StatusCode.OK}
        assert get_health_status(server.address) == "SERVING"


def test_every_rpc_requires_a_client_certificate_and_health_port_serves_only_health(
    tiny_detector, certificate_directory, pets
):
    tls = {
        "tls_cert": certificate_directory / "server.pem",
        "tls_key": certificate_directory / "server.key",
        "client_ca": certificate_directory / "ca.pem",
    }
    with run_server(tiny_detector, [pets], health_port=0, **tls) as server:

        def collect_codes_with_identity(*files):
            credentials = grpc.ssl_channel_credentials(
                *((certificate_directory / file).read_bytes() for file in ("ca.pem", *files))
            )
            with grpc.secure_channel(server.address, credentials, CHANNEL_OPTIONS) as channel:
                return collect_status_codes(channel)

        assert collect_codes_with_identity("client.key", "client.pem") == {StatusCode.OK}
        assert (
            collect_codes_with_identity()
            == collect_codes_with_identity("stranger.key", "stranger.pem")
            == {StatusCode.UNAVAILABLE}
        )
        with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
            assert collect_status_codes(channel) == {StatusCode.UNAVAILABLE}
        health_address = str(server.listeners.health_address)
        assert get_health_status(health_address) == "SERVING"
        with open_stub(health_address) as stub:
            assert capture_rpc_error(stub.Detect, make_detect_request()).code == StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_non_loopback_host_requires_token_client_ca_or_insecure(host):
    for settings in ({}, {"tls_cert": "a", "tls_key": "b"}):
        with pytest.raises(InvalidInputError, match="`insecure`"):
            Settings(host=host, **settings)
    for settings in ({"token": "t"}, {"insecure": True}, {"tls_cert": "a", "tls_key": "b", "client_ca": "c"}):
        assert Settings(host=host, **settings).host == host


def test_default_host_is_loopback_and_requires_no_credentials():
    assert Settings().resolve_host() == Settings(host="localhost").resolve_host() == "127.0.0.1"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tls_cert": "server.pem"}, "give both"),
        ({"tls_key": "server.key"}, "give both"),
        ({"client_ca": "ca.pem"}, "need TLS"),
        ({"tls_cert": "server.pem", "tls_key": "client.key"}, "its own"),
        ({"tls_cert": "server.pem", "tls_key": "absent.key"}, "absent.key"),
        ({"tls_cert": "server.pem", "tls_key": "server.key", "client_ca": "ca.key"}, "no certificate"),
    ],
)
def test_invalid_tls_files_are_rejected_with_their_cause(certificate_directory, files, message):
    with (
        pytest.raises(InvalidInputError, match=message),
        Server([], Settings(**{k: certificate_directory / v for k, v in files.items()})),
    ):
        pass


@pytest.mark.parametrize("token", ["", " \n", "two words", "clé"])
def test_token_that_is_invalid_in_a_header_is_rejected(token):
    with pytest.raises(InvalidInputError, match="ASCII"):
        Settings(token=token)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("setting", ["port", "health_port", "metrics_port"])
def test_binding_a_port_in_use_is_rejected(server, host, setting):
    settings = Settings(host=host, **{setting: server.listeners.address.port})
    with (
        pytest.raises(InvalidInputError, match=f"in use.*`{setting}`"),
        Server([], settings),
    ):
        pass
