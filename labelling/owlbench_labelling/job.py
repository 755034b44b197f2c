"""`label_images`: detection over an image listing on a `Session`, and the writing of its outputs."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from owlbench._internal.text import format_count, quote_value, sanitize_file_stem
from owlbench.detections import Detections
from owlbench.errors import InvalidImageError, InvalidInputError, Parameter
from owlbench.options import Options, serialize_options
from owlbench.request import DetectionRequest, make_request
from owlbench.vocabulary import Vocabulary
from owlbench_eval.outputs import OutputDirectory, open_output_directory
from owlbench_eval.outputs.guards import list_example_images
from owlbench_eval.progress import Progress, hide_progress, logger
from owlbench_eval.session import EncoderConfig, Session
from owlbench_labelling.annotated_images import draw_record, get_annotated_name, validate_annotated_images
from owlbench_labelling.best_scores import log_best_scores
from owlbench_labelling.export.formats import (
    OUTPUTS_BY_FORMAT,
    archive_exports,
    export_dataset,
    validate_export,
)
from owlbench_labelling.journal import Journal
from owlbench_labelling.records import ImageRecord, make_record, relax_options
from owlbench_labelling.review import SHEET_GROUP, ReviewSheets, adopt_legacy_sheets
from owlbench_labelling.sources import ImageListing, make_marked_directory


@dataclass(frozen=True)
class OutputConfig:
    """What `label_images` writes. The fields are named after `detect`'s flags."""

    out: Path | None = None  # the directory for the journal and the export
    format: str = "jsonl"
    draw: Path | None = None  # the directory for annotated images
    top: int = 0  # boxes on each review sheet
    overwrite: bool = False
    save_vocabulary: Path | None = None  # the file for the vocabulary, with its examples resolved
    inputs: Sequence[object] = ()  # input files other than the images

    def __post_init__(self) -> None:
        if self.format not in OUTPUTS_BY_FORMAT:
            raise InvalidInputError(
                Parameter("format"),
                f" must be one of {', '.join(OUTPUTS_BY_FORMAT)}, not {quote_value(self.format)}",
            )
        if self.format != "jsonl" and not self.out:
            raise InvalidInputError(
                Parameter("format"), f" {self.format} needs ", Parameter("out"), ", the output directory"
            )
        if self.save_vocabulary and self.save_vocabulary.suffix not in (".yaml", ".yml"):
            raise InvalidInputError(
                Parameter("save_vocabulary"), f" must name a .yaml file, not {self.save_vocabulary}"
            )
        if self.top and not (self.out or self.draw):
            raise InvalidInputError(
                Parameter("top"), " needs ", Parameter("out"), " or ", Parameter("draw"), " for its sheets"
            )


def label_images(
    listing: ImageListing,
    vocabulary: Vocabulary | str,
    options: Options,
    config: EncoderConfig,
    outputs: OutputConfig,
    on_record: Callable[[Path, ImageRecord], None],
    progress: Progress = hide_progress,
) -> dict[Path, InvalidImageError]:
    """Pass each image's record to `on_record`, write `outputs`, and return the unreadable images' errors.

    A string `vocabulary` names one on the server. Images that the journal already has are not detected again.
    """
    request = None
    if isinstance(vocabulary, str):
        _validate_served_name(vocabulary, config, outputs)
    else:
        request = make_request(None, replace(vocabulary, examples={}), None, options)
        request = replace(request, vocabulary=vocabulary)
        outputs = replace(outputs, inputs=[*outputs.inputs, *list_example_images(vocabulary)])
        if outputs.top:
            options = relax_options(request.options).to_dict()
    errors: dict[Path, InvalidImageError] = {}
    with ExitStack() as stack:
        writer = RecordWriter(listing, request, outputs, on_record, stack)
        session = stack.enter_context(Session(config, progress, cache_regions=bool(config.cache)))
        names = writer.plan_run(session)
        if request:
            vocabulary = writer.resolve_vocabulary(session)
        predictions = session.detect_images(map(writer.listing.get_path, names), vocabulary, options)
        # Invalid prompts raise at the first prediction, so take it before previous outputs are modified.
        predictions = chain(list(islice(predictions, 1)), predictions)
        writer.begin_run(len(names))
        for prediction, name in zip(progress(predictions, len(names), "Detecting"), names, strict=True):
            if isinstance(prediction, InvalidImageError):
                errors[writer.listing.get_path(name)] = prediction
            else:
                writer.write_detections(name, prediction)
        writer.finish_run()
        if not writer.box_count:
            paths = [
                path for path in map(writer.listing.get_path, writer.listing.names) if path not in errors
            ]
            if paths:
                log_best_scores(session, paths, vocabulary, options)
    return errors


def _validate_served_name(name: str, config: EncoderConfig, outputs: OutputConfig) -> None:
    values = vars(outputs) | {"cache": config.cache}
    for parameter in filter(values.get, ("out", "top", "save_vocabulary", "cache")):
        raise InvalidInputError(
            Parameter(parameter),
            f" needs the vocabulary's file; {quote_value(name)} is only a name on the server",
        )


