import os
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from owlbench import InvalidInputError
from owlbench._internal.files import write_atomic
from owlbench_eval.outputs import open_output_directory
from tests.evaluation.outputs.helpers import read_files

FIRST_FILES = {"a.txt": b"1", "sub/b.txt": b"2", "index": b"3"}
SECOND_FILES = {"a.txt": b"4", "c.txt": b"5", "index": b"6"}


def commit_files(directory, files, archive=True, **options):
    with open_output_directory(directory, **options) as output:
        output.validate_targets(files)
        for name, content in files.items():
            write_atomic(output.staging_directory / name, content)
        output.commit_group("group", archive=archive, last="index")


def add_prefix(prefix, files):
    return {f"{prefix}/{name}": content for name, content in files.items()}


def test_previous_results_are_archived_unless_identical(tmp_path):
    for files in (FIRST_FILES, FIRST_FILES, SECOND_FILES, FIRST_FILES):
        commit_files(tmp_path, files)
    assert read_files(tmp_path) == FIRST_FILES | add_prefix("previous/1", FIRST_FILES) | add_prefix(
        "previous/2", SECOND_FILES
    )


def test_stale_files_are_deleted_unless_modified_or_inputs(tmp_path):
    commit_files(tmp_path, FIRST_FILES | {"modified": b"7", "input": b"8"})
    (tmp_path / "modified").write_bytes(b"9")
    commit_files(tmp_path, SECOND_FILES, archive=False, inputs=[tmp_path / "input", None, 0.3, "photo"])
    assert read_files(tmp_path) == SECOND_FILES | {"modified": b"9", "input": b"8"}
    assert not (tmp_path / "sub").exists()


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_modified_file_is_rejected_even_with_its_size_and_mtime_restored(tmp_path, size):
    commit_files(tmp_path, FIRST_FILES | {"a.txt": b"1" * size})
    path = tmp_path / "a.txt"
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"x" * size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InvalidInputError, match=r"a\.txt.*`overwrite`"):
        commit_files(tmp_path, SECOND_FILES)
    commit_files(tmp_path, SECOND_FILES, overwrite=True)
    assert path.read_bytes() == SECOND_FILES["a.txt"]
    assert (tmp_path / "previous/1/a.txt").read_bytes() == b"x" * size


def test_the_conflict_error_lists_every_path_and_leaves_no_file(tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    (tmp_path / "c.txt").symlink_to("missing")
    with pytest.raises(InvalidInputError, match=r"a\.txt, .*c\.txt"):
        commit_files(tmp_path, SECOND_FILES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "c.txt"]


def test_a_file_created_after_validation_is_not_replaced(tmp_path):
    with open_output_directory(tmp_path) as output:
        (output.staging_directory / "a.txt").write_text("output")
        (tmp_path / "a.txt").write_text("mine")
        with pytest.raises(InvalidInputError, match="did not write"):
            output.commit_group("group", archive=False)
    assert read_files(tmp_path) == {"a.txt": b"mine"}


def test_overwrite_never_replaces_an_input_under_any_path(tmp_path):
    commit_files(tmp_path / "out", FIRST_FILES)
    (tmp_path / "link").symlink_to(tmp_path / "out/a.txt")
    with pytest.raises(InvalidInputError, match=r"its input .*a\.txt"):
        commit_files(tmp_path / "out", SECOND_FILES, inputs=[tmp_path / "link"], overwrite=True)


@pytest.mark.parametrize(
    ("name", "create", "message"),
    [
        ("sub", Path.touch, "not a directory"),
        ("previous", Path.touch, "not a"),
        ("index", Path.mkdir, "is a"),
    ],
)
def test_a_path_of_the_wrong_type_is_rejected(tmp_path, name, create, message):
    create(tmp_path / name)
    with pytest.raises(InvalidInputError, match=message):
        commit_files(tmp_path, FIRST_FILES, overwrite=True)


@pytest.mark.parametrize("archive", [False, True])
def test_file_modes_are_preserved(tmp_path, archive):
    commit_files(tmp_path, FIRST_FILES)
    (tmp_path / "a.txt").chmod(0o600)
    commit_files(tmp_path, SECOND_FILES, archive)
    assert stat.S_IMODE((tmp_path / "a.txt").stat().st_mode) == 0o600


def test_subdirectory_modes_are_preserved(tmp_path):
    commit_files(tmp_path, FIRST_FILES)
    (tmp_path / "sub").chmod(0o700)
    commit_files(tmp_path, FIRST_FILES | SECOND_FILES)
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("sub", "previous/1/sub")} == {0o700}


def test_a_concurrent_writer_is_rejected(tmp_path):
    with open_output_directory(tmp_path), pytest.raises(InvalidInputError, match="another run is writing"):
        commit_files(tmp_path, FIRST_FILES)


@pytest.mark.parametrize("archive", [False, True])
@pytest.mark.parametrize("move_count", range(3))
def test_a_rerun_recovers_from_a_kill_between_moves(tmp_path, move_count, archive):
    commit_files(tmp_path, FIRST_FILES)
    program = f"""
import os, sys
from owlbench_eval.outputs import open_output_directory
with open_output_directory(sys.argv[1]) as output:
    for name, content in {SECOND_FILES}.items():
        (output.staging_directory / name).write_bytes(content)
    replace, counter = os.replace, iter(range(9))
    os.replace = lambda *paths: (replace(*paths), next(counter) == {move_count} and os._exit(9))
    output.commit_group("group", archive={archive}, last="index")
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path], check=False).returncode == 9
    commit_files(tmp_path, {"a.txt": b"7", "index": b"8"}, archive=False)
    expected = {"a.txt": b"7", "index": b"8"} | (add_prefix("previous/1", FIRST_FILES) if archive else {})
    assert read_files(tmp_path) == expected
    assert [path.name for path in tmp_path.glob(".*")] == [".owlbench-manifest"]


def test_only_owlbench_partial_files_are_deleted(tmp_path):
    for name in (".k3_x9abc.partial/detections/a.json", ".download.partial/film", f".{'a' * 32}.partial"):
        write_atomic(tmp_path / name, "x")
    with open_output_directory(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".download.partial"]


def test_a_failed_run_changes_nothing(tmp_path):
    commit_files(tmp_path, FIRST_FILES)
    with suppress(KeyboardInterrupt), open_output_directory(tmp_path) as output:
        (output.staging_directory / "a.txt").write_text("incomplete")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == FIRST_FILES


def test_a_corrupt_manifest_error_names_the_file(tmp_path):
    (tmp_path / ".owlbench-manifest").write_text("damaged" * 100)
    with pytest.raises(InvalidInputError, match=r"owlbench-manifest.*delete it"):
        commit_files(tmp_path, FIRST_FILES)
