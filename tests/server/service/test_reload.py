import pytest

from owlbench import Client
from owlbench_server.rpc import server as server_module
from tests.server.rpc.support import run_server


@pytest.mark.parametrize("error", [AssertionError("unexpected"), MemoryError()], ids=repr)
def test_unexpected_reload_exception_keeps_the_previous_version(
    tiny_detector, tmp_path, monkeypatch, caplog, error
):
    def raise_error(_):
        raise error

    (path := tmp_path / "pets.yaml").write_text("classes: [cat]")
    with run_server(tiny_detector, [path]) as server, Client(server.address) as client:
        path.write_text("classes: [dog]")
        with monkeypatch.context() as patch:
            patch.setattr(server_module, "load_vocabulary", raise_error)
            server.reload_vocabularies()
        assert list(client.get_vocabulary("pets").classes) == ["cat"]
        assert f"{path}: {error!r}" in caplog.text
        server.reload_vocabularies()
        assert list(client.get_vocabulary("pets").classes) == ["dog"]
