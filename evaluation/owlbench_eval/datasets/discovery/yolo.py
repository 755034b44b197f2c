"""Discovery of YOLO splits from Ultralytics' data.yaml, Darknet's obj.data, or a list of class names."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from owlbench._internal.files import read_bytes, read_text
from owlbench._internal.yaml_file import read_yaml
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.discovery.yolo_files import resolve_entry
from owlbench_eval.datasets.formats.json_file import decode_json
from owlbench_eval.datasets.formats.yolo import is_label_file
from owlbench_eval.datasets.formats.yolo_rows import MAX_CLASS_COUNT
from owlbench_eval.datasets.paths import list_children, list_tails, normalize_separators, read_lines
from owlbench_eval.datasets.source import ClassNames, Source, YoloSource

_CLASS_NAME_FILES = ("*.names", "classes.txt", "*.labels", "labels.txt")
_SPLITS = ("train", "val", "valid", "validation", "test")
_LABEL_FILE_PATTERNS = ("*.txt", "labels/*.txt", "labels/*/*.txt", "*/labels/*.txt", "val*/*.txt")
# A model's architecture file also has `nc`, but no split.
_CONFIG_KEYS = re.compile(rb"(?ms)^[^\w\n]*names\W*[:=]|\A(?=.*^nc *:)(?=.*^(train|val) *:)")
_KEYPOINTS_BY_TASK = {"pose": True, "segment": False, "obb": False}
_ClassId = Annotated[int, msgspec.Meta(ge=0, le=MAX_CLASS_COUNT)]
_Entries = str | list[str] | None
_SplitPaths = dict[str, tuple[Path, ...]]


class _DataYaml(msgspec.Struct):
    names: list[str | None] | dict[_ClassId, str | None] | str | None = None
    nc: _ClassId | None = None
    path: str | None = None
    kpt_shape: Any = None
    task: Any = None


class _Category(msgspec.Struct):
    id: _ClassId
    name: str


class _LabelStudioNotes(msgspec.Struct):
    categories: list[_Category]


def find_yolo_sources(directory: Path) -> dict[str, Source]:
    """Return the YOLO splits in `directory` by name; the dict is empty if it has none."""
    if configs := _find_config_files(directory):
        return {
            name if len(configs) == 1 else f"{path.stem}/{name}": source
            for path in configs
            for name, source in find_yolo_file_sources(path).items()
        }
    if list_children(directory, "annotations", "*.xml") and not list_children(directory, "labels"):
        return {}  # labelImg also writes classes.txt beside VOC files
    for parent in directory, *list_children(directory, "labels"):
        for path in _find_class_name_files(parent):
            return _infer_sources(directory, _read_class_names(path))
    if list_children(directory, "labels") and list_children(directory, "images"):  # one split of an export
        for path in _find_config_files(directory.resolve().parent):
            if path.suffix.lower() != ".data":
                return _read_ultralytics_config(path, split_directory=directory)
    return {}


def find_unnamed_yolo_sources(directory: Path) -> dict[str, Source]:
    """Return the splits of label files that have no config and no class names, as makesense exports them."""
    paths = (path for pattern in _LABEL_FILE_PATTERNS for path in directory.glob(pattern))
    return _infer_sources(directory, {}) if any(map(is_label_file, paths)) else {}


def find_yolo_file_sources(path: Path) -> dict[str, Source]:
    """Return the splits of a config file, a class name file or an image list, and none for other files."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_ultralytics_config(path)
    if path.suffix.lower() == ".data":
        return _read_darknet_config(path)
    if path in _find_class_name_files(path.parent):
        return _infer_sources(path.parent, _read_class_names(path))
    if path.suffix.lower() == ".txt" and (source := find_yolo_sources(path.parent).get(path.stem)):
        return {path.stem: source}
    return {}


def _find_config_files(directory: Path) -> list[Path]:
    """Return the data set config files in `directory`, excluding vocabularies and other YAML files."""
    if conventional := list_children(directory, "data.yaml", "data.yml", "dataset.yaml", "obj.data"):
        return conventional[:1]
    files = [path for path in list_children(directory, "*.yaml", "*.yml", "*.data") if path.is_file()]
    return [path for path in files if _CONFIG_KEYS.search(read_bytes(path))]


def _read_ultralytics_config(path: Path, split_directory: Path | None = None) -> dict[str, Source]:
    """Return the splits that data.yaml declares, or those in `split_directory` with its class names."""
    content = read_yaml(path, dict[str, Any])
    config = _convert_config(content, _DataYaml, path)
    # CVAT names each key after a subset, such as `Train: Train.txt`.
    splits = {key: value for key, value in content.items() if key.lower() in _SPLITS or value == f"{key}.txt"}
    splits.pop("names", None)
    bases = (*_list_root_directories(path.parent, config.path or ""), path.parent)
    split_paths = {
        split: tuple(
            resolve_entry(entry, bases) for entry in ([entries] if isinstance(entries, str) else entries)
        )
        for split, entries in _convert_config(splits, dict[str, _Entries], path).items()
        if entries
    }
    if split_directory or not split_paths:
        split_paths = _infer_split_paths(split_directory or path.parent)
    has_keypoints = True if config.kpt_shape else _KEYPOINTS_BY_TASK.get(str(config.task))
    return _build_sources(split_paths, _get_class_names(config, path, bases), bases, has_keypoints, path)