class RecordWriter:
    """The outputs of one run.

    Call `plan_run`, `resolve_vocabulary`, `begin_run`, `write_detections` for each image, and `finish_run`.
    """

    def __init__(
        self,
        listing: ImageListing,
        request: DetectionRequest | None,
        outputs: OutputConfig,
        on_record: Callable[[Path, ImageRecord], None],
        stack: ExitStack,
    ) -> None:
        """Lock the output directories until `stack` closes. Raises InvalidInputError for a protected file.

        `request` is None for a vocabulary on the server, which supports only `outputs.draw`.
        """
        self.listing, self._request, self._on_record = listing, request, on_record
        self._format, self._truncated_count = outputs.format, 0
        self.box_count = 0
        self._save_request = _open_vocabulary_output(outputs, listing, stack)
        journal_output, self._draw_output = _open_directories(outputs, listing, stack)
        self._journal = Journal(journal_output, listing) if journal_output else None
        if self._journal:
            validate_export(self._journal, outputs.format)
        if output := journal_output or self._draw_output:
            adopt_legacy_sheets(output)
        self._sheets = (
            ReviewSheets(outputs.top, request, output) if outputs.top and request and output else None
        )

    def plan_run(self, session: Session) -> list[str]:
        """Return the names of the images to detect, relative to `self.listing`, whose root may change."""
        pending_names = self.listing.names
        if self._journal and self._request:
            pending_names = self._journal.plan_run(_hash_settings(self._request, session.info.fingerprint))
            self.listing = self._journal.listing
        if self._draw_output:
            validate_annotated_images(self._draw_output, map(get_annotated_name, self.listing.names))
            make_marked_directory(self._draw_output.path)
        return pending_names

    def resolve_vocabulary(self, session: Session) -> Vocabulary:
        """Resolve the request's examples, and return its vocabulary.

        This follows `plan_run`, which must hash the examples: their queries' last bits vary with the threads.
        """
        assert self._request
        self._request = replace(self._request, vocabulary=session.resolve_examples(self._request.vocabulary))
        return self._request.vocabulary

    def begin_run(self, pending_count: int) -> None:
        """Save the vocabulary, archive superseded outputs, and replay the journal's listed records."""
        if self._save_request and self._request:
            self._save_request(self._request)
        if not (journal := self._journal):
            return
        archive_exports(journal, self._format, has_new_images=bool(pending_count))
        if journal.is_superseded:
            journal.output.archive_group(SHEET_GROUP)
        journal.begin_run()
        if done_count := len(self.listing.names) - pending_count:
            logger.info(
                "Resuming: %s done, %s to go", format_count(done_count, "image"), f"{pending_count:,}"
            )
        listed_names = set(self.listing.names)
        for record in journal.iter_records():
            if record["image"] in listed_names:
                self._dispatch_record(record)

    def write_detections(self, name: str, detections: Detections) -> None:
        """Write the image's record. With review sheets, `detections` must come from `relax_options`."""
        record = make_record(name, detections, self._request if self._sheets else None)
        if self._journal:
            record["stamp"] = self._journal.get_stamp(name)
            self._journal.append_record(record)
        self._dispatch_record(record)

    def finish_run(self) -> None:
        """Write the export and the review sheets, and warn if `top_k` truncated any image's detections."""
        if self._journal and self._request:
            logger.info(
                "Wrote %s",
                export_dataset(self._journal, self._format, list(self._request.vocabulary.classes)),
            )
        if self._sheets:
            logger.info(
                "Drew the best and the borderline boxes into %s", self._sheets.save_sheets(self.listing)
            )
        if self._truncated_count:
            logger.warning(
                "On %s, top_k%s cut detections above the threshold; raise %s to get them all",
                format_count(self._truncated_count, "image"),
                f" = {self._request.options.top_k:,}" if self._request else "",
                Parameter("top_k"),
            )

    def _dispatch_record(self, record: ImageRecord) -> None:
        self.box_count += len(record["detections"])
        self._truncated_count += record.get("truncated", False)
        if self._draw_output:
            draw_record(self._draw_output, self.listing, record)
        if self._sheets:
            self._sheets.add_record(record)
        self._on_record(self.listing.get_path(record["image"]), record)


def _open_vocabulary_output(
    outputs: OutputConfig, listing: ImageListing, stack: ExitStack
) -> Callable[[DetectionRequest], None] | None:
    """Lock `outputs.save_vocabulary`, and return a function that writes a request's vocabulary there."""
    if not (path := outputs.save_vocabulary):
        return None
    from owlbench_eval.outputs.vocabulary_file import open_vocabulary_file  # YAML is slow to import

    inputs = chain(outputs.inputs, map(listing.get_path, listing.names))
    write_vocabulary = stack.enter_context(
        open_vocabulary_file(path, inputs=inputs, overwrite=outputs.overwrite, parameter="save_vocabulary")
    )

    def save_request(request: DetectionRequest) -> None:
        name = sanitize_file_stem(path.stem)
        write_vocabulary(replace(request.vocabulary, name=name, options=request.options.to_dict()))
        logger.info("Wrote %s", path)

    return save_request


def _open_directories(
    outputs: OutputConfig, listing: ImageListing, stack: ExitStack
) -> list[OutputDirectory | None]:
    """Open and return `outputs.out` and `outputs.draw`. If both are one directory, it is opened once."""
    paths = (outputs.out, outputs.draw)
    directories: dict[Path, OutputDirectory] = {}
    for path in paths:
        if path and path.resolve() not in directories:
            inputs = chain(outputs.inputs, map(listing.get_path, listing.names))
            directories[path.resolve()] = stack.enter_context(
                open_output_directory(path, inputs=inputs, overwrite=outputs.overwrite)
            )
    return [directories[path.resolve()] if path else None for path in paths]


def _hash_settings(request: DetectionRequest, fingerprint: str) -> str:
    """Return the hash of the model, vocabulary and options, which a resumed journal must match."""
    settings = [fingerprint, request.vocabulary.hash, serialize_options(request.options.to_dict())]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]
