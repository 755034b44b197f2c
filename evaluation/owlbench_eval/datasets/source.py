"""The result of discovery: the format and the files of one split.

Sources compare by identity. Split names that are aliases share one instance.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# By class id. "" is a class without a name; None is a blank line in a names file, which may be no class.
type ClassNames = Mapping[int, str | None]


@dataclass(frozen=True, eq=False)
class CocoSource:
    split: str
    path: Path


@dataclass(frozen=True, eq=False)
class VocSource:
    split: str
    directory: Path  # of the XML files
    path: Path | None = None  # one XML file, or a list in ImageSets/Main; None selects every XML file


@dataclass(frozen=True, eq=False)
class YoloSource:
    split: str
    paths: tuple[Path, ...]  # image directories, or text files that list images
    base_directories: tuple[Path, ...]  # the candidates for resolving a listed relative path
    class_names: ClassNames  # empty if the label files alone define the classes
    has_keypoints: bool | None  # each box is followed by a pose; None if the source does not say
    is_export_layout: bool  # `train` and `val` are the same directory, as `detect` writes them
    description_file: Path | None


type Source = CocoSource | VocSource | YoloSource
