"""The flags that several commands share. Each is named after the library keyword that it sets."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from owlbench._internal.text import quote_value
from owlbench.errors import InvalidInputError
from owlbench_server import DEFAULT_MODEL

Flags = dict[str, Any]  # from keyword to its typer annotation
Command = Callable[..., None]

DatasetArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATASET", help="COCO, YOLO or Pascal VOC labels, as a file or directory; or coco-val2017."
    ),
]
ReportOut = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Where to write the report.")]
ReportJson = Annotated[bool, typer.Option("--json", help="Print report.json, and nothing else.")]

_FLAG_NAMES = {"prompts": "prompt", "templates": "template", "vocabularies": "vocabulary"}


def format_flag(keyword: str) -> str:
    """Return the flag for a library keyword: `--top-k` for `top_k`."""
    return f"--{_FLAG_NAMES.get(keyword, keyword).replace('_', '-')}"


def declare_flag(
    keyword: str,
    value_type: Any,
    metavar: str | None,
    description: str,
    *,
    has_variable: bool = False,
    **settings: Any,
) -> Flags:
    """Return one flag. `has_variable` also reads it from OWLBENCH_<KEYWORD>; `settings` go to typer."""
    variable = f"OWLBENCH_{keyword.upper()}" if has_variable else None
    name = settings.pop("name", format_flag(keyword))
    return {
        keyword: Annotated[
            value_type | None,
            typer.Option(name, metavar=metavar, help=description, envvar=variable, **settings),
        ]
    }


def add_flags(*groups: Flags) -> Callable[[Command], Command]:
    """Return a decorator that adds the flags to a command, which receives those that are set as `**options`.

    A flag that is not set is not passed, so its default is the library's.
    """
    flags = {keyword: annotation for group in groups for keyword, annotation in group.items()}

    def decorate_command(command: Command) -> Command:
        def run_command(**arguments: Any) -> None:
            options = {keyword: arguments.pop(keyword, None) for keyword in flags}
            set_options = {k: parse_flag(k, value) for k, value in options.items() if value not in (None, [])}
            command(**arguments, **set_options)

        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += [
            inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for keyword, annotation in flags.items()
        ]
        run_command.__doc__ = command.__doc__
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run_command)["__signature__"] = inspect.Signature(parameters)
        return run_command

    return decorate_command


def parse_flag(keyword: str, value: Any) -> Any:
    """Return a flag's value in the form that the library takes."""
    if keyword == "classes":  # commas separate names, except after a backslash
        names = (name for item in value for name in re.split(r"(?<!\\),", item))
        return [name.strip().replace("\\,", ",") for name in names if name.strip()]
    if keyword == "class_thresholds":
        if invalid_items := [item for item in value if "=" not in item]:
            raise InvalidInputError(
                f"--class-thresholds takes CLASS=SCORE, not {quote_value(invalid_items[0])}"
            )
        return dict(item.rsplit("=", 1) for item in value)
    return value


OVERWRITE_FLAG = declare_flag(
    "overwrite", bool, None, "Also replace files that owlbench did not write, or that changed since."
)
THRESHOLD_FLAG = declare_flag("threshold", float, "SCORE", "The lowest score served. Default: 0.1.")
DECODE_FLAGS = (
    THRESHOLD_FLAG
    | declare_flag("class_thresholds", list[str], "CLASS=SCORE", "The threshold for one class. Repeatable.")
    | declare_flag("top_k", int, "N", "The most detections on one image. Default: 300.")
    | declare_flag("nms", str, "IOU|none", "Drop a box that overlaps a better one by more. Default: 0.7.")
    | declare_flag(
        "nms_mode", str, "class|across|soft", "NMS per class (default), across classes, or Soft-NMS."
    )
    | declare_flag("soft_sigma", float, "SIGMA", "Soft-NMS's Gaussian width. Default: 0.5.")
    | declare_flag(
        "one_label",
        bool,
        None,
        "Report each box under its best class only.",
        name="--one-label/--no-one-label",
    )
    | declare_flag("tiles", str, "CxR", "Also look at overlapping tiles, such as 2x2.")
)
CACHE_FLAG = declare_flag(
    "cache",
    Path,
    "DIR",
    "Where to keep encoded images and converted models. Default: your user cache directory.",
    has_variable=True,
)
MODEL_FLAGS = (
    declare_flag(
        "model",
        str,
        "NAME[@REVISION]",
        "A hub name or a directory: OWL-ViT, OWLv2, Grounding DINO, or a closed-set detector such as DETR. "
        f"Default: {DEFAULT_MODEL}, or the server's with --server.",
        has_variable=True,
    )
    | declare_flag("device", str, "DEVICE", "auto (default), cpu, cuda or cuda:N.", has_variable=True)
    | declare_flag(
        "precision",
        str,
        "auto|float32|int8",
        "auto (default) runs the image tower in 16 bits where the hardware has them. int8 is for CPUs.",
        has_variable=True,
    )
    | CACHE_FLAG
)
REMOTE_FLAGS = {
    **declare_flag("server", str, "ADDR", "Use the model of a running server. Commas separate replicas."),
    **declare_flag("ray", str, "ADDRESS|local", "Encode images on a Ray cluster."),
}
DATASET_FLAGS = (
    declare_flag("images", Path, "DIR", "The images, if they are not found by the labels.")
    | declare_flag("split", str, "NAME", "Which split, where the data set has several.")
    | declare_flag("classes", list[str], "NAME,...", "Only these classes. Repeatable.")
    | declare_flag("limit", int, "N", "A seeded sample of N images.")
    | declare_flag(
        "allow_model_labels", bool, None, "Accept labels that `detect` wrote and nobody corrected."
    )
)
BOOTSTRAP_FLAGS = (
    declare_flag("resamples", int, "N", "Of the bootstrap; 0 for no intervals. Default: 1000.")
    | declare_flag(
        "group_by", str, "folder|REGEX", "Keep related images, such as one video's frames, together."
    )
    | declare_flag("seed", int, "N", "Of every random choice. Default: 0.")
)
READING_FLAGS = (
    declare_flag(
        "box_format",
        list[str],
        "FORMAT",
        "What `bbox` holds: xywh, xyxy, cxcywh or yxyx; add n for fractions. Once per results file.",
    )
    | declare_flag(
        "class_ids",
        list[str],
        "SCHEME",
        "exact, name, index0, index1, minus1, plus1, coco, sorted0 or sorted1. Once per results file.",
    )
    | declare_flag(
        "image_ids",
        list[str],
        "SCHEME",
        "exact, name, index0, index1, minus1 or plus1. Once per results file.",
    )
    | declare_flag(
        "label_box_format", str, "FORMAT", "What the labels' boxes hold, if not what their format defines."
    )
)
SCORING_FLAGS = (
    declare_flag(
        "only_result_images", bool, None, "Score every run on only the images that the results files cover."
    )
    | declare_flag(
        "all_images", bool, None, "Score results on all the images, even if they seem to cover only a part."
    )
    | declare_flag(
        "max_detections",
        int,
        "N",
        "The most scored per class and image. Default: 100, or more if the labels need it. "
        "For LVIS: per image, 300.",
    )
    | declare_flag("class_weights", Path, "FILE", "YAML, from class to weight: adds a weighted mAP.")
    | declare_flag("voc_iou", float, "IOU", "For Pascal VOC's AP. Default: 0.5.")
    | READING_FLAGS
    | BOOTSTRAP_FLAGS
)
