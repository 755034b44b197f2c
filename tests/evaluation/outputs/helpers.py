"""Helpers for tests of output files."""

import shutil
from pathlib import Path


def copy_legacy_outputs(directory):
    """Copy version 0.1's outputs for the tiny model into `directory`, and return it.

    Absolute paths in them are replaced by `/project`. The modification times are new, as after `cp -r`.
    """
    source = Path(__file__).with_name("version_0_1")
    return shutil.copytree(source, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)


def read_files(directory):
    """Return the content of each non-hidden file below `directory`, by relative path."""
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
