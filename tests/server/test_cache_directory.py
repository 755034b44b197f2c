import os

import pytest

from owlbench._internal.files import write_atomic
from owlbench_server.cache_directory import CACHE_PARTS, clear_cache_part

HASH = "0123456789abcdef" * 2
COCO_FILES = ["annotations/instances_val2017.json", "val2017/000000000139.jpg"]


def create_files(directory, names):
    for name in names:
        write_atomic(directory / name, "123")


def clear_cache(root):
    """Clear every cache part. Return the bytes freed, and the relative paths of the remaining files."""
    freed_bytes = sum(clear_cache_part(root, part) for part in CACHE_PARTS)
    return freed_bytes, {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


def test_only_files_that_owlbench_wrote_are_deleted(tmp_path):
    cached_files = [
        f"regions/{HASH}-2x2/01/{HASH[2:]}",
        f"regions/{HASH}-2x2/01/.{HASH}.partial",
        f"prompts/{HASH}/01/{HASH[2:]}",
        f"towers/{HASH}-int8-2-2026.5/image.bin",
        *(f"datasets/coco-val2017/{name}" for name in (".owlbench-download", *COCO_FILES)),
    ]
    user_files = {
        f"prompts/{HASH}/notes.txt",
        "regions/mine/a.txt",
        "datasets/coco-val2017/annotations/mine.json",
    }
    create_files(tmp_path, [*cached_files, *user_files])
    assert clear_cache(tmp_path) == (3 * len(cached_files), user_files)
    assert not list((tmp_path / "towers").iterdir())


@pytest.mark.parametrize("markers", [[], [".owlbench-download.lock"]])
def test_coco_directory_without_a_download_marker_is_kept(tmp_path, markers):
    names = {f"datasets/coco-val2017/{name}" for name in (*markers, *COCO_FILES)}
    create_files(tmp_path, names)
    assert clear_cache(tmp_path) == (0, names)


def test_version_0_1_download_is_deleted_except_files_older_than_its_marker(tmp_path):
    directory = tmp_path / "datasets/coco-val2017"
    create_files(directory, [".lock", *COCO_FILES, "val2017/000000000285.jpg"])
    os.utime(directory / "val2017/000000000285.jpg", (0, 0))
    assert clear_cache(tmp_path) == (9, {"datasets/coco-val2017/val2017/000000000285.jpg"})
