"""Conversion of a checkpoint's towers to OpenVINO. It runs in a subprocess, whose exit frees the memory."""

import sys
from pathlib import Path

import openvino as ov
import torch

from owlbench.errors import InvalidInputError
from owlbench.images import open_image
from owlbench.options import WHOLE_FRAME
from owlbench_server import SAMPLES
from owlbench_server.backends.openvino_int8 import quantise_model
from owlbench_server.models.checkpoint import read_checkpoint
from owlbench_server.models.files import find_model_files
from owlbench_server.models.towers import load_towers
from owlbench_server.preprocessing.views import make_blank_view, make_views


def export_towers(model: Path, precision: str, output_directory: Path) -> None:
    """Write both towers in OpenVINO's format, and the tokenizer, to `output_directory`."""
    checkpoint = read_checkpoint(find_model_files(model))
    image_tower, text_tower, tokenizer_json = load_towers(
        checkpoint, "float32" if precision == "int8" else precision
    )
    pixels = torch.from_numpy(make_blank_view(checkpoint, precision))[None]
    image_model = _convert_tower(image_tower, pixels, dynamic=False)
    if precision == "int8":
        photos = (open_image(path) for path in sorted(SAMPLES.glob("images/*.jpg")))
        quantise_model(
            image_model, (make_views(photo, WHOLE_FRAME, checkpoint, precision).pixels[0] for photo in photos)
        )
    ov.save_model(image_model, output_directory / "image.xml", compress_to_fp16=False)
    text_model = _convert_tower(text_tower, torch.arange(8).reshape(2, 4), dynamic=True)
    ov.save_model(text_model, output_directory / "text.xml", compress_to_fp16=False)
    (output_directory / "tokenizer.json").write_bytes(tokenizer_json.encode())


@torch.no_grad()
def _convert_tower(tower: torch.nn.Module, example: torch.Tensor, *, dynamic: bool) -> ov.Model:
    """Return `tower` for inputs of `example`'s shape or, if `dynamic`, of any size along every axis."""
    axes = [torch.export.Dim.DYNAMIC if dynamic else torch.export.Dim.STATIC] * example.ndim
    program = torch.export.export(tower, (example,), dynamic_shapes=[axes])
    # Without `input`, OpenVINO makes every axis dynamic, and the tower runs slower.
    return ov.convert_model(
        program, input=[ov.PartialShape([-1] * example.ndim if dynamic else example.shape)]
    )


if __name__ == "__main__":
    try:
        export_towers(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    except InvalidInputError as error:
        print(error)
        sys.exit(2)
