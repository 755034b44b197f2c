"""The images, prompts and server that benchmarks use."""

import io
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import DATA_DIRECTORY

EXECUTABLE = Path(sys.executable).with_name("owlbench")
COCO_LABELS = DATA_DIRECTORY / "coco-500" / "instances.json"


def list_images(count: int = 500) -> list[Path]:
    """Return the paths of the first `count` COCO JPEGs, each about 640 × 480."""
    return sorted((COCO_LABELS.parent / "images").iterdir())[:count]


def read_coco_names() -> list[str]:
    return [category["name"] for category in json.loads(COCO_LABELS.read_text())["categories"]]


def read_lvis_names() -> list[str]:
    categories = json.loads((DATA_DIRECTORY / "lvis-names" / "lvis_v1_train_cat_info.json").read_text())
    return [category["name"].replace("_", " ") for category in categories]


def make_large_jpeg(path: Path) -> bytes:
    """Return a 12-megapixel baseline JPEG of about 4 MB: `path` upscaled, with Gaussian sensor noise."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.LANCZOS))
    noise = np.random.default_rng(0).normal(0, 6, (3000, 4000, 1)).astype(np.int16)
    buffer = io.BytesIO()
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=93)
    return buffer.getvalue()


@contextmanager
def run_server(*flags: str) -> Iterator[str]:
    """Run `owlbench serve` in a subprocess, and yield its address once it is serving."""
    with subprocess.Popen(
        [EXECUTABLE, "serve", "--port", "0", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = process.stderr or ()
            yield next(match[1] for line in lines if (match := re.search(r"serving on (\S+:\d+)", line)))
        finally:
            process.terminate()
            process.communicate()
