"""Recognition of a results file's format, from its content."""

import re
from pathlib import Path
from typing import Any, cast

import msgspec

from owlbench._internal.files import StrPath, read_bytes
from owlbench._internal.text import format_list
from owlbench.errors import InvalidInputError
from owlbench_eval.datasets.formats.json_file import convert_to_utf8, decode_json
from owlbench_eval.datasets.paths import list_children, list_files
from owlbench_eval.datasets.results.coco_rows import EXPECTED, parse_coco_document, parse_coco_list
from owlbench_eval.datasets.results.records import parse_darknet_frames, parse_detect_records
from owlbench_eval.datasets.results.table import ResultsTable
from owlbench_eval.datasets.results.yolo_text import parse_text_files

_MIN_SCANNED_BYTES = 2**20  # below this, loading the compiled scanner takes longer than msgspec's parsing
_DIRECTORY_FILES = ("detections.jsonl", "predictions.json")  # of `detect --out` and Ultralytics' `val`
_CONVERT = f"Convert it to {EXPECTED}"
_OTHER_FORMATS = {  # by the keys of the top-level object, or of the first item
    ("data", "predictions"): f"Label Studio tasks. {_CONVERT}",
    ("predictions",): f"Roboflow's inference response, with centres and no image id. {_CONVERT}",
    ("bboxes", "labels"): "mmdetection's output for one image. Give CocoMetric's `.bbox.json`",
    ("x_min", "y_min"): f"supervision's JSONSink output, which names no image. {_CONVERT}",
    ("box", "confidence"): "Ultralytics' `to_json` output, which names no image. Give `predictions.json`",
    ("samples",): "a FiftyOne data set. Export the predictions as COCODetectionDataset",
    ("protocol", "runs"): "a report. Give a file from the `detections` directory beside it",
}
_OTHER_SUFFIXES = (".csv", ".pkl", ".pt", ".pth", ".txt", ".xml", ".yaml", ".zip")


def parse_results(path: StrPath) -> ResultsTable:
    """Return the table of a results file or directory. Raises `InvalidInputError` for any other content."""
    if Path(path).is_dir():
        return _parse_directory(Path(path))
    source = str(path)
    data = convert_to_utf8(read_bytes(path), source)
    if len(data) >= _MIN_SCANNED_BYTES:
        from owlbench_eval.datasets.results.scanner import scan_plain_results  # imports numba

        if table := scan_plain_results(data, source):
            return table
    if (suffix := Path(path).suffix.lower()) in _OTHER_SUFFIXES and not re.match(rb"\s*[\[{]", data):
        raise InvalidInputError(
            f"{source}: results cannot be a {suffix} file. Give a directory of YOLO predictions with one "
            f".txt file per image, or {EXPECTED}"
        )
    if re.match(rb"\s*\{[^\n]*\}\s*\n\s*\{" if suffix != ".jsonl" else rb"\s*\{", data):
        # JSON Lines become a list with the same line numbers.
        data = b"[%b]" % re.sub(rb"\}(?=[ \t]*[\r\n]\s*\{)", b"},", data)
    return _parse_json(data, source)


def _parse_json(data: bytes, source: str) -> ResultsTable:
    schema = cast(Any, list[msgspec.Raw] | dict[str, msgspec.Raw])
    content = decode_json(data, schema, source, EXPECTED)
    if isinstance(content, dict):
        keys = content
        if "annotations" in keys:
            return parse_coco_document(data, source)
        if {"images", "unreadable"} <= keys.keys():
            return parse_detect_records(bytes(keys["images"]), source)
    else:
        keys = decode_json(bytes(content[0]), dict[str, msgspec.Raw], source, EXPECTED) if content else {}
        if "image_id" not in keys and "detections" in keys:
            return parse_detect_records(data, source)
        if "image_id" not in keys and "objects" in keys:
            return parse_darknet_frames(data, source)
    for signature, description in _OTHER_FORMATS.items():
        if "category_id" not in keys and keys.keys() >= set(signature):
            raise InvalidInputError(f"{source} looks like {description}")
    if isinstance(content, dict):
        raise InvalidInputError(f"{source} is an object without `annotations`. It should be {EXPECTED}")
    return parse_coco_list(data, content, source)


def _parse_directory(directory: Path) -> ResultsTable:
    if files := list_children(directory, *_DIRECTORY_FILES):
        return parse_results(files[0])
    text_directory = directory / "labels" if (directory / "labels").is_dir() else directory
    names = [name for name in list_files(text_directory, {".txt"}) if Path(name).name != "classes.txt"]
    if any(name.startswith("comp4_det_") for name in names):
        raise InvalidInputError(
            f"{directory} has Pascal VOC's results, one file per class. Give the JSON file of "
            f"`darknet detector test -out`, or {EXPECTED}"
        )
    if not names:
        json_files = list_files(directory, {".json", ".jsonl"})
        raise InvalidInputError(
            f"{directory} is a directory without {', '.join(_DIRECTORY_FILES)} or .txt files; "
            f"give a results file{' such as ' * bool(json_files)}{format_list(json_files)}"
        )
    return parse_text_files(text_directory, names)