def _convert_config[T](content: object, schema: type[T], path: Path) -> T:
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{path}: {error}") from error


def _list_root_directories(directory: Path, root: str) -> list[Path]:
    """Return the directories that `path: root` may mean, for a data.yaml in `directory`.

    `root` may be from another machine, so its trailing parts are tried, also in Ultralytics' `datasets`.
    """
    root = normalize_separators(root)
    parents = directory, directory / "datasets", directory.absolute().parent / "datasets"
    candidates = [directory / root, *(parent / tail for parent in parents for tail in list_tails(root))]
    return list(filter(os.path.isdir, candidates))


def _get_class_names(config: _DataYaml, path: Path, bases: tuple[Path, ...]) -> ClassNames:
    """Return the names in `config` or in a file beside `path`, or else `nc` blank ones."""
    if isinstance(config.names, str):
        names = _read_class_names(resolve_entry(config.names, bases))
    elif config.names:
        items = config.names.items() if isinstance(config.names, dict) else enumerate(config.names)
        names = {class_id: name or "" for class_id, name in items}
    elif files := _find_class_name_files(path.parent):
        names = _read_class_names(files[0])
    else:
        names = dict.fromkeys(range(config.nc or 0), "")
    name_count = sum(name is not None for name in names.values())
    if config.nc not in (None, name_count, len(names)):
        raise InvalidInputError(f"{path} has nc: {config.nc}, but {name_count} names; they must be equal")
    return names


def _read_darknet_config(path: Path) -> dict[str, Source]:
    pairs = (line.partition("=") for line in read_lines(path))
    config = {key.strip().lower(): value.strip() for key, _, value in pairs}
    bases = (path.parent,)
    split_paths: _SplitPaths = {
        split: (resolve_entry(config[split], bases),) for split in _SPLITS if config.get(split)
    }
    classes = {"names": config["names"]} if config.get("names") else {"nc": config.get("classes")}
    names = _get_class_names(_convert_config(classes, _DataYaml, path), path, bases)
    return _build_sources(split_paths or _infer_split_paths(path.parent), names, bases)


def _infer_sources(directory: Path, class_names: ClassNames) -> dict[str, Source]:
    if directory.resolve().name.lower() == "labels":
        directory = directory.resolve().parent
    return _build_sources(_infer_split_paths(directory), class_names, (directory,))


def _infer_split_paths(directory: Path) -> _SplitPaths:
    """Return the splits laid out as train.txt, train/images or images/train, or else all images as one."""
    default = directory / "images" if list_children(directory, "labels") else directory
    images = (list_children(directory, "images") or [default])[0]
    paths = (
        {path.stem: path for path in list_children(directory, *(f"{split}.txt" for split in _SPLITS))}
        or {path.name: path for path in list_children(directory, *_SPLITS) if path.is_dir()}
        or {
            path.name: path
            for path in list_children(images, *_SPLITS, *(f"{split}[0-9]*" for split in _SPLITS))
            if path.is_dir()
        }
        or {directory.absolute().name: images}
    )
    return {name: ((list_children(path, "images") or [path])[0],) for name, path in paths.items()}


def _build_sources(
    split_paths: _SplitPaths,
    class_names: ClassNames,
    bases: tuple[Path, ...],
    has_keypoints: bool | None = None,
    description_file: Path | None = None,
) -> dict[str, Source]:
    """Return a source for each split. Splits with equal paths share one."""
    is_export_layout = "train" in split_paths and split_paths["train"] == split_paths.get("val")
    sources = {
        paths: YoloSource(split, paths, bases, class_names, has_keypoints, is_export_layout, description_file)
        for split, paths in split_paths.items()
    }
    return {split: sources[paths] for split, paths in split_paths.items()}


def _find_class_name_files(directory: Path) -> list[Path]:
    # labels.txt may also be the labels of labels.jpg.
    paths = filter(Path.is_file, list_children(directory, *_CLASS_NAME_FILES))
    return [path for path in paths if path.name.lower() != "labels.txt" or not is_label_file(path)]


def _read_class_names(path: Path) -> ClassNames:
    """Return a file's lines by index, or by their ids in Label Studio's notes.json, which can differ."""
    names, notes_path = read_lines(path), path.parent / "notes.json"
    with suppress(InvalidInputError):  # absent, or another program's file
        categories = decode_json(read_bytes(notes_path), _LabelStudioNotes, notes_path, "").categories
        if [category.name for category in categories] == names:
            return {category.id: category.name for category in categories}
    return {index: line.strip() or None for index, line in enumerate(read_text(path).strip().splitlines())}
