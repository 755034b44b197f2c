"""`owlbench detect`."""

import json
import shlex
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from owlbench._internal.text import format_count, format_list, quote_value
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench_cli.console import get_console, make_table, make_text, print_text, show_progress
from owlbench_cli.options import (
    DECODE_FLAGS,
    MODEL_FLAGS,
    OVERWRITE_FLAG,
    REMOTE_FLAGS,
    add_flags,
    declare_flag,
)

if TYPE_CHECKING:
    from owlbench.options import Options
    from owlbench.vocabulary import Vocabulary
    from owlbench_eval.session import EncoderConfig
    from owlbench_labelling.records import DetectionRecord, ImageRecord


_EXAMPLE_SYNTAX = "CLASS=IMAGE:LEFT,TOP,RIGHT,BOTTOM"
# Unlike other commands, `detect` caches regions only on request, so no environment variable sets this.
_CACHE_FLAG = declare_flag("cache", Path, "DIR", "Keep regions in DIR, so that new prompts take seconds.")


@add_flags(OVERWRITE_FLAG, DECODE_FLAGS, MODEL_FLAGS, _CACHE_FLAG, REMOTE_FLAGS)
def run_command(
    sources: Annotated[
        list[Path], typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Directories are searched recursively.")
    ],
    prompts: Annotated[
        list[str] | None,
        typer.Option("--prompt", "-p", metavar="PROMPT", help="What to detect, in English. Repeatable."),
    ] = None,
    vocabulary: Annotated[
        str | None,
        typer.Option(
            "--vocabulary", "-v", metavar="VOCABULARY", help="A file, or a name that the server holds."
        ),
    ] = None,
    examples: Annotated[
        list[str] | None,
        typer.Option(
            "--example", "-e", metavar=_EXAMPLE_SYNTAX, help="A box around one object, in pixels. Repeatable."
        ),
    ] = None,
    negatives: Annotated[
        list[str] | None,
        typer.Option(
            "--negative", metavar=_EXAMPLE_SYNTAX, help="A box around a false detection. Repeatable."
        ),
    ] = None,
    templates: Annotated[
        list[str] | None,
        typer.Option("--template", metavar="TEXT", help="Wraps each prompt. Default: 'a photo of a {}'."),
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw each image's boxes into DIR.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Stream detections into DIR; resumes.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="jsonl|coco|yolo", help="What --out writes.")] = "jsonl",
    top: Annotated[
        int,
        typer.Option(metavar="N", min=0, max=500, help="Draw each class's N best and N borderline boxes."),
    ] = 0,
    save_vocabulary: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the vocabulary and options; it needs no example images."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    **options: Any,
) -> None:
    """Detect objects in images, or label whole directories."""
    from owlbench._internal.prompt_notices import log_prompt_notices
    from owlbench._internal.validation import partition_options
    from owlbench.options import DecodeOptions
    from owlbench_eval.progress import hide_progress
    from owlbench_eval.session import EncoderConfig
    from owlbench_labelling.job import OutputConfig, label_images
    from owlbench_labelling.sources import find_images

    overwrite = options.pop("overwrite", False)
    model_options, decode_options = partition_options(options, EncoderConfig, DecodeOptions)
    config = EncoderConfig(**model_options)
    request_vocabulary = _load_vocabulary(
        prompts, vocabulary, templates, config, has_examples=bool(examples or negatives)
    )
    if not isinstance(request_vocabulary, str):
        request_vocabulary = _add_examples(
            request_vocabulary, examples or [], negatives or [], decode_options
        )
        log_prompt_notices(request_vocabulary, _format_prompt_flags if prompts else quote_value)
    outputs = OutputConfig(out, format, draw, top, overwrite, save_vocabulary, inputs=[vocabulary])
    listing = find_images(sources)
    printer = (_JsonPrinter if as_json else _TotalsPrinter if out else _TablePrinter)()
    # Records that stream to a terminal already indicate progress.
    hides_progress = len(listing.names) == 1 or (
        sys.stdout.isatty() and not isinstance(printer, _TotalsPrinter)
    )
    stdout = sys.stdout

    def print_record(path: Path, record: ImageRecord) -> None:
        with redirect_stdout(stdout):  # with --ray, sys.stdout is redirected to stderr during the run
            printer.print_record(path, record)

    errors = label_images(
        listing,
        request_vocabulary,
        decode_options,
        config,
        outputs,
        print_record,
        hide_progress if hides_progress else show_progress,
    )
    printer.print_summary(errors)
    if len(listing.names) == 1 and errors:
        raise next(iter(errors.values()))
    if errors:
        error_list = format_list(errors.values(), len(errors), "\n  ")
        raise InvalidImageError(
            f"{format_count(len(errors), 'image')} of {len(listing.names):,} cannot be read:\n  {error_list}"
        )


def print_detections(detections: list[DetectionRecord]) -> None:
    table = make_table("Label", "Score", "Left", "Top", "Right", "Bottom")
    for detection in detections:
        table.add_row(
            make_text(detection["label"]),
            f"{detection['score']:.3f}",
            *(f"{coordinate:.0f}" for coordinate in detection["box"]),
        )
    get_console().print(table if detections else make_text("nothing at or above the threshold", "dim"))


def _load_vocabulary(
    prompts: list[str] | None,
    source: str | None,
    templates: list[str] | None,
    config: EncoderConfig,
    *,
    has_examples: bool,
) -> Vocabulary | str:
    """Return the vocabulary from -p or -v, or the name of a served one that needs no change."""
    from owlbench.request import make_request
    from owlbench.vocabulary import BUILT_IN_TEMPLATES, Vocabulary, is_vocabulary_name

    if source is None and prompts:
        return make_request(prompts, None, templates or None, {}).vocabulary
    if source is None and has_examples:
        return Vocabulary(name="prompts", templates=templates or BUILT_IN_TEMPLATES["photo"])
    if source is None or prompts or templates:
        raise InvalidInputError(
            "give either -p PROMPT (with --template, if any) or -v VOCABULARY; -e adds example boxes to "
            "either, or works alone"
        )
    if not (config.server and is_vocabulary_name(source)):
        return Vocabulary.load(source)
    if not has_examples:
        return source
    from owlbench_eval.resolving import load_vocabularies
    from owlbench_eval.session import Session

    with Session(config) as session:
        return load_vocabularies([source], session)[0][0]


def _add_examples(
    vocabulary: Vocabulary, positives: list[str], negatives: list[str], options: Options
) -> Vocabulary:
    from owlbench.request import combine_examples
    from owlbench_cli.example_flags import parse_examples

    examples = parse_examples(positives, negatives, vocabulary.classes)
    combined = combine_examples(None, vocabulary, None, examples, options)
    return combined[0] if combined else vocabulary


def _format_prompt_flags(prompts: list[str]) -> str:
    return " ".join(f"-p {shlex.quote(prompt)}" for prompt in prompts)


class _TablePrinter:
    """Prints a table of detections for each image."""

    def __init__(self) -> None:
        self.image_count = 0

    def print_record(self, path: Path, record: ImageRecord) -> None:
        if self.image_count:
            print_text()
        self.image_count += 1
        print_text(f"{path} ({record['width']} × {record['height']})", "bold")
        print_detections(record["detections"])

    def print_summary(self, errors: dict[Path, InvalidImageError]) -> None:
        pass


class _JsonPrinter(_TablePrinter):
    """Prints one JSON document incrementally, an image at a time."""

    def print_record(self, path: Path, record: ImageRecord) -> None:
        public_fields = {key: value for key, value in record.items() if key not in ("stamp", "near_misses")}
        public_fields["image"] = str(path)
        sys.stdout.write((",\n" if self.image_count else '{"images": [\n') + json.dumps(public_fields))
        self.image_count += 1

    def print_summary(self, errors: dict[Path, InvalidImageError]) -> None:
        error_list = [{"image": str(path), "error": str(error)} for path, error in errors.items()]
        prefix = "\n" if self.image_count else '{"images": ['
        print(f'{prefix}], "unreadable": {json.dumps(error_list)}}}')


class _TotalsPrinter(_TablePrinter):
    """Prints the box and image counts of the 20 most frequent labels."""

    def __init__(self) -> None:
        super().__init__()
        self.box_counts, self.image_counts = Counter[str](), Counter[str]()

    def print_record(self, path: Path, record: ImageRecord) -> None:
        labels = [detection["label"] for detection in record["detections"]]
        self.image_count += 1
        self.box_counts.update(labels)
        self.image_counts.update(set(labels))

    def print_summary(self, errors: dict[Path, InvalidImageError]) -> None:
        table = make_table("Label", "Boxes", "Images")
        for label, count in self.box_counts.most_common(20):
            table.add_row(make_text(label), f"{count:,}", f"{self.image_counts[label]:,}")
        if self.box_counts:
            get_console().print(table)
        print_text(
            f"{format_count(self.box_counts.total(), 'box', 'boxes')} "
            f"on {format_count(self.image_count, 'image')}"
        )
