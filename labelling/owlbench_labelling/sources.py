"""Listing the images in the files and directories that a user names."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from owlbench._internal.files import OUTPUT_MARKER, walk_files
from owlbench._internal.text import format_list
from owlbench.errors import InvalidInputError
from owlbench.images import IMAGE_SUFFIXES
from owlbench_eval.progress import logger


@dataclass(frozen=True)
class ImageListing:
    root: Path  # the images' deepest common directory
    names: list[str]  # POSIX paths relative to `root`

    def get_path(self, name: str) -> Path:
        return self.root / name

    def change_root(self, root: Path) -> ImageListing:
        """Return the same images, named relative to `root`, a resolved ancestor of `self.root`."""
        prefix = self.root.resolve().relative_to(root)
        return (
            ImageListing(root, [(prefix / name).as_posix() for name in self.names]) if prefix.parts else self
        )


def find_images(sources: Sequence[Path]) -> ImageListing:
    """Return each file in `sources`, and the images below each directory in it.

    Hidden files, named pipes and directories with `OUTPUT_MARKER` are skipped. Raises InvalidInputError if a
    source does not exist, or if there are no images.
    """
    if missing_sources := [source for source in sources if not source.exists()]:
        raise InvalidInputError(f"no such file or directory: {format_list(missing_sources)}")
    # `abspath` normalises `..` without resolving symbolic links.
    absolute_paths = [Path(os.path.abspath(source)) for source in sources]  # noqa: PTH100
    try:
        root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in absolute_paths]))
    except ValueError:
        raise InvalidInputError(
            f"{format_list(sources)} are on different drives; run `detect` once for each drive"
        ) from None
    visited: set[Path] = set()
    files = (file for path in absolute_paths for file in _iter_image_files(path, visited))
    root_length = len(str(root / "_")) - 1
    names = list(dict.fromkeys(file[root_length:].replace(os.sep, "/") for file in files))
    if not names:
        raise InvalidInputError(
            f"no images in {format_list(sources)}; expected one of {' '.join(sorted(IMAGE_SUFFIXES))}"
        )
    working_directory = Path.cwd()
    return ImageListing(
        root.relative_to(working_directory) if root.is_relative_to(working_directory) else root, names
    )


def make_marked_directory(directory: Path) -> None:
    """Create `directory`, and mark it so that `find_images` skips it, unless it contains other files."""
    directory.mkdir(parents=True, exist_ok=True)
    if all(path.name.startswith(".owlbench") for path in directory.iterdir()):
        (directory / OUTPUT_MARKER).touch()


def _iter_image_files(source: Path, visited: set[Path]) -> Iterator[str]:
    if source.is_fifo() and source.parent.name not in ("dev", "fd"):  # /dev/stdin and `<(…)` have a writer
        logger.info("Skipping %s, which is a named pipe", source)
        return iter(())
    if not source.is_dir():
        return iter([str(source)])
    prefix = str(source / "_")[:-1]
    return (prefix + name for name in walk_files(source, IMAGE_SUFFIXES, _is_output_directory, visited))


def _is_output_directory(path: Path) -> bool:
    if is_output := (path / OUTPUT_MARKER).exists():
        logger.info("Skipping %s, which owlbench wrote", path)
    return is_output
