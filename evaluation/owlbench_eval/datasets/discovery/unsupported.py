"""Recognition of label formats that are not read, so that the error can say what to export instead."""

import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from owlbench.errors import InvalidInputError

_HEAD_BYTES = 2**14
_MAX_INSPECTED_FILES = 200
_FILE_PATTERNS = ("*", "*/*", "*/labelTxt/*")
_EXPORT = "export the labels as COCO JSON, YOLO or Pascal VOC"
_NUMBER = r"-?[\d.]+"
# Suffixes, a pattern for the start of the file, and the description with its remedy.
_FORMATS = (
    (".xml", r"(<[?!][^>]*>\s*)*<annotations>", 'in CVAT\'s own XML format; export the task as "COCO 1.0"'),
    (
        ".json",
        r'\[.*"(original_width|from_name)"',
        'in Label Studio\'s own format; export "COCO with Images"',
    ),
    (".json", r'\[.*"coordinates"', f"in CreateML format; {_EXPORT}"),
    (".json", r'\[.*"bbox_mode"', "a list of detectron2 records; write it with `convert_to_coco_json`"),
    (
        ".json",
        r'\[[^]]*"image_id".*"score"',
        "a results file; pass the labels first, and the results after them",
    ),
    (".json", r'\{[^[]*"shapes"', f"in LabelMe format; {_EXPORT}"),
    (".json", r'\{[^[]*"(regions|_via_settings)"', f"in VGG (VIA) format; {_EXPORT}"),
    (".json", r'\{[^[]*"categories"\s*:\s*\{\s*"label"', 'in Datumaro format; export the task as "COCO 1.0"'),
    (
        ".json",
        r'\{\s*"(samples|classes)".*"bounding_box"',
        "in FiftyOne's own format; export a COCODetectionDataset",
    ),
    (".json", r'\{\s*"metainfo".*"data_list"', f"in OpenMMLab's own format; {_EXPORT}"),
    (
        ".txt",
        r"[^\n]+\.\w+ \d+,\d+,\d+,\d+,\d+",
        f"in YOLO Keras format (`IMAGE x1,y1,x2,y2,class`); {_EXPORT}",
    ),
    (".txt", rf"(\w+:[^\n]*\n)*({_NUMBER} ){{8}}[^\W\d]", "in DOTA format; export YOLOv8 oriented boxes"),
    (".txt", rf"[^\W\d]\S*( {_NUMBER}){{14}}", f"in KITTI format; {_EXPORT}"),
    (".ndjson", "", f"in NDJSON format; {_EXPORT}"),
    (".csv .tsv", "", f"a CSV table, which is not read; {_EXPORT}"),
    (".tfrecord .record", "", f"in TFRecord format; {_EXPORT}"),
    (".zip .tar .gz .tgz .7z .rar", "", "an archive; unpack it, and pass the directory"),
)


def identify_format(path: Path) -> str | None:
    """Return the description and remedy for a file in a known format that is not read, or else None."""
    formats = [entry for entry in _FORMATS if path.suffix.lower() in entry[0].split()]
    if formats and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace").lstrip()
            return next((text for _, pattern, text in formats if re.match(pattern, head, re.DOTALL)), None)
    return None


def validate_supported_format(path: Path) -> None:
    """Raise `InvalidInputError` if `path` is such a file, or a directory that holds one."""
    paths = (islice(path.glob(pattern), _MAX_INSPECTED_FILES) for pattern in _FILE_PATTERNS)
    for file in chain([path], *map(sorted, paths)):
        # A results file is often kept in a data set's directory, and is not why that has no labels.
        if (description := identify_format(file)) and (file == path or "results file" not in description):
            prefix = "" if file == path else f"found no readable labels in {path}: "
            raise InvalidInputError(f"{prefix}{file} is {description}")
