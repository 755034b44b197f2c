"""Discovery of COCO annotation files."""

import re
from pathlib import Path

from owlbench_eval.datasets.formats.coco import is_coco_file
from owlbench_eval.datasets.formats.json_file import MalformedJsonError
from owlbench_eval.datasets.paths import list_children
from owlbench_eval.datasets.source import CocoSource, Source

_OTHER_TASK_PREFIXES = (
    "person_keypoints_",
    "panoptic_",
    "stuff_",
    "lvis_v1_image_info_",
    "lvis_v0.5_image_info_",
)
# These are accepted unparsed, because instances_train2017.json has 450 MB. Results files use similar names.
_CONVENTIONAL_NAME = re.compile(
    r"(instances|_annotations\.coco|lvis_v[\d.]+_(train|val|minival)\.)(?!.*(result|pred|det))"
)


def find_coco_sources(directory: Path, errors: list[MalformedJsonError]) -> dict[str, Source]:
    """Return the COCO files in `directory` and its `annotations`, by split.

    A file that cannot be classified because it is malformed is skipped, and its error appended to `errors`.
    """
    sources: dict[str, Source] = {}
    for parent in directory, *list_children(directory, "annotations"):
        for path in list_children(parent, "*.json"):
            if path.name.startswith(_OTHER_TASK_PREFIXES) or not path.is_file() or not path.stat().st_size:
                continue
            try:
                if _CONVENTIONAL_NAME.match(path.name) or is_coco_file(path):
                    sources |= find_coco_file_sources(path)
            except MalformedJsonError as error:
                errors.append(error)
    return sources


def find_coco_file_sources(path: Path) -> dict[str, Source]:
    """Name the split `val2017` for instances_val2017.json, and `test` for test/_annotations.coco.json."""
    is_roboflow = path.stem == "_annotations.coco"
    split = path.resolve().parent.name if is_roboflow else path.stem.removeprefix("instances_")
    return {split: CocoSource(split, path)}
