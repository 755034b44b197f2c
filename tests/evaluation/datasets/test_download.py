import hashlib
import io
import json
import threading
import zipfile
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from owlbench.errors import InvalidInputError, OwlbenchError
from owlbench_eval.datasets import download, load_dataset

ARCHIVE = "/annotations/annotations_trainval2017.zip"


@dataclass
class Mirror:
    files: dict
    requests: list = field(default_factory=list)  # path, first byte
    max_bytes: int | None = None  # the connection drops after these
    supports_ranges: bool = True


def build_archive(document):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zip_file:
        zip_file.writestr("annotations/instances_val2017.json", json.dumps(document))
    return content.getvalue()


def patch_expected_archive(monkeypatch, content):
    monkeypatch.setattr(download, "_ARCHIVE_BYTES", len(content))
    monkeypatch.setattr(download, "_ARCHIVE_MD5", hashlib.md5(content).hexdigest())


@pytest.fixture
def mirror(coco, monkeypatch):
    jpeg = io.BytesIO()
    Image.new("RGB", (200, 100)).save(jpeg, "JPEG")
    images = {f"/val2017/{image['file_name']}": jpeg.getvalue() for image in coco["images"]}
    state = Mirror({ARCHIVE: build_archive(coco)} | images)
    patch_expected_archive(monkeypatch, state.files[ARCHIVE])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.supports_ranges else 0
            state.requests.append((self.path, start))
            body = state.files.get(self.path, b"")[start:]
            if not body:
                self.send_error(416 if start else 404)
                return
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: state.max_bytes])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OWLBENCH_COCO_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "_RETRY_DELAYS_SECONDS", (0, 0))
        yield state
        server.shutdown()


@pytest.fixture
def load_val2017(mirror, tmp_path):
    return lambda **options: load_dataset("coco-val2017", cache=tmp_path, **options)


def test_only_required_files_are_downloaded_once(mirror, load_val2017, tmp_path):
    totals = []

    def record_progress(items, total, description):
        totals.append(total)
        return items

    assert load_val2017(need_images=False, progress=record_progress).source == "coco-val2017"
    assert mirror.requests == [(ARCHIVE, 0)]
    sample = load_val2017(limit=2, progress=record_progress)
    assert sorted(mirror.requests[1:]) == [(f"/val2017/{name}", 0) for name in sample.file_names]
    assert totals == [1, 2]
    load_val2017(), load_val2017()
    assert len(mirror.requests) == 4
    assert load_dataset(tmp_path / "datasets/coco-val2017").image_ids == (3, 7, 42)
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(("ranges", "start"), [(True, 300), (False, 0)])
def test_interrupted_download_resumes_if_the_server_supports_ranges(mirror, load_val2017, ranges, start):
    mirror.max_bytes, mirror.supports_ranges = 100, ranges
    with pytest.raises(OwlbenchError, match="again to resume"):
        load_val2017(need_images=False)
    mirror.max_bytes = None
    assert load_val2017(need_images=False).image_ids == (3, 7, 42)
    assert mirror.requests[-1] == (ARCHIVE, start)


@pytest.mark.parametrize(
    "corrupt", [lambda content: content, lambda content: b"x" * 50], ids=["complete", "corrupt"]
)
def test_partial_archive_is_reused_or_replaced(mirror, load_val2017, write_files, corrupt):
    write_files({"datasets/coco-val2017/.owlbench-download.part": corrupt(mirror.files[ARCHIVE])})
    assert load_val2017(need_images=False).image_ids == (3, 7, 42)


@pytest.mark.parametrize("response", [b"", b"<html>Sign in</html>"], ids=["missing", "not-a-photo"])
def test_failed_image_is_reported_and_not_cached(mirror, load_val2017, response):
    jpeg, mirror.files["/val2017/b.jpg"] = mirror.files["/val2017/b.jpg"], response
    with pytest.raises(OwlbenchError, match=r"val2017/b\.jpg"):
        load_val2017()
    mirror.files["/val2017/b.jpg"] = jpeg
    assert load_val2017().image_path(1).read_bytes() == jpeg


def test_file_name_with_path_traversal_is_rejected(mirror, load_val2017, coco, monkeypatch):
    coco["images"][0]["file_name"] = "../b.jpg"
    mirror.files[ARCHIVE] = build_archive(coco)
    patch_expected_archive(monkeypatch, mirror.files[ARCHIVE])
    with pytest.raises(InvalidInputError, match=r"\.\./b\.jpg"):
        load_val2017()
    assert mirror.requests == [(ARCHIVE, 0)]


@pytest.mark.parametrize("class_name", ["cow", "cat" * 100], ids=["same-size", "larger"])
def test_archive_with_wrong_checksum_is_rejected_and_deleted(
    mirror, load_val2017, coco, tmp_path, class_name
):
    coco["categories"][1]["name"] = class_name
    mirror.files[ARCHIVE] = build_archive(coco)
    with pytest.raises(OwlbenchError, match="but the official archive has"):
        load_val2017(need_images=False)
    assert [*tmp_path.rglob("*.part"), *tmp_path.rglob("*.json")] == []


def test_a_directory_that_the_download_created_is_marked(load_val2017, tmp_path):
    load_val2017(need_images=False)
    assert (tmp_path / "datasets/coco-val2017/.owlbench-download").is_file()


def test_an_existing_directory_is_not_marked_and_keeps_its_files(load_val2017, write_files):
    names = [ARCHIVE, f"{ARCHIVE}.part", "/val2017/a.jpg", "/.lock"]
    files = {f"datasets/coco-val2017{name}": name.encode() for name in names}
    root = write_files(files)
    assert load_val2017().image_ids == (3, 7, 42)
    assert {name: (root / name).read_bytes() for name in files} == files
    assert not (root / "datasets/coco-val2017/.owlbench-download").exists()
