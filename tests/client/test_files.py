import pytest

from owlbench._internal.files import open_atomic, write_atomic
from owlbench._internal.text import claim_unique_name, escape_unprintable, sanitize_file_stem


def read_directory(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_interrupted_write_preserves_the_previous_file(tmp_path):
    def interrupt_write():
        with open_atomic(tmp_path / "file") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    write_atomic(tmp_path / "file", "earlier")
    with pytest.raises(KeyboardInterrupt):
        interrupt_write()
    assert read_directory(tmp_path) == {"file": "earlier"}


@pytest.mark.parametrize("name", ["../x", "/etc/x", "..", "a\\b", "", "\0", "猫" * 200])
def test_sanitized_stem_stays_inside_the_directory(name, tmp_path):
    (tmp_path / f"{sanitize_file_stem(name)}.json").touch()
    assert len(list(tmp_path.iterdir())) == 1


def test_unique_names_are_case_insensitive():
    used_names = set()
    assert [claim_unique_name(name, used_names) for name in ("a", "A", "a")] == ["a", "A-2", "a-3"]


def test_control_characters_are_escaped():
    assert escape_unprintable("é\x1b[2J\n") == "é\\x1b[2J\\n"


def test_atomic_write_preserves_the_file_mode(tmp_path):
    (tmp_path / "file").touch(0o600)
    write_atomic(tmp_path / "file", "new")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
