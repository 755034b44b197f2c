"""`owlbench demo`."""

import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from owlbench.errors import InvalidInputError
from owlbench_cli.commands.detect import print_detections
from owlbench_cli.console import print_text, show_progress
from owlbench_cli.options import MODEL_FLAGS, OVERWRITE_FLAG, add_flags
from owlbench_cli.report_view import print_report
from owlbench_server import SAMPLES

_PROMPTS_BY_IMAGE = {
    "coffee.jpg": ["cup", "saucer", "spoon"],
    "astronaut.jpg": ["person", "helmet", "flag", "rocket"],
}


@add_flags(OVERWRITE_FLAG, MODEL_FLAGS)
def run_command(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("owlbench-demo"),
    **options: Any,
) -> None:
    """Take a tour: serve, detect and compare vocabularies on ten photos."""
    from owlbench import Client, Vocabulary, draw
    from owlbench_eval import evaluate
    from owlbench_eval.outputs import open_output_directory
    from owlbench_eval.report.directory import open_report_directory
    from owlbench_labelling.annotated_images import save_annotated_image, validate_annotated_images
    from owlbench_server import Detector
    from owlbench_server.rpc import serving

    overwrite, data_directory = options.pop("overwrite", False), out / "data"
    vocabulary_path = data_directory / "descriptive.yaml"
    vocabulary = Vocabulary.load(
        vocabulary_path if vocabulary_path.exists() else SAMPLES / vocabulary_path.name
    )
    with open_report_directory(out, run_names=["photo", "bare", vocabulary.name], overwrite=overwrite):
        pass  # validates step 3's files before any work
    with ExitStack() as stack:
        output = stack.enter_context(open_output_directory(out, overwrite=overwrite))
        validate_annotated_images(output, (f"pictures/{name}" for name in _PROMPTS_BY_IMAGE))
        _copy_samples(data_directory)
        detector = stack.enter_context(Detector(**options))
        address = stack.enter_context(serving(detector))
        client = stack.enter_context(Client(address, tls=False))
        info = client.info
        print_text(
            f"1. Serving {info.model} on {address} ({info.backend} on {info.device}, {info.precision})",
            "bold",
        )
        print_text("\n2. Detecting over gRPC", "bold")
        for name, prompts in _PROMPTS_BY_IMAGE.items():
            image_path, annotated_path = data_directory / "images" / name, out / "pictures" / name
            detections = client.detect(image_path, prompts, threshold=0.2)
            save_annotated_image(output, f"pictures/{name}", draw(image_path, detections))
            print_text(f"\n{name}: {', '.join(prompts)} (drawn in {annotated_path})")
            print_detections(detections.to_dict()["detections"])
    print_text("\n3. Comparing three vocabularies on the demo's model-labelled photos\n", "bold")
    report = evaluate(
        data_directory / "instances.json",
        ["photo", "bare", vocabulary_path],
        out=out,
        overwrite=overwrite,
        progress=show_progress,
        **options,
    )
    print_report(report)
    print_text(f"\nThe full report is {out / 'report.html'}")
    print_text("So few images are a tour, not a benchmark. For meaningful metrics, run this on COCO:\n")
    vocabulary_flags = f"-v photo -v bare -v {shlex.quote(str(vocabulary_path))}"
    print_text(f"  owlbench evaluate coco-val2017 --limit 500 {vocabulary_flags} --out owlbench-coco", "bold")


def _copy_samples(directory: Path) -> None:
    """Copy the sample data set into `directory`, keeping existing files: users edit the vocabulary."""
    from owlbench._internal.files import write_atomic

    if (directory / "instances.json").exists() and not (directory / "CREDITS.md").exists():
        raise InvalidInputError(f"{directory} holds another data set; choose another --out")
    for source in sorted(SAMPLES.rglob("*.*")):
        destination = directory / source.relative_to(SAMPLES)
        if not os.path.lexists(destination):
            write_atomic(destination, source.read_bytes())
