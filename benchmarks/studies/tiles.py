"""`python -m benchmarks.studies.tiles DIR`: AP by tile grid on full-size 3 × 3 mosaics of COCO images."""

import json
import sys
from pathlib import Path

from PIL import Image

from benchmarks import inputs
from owlbench import Vocabulary
from owlbench_cli.report_view import print_report
from owlbench_eval import evaluate

CELL_SIDE = 640


def write_mosaics(directory: Path) -> Path:
    coco = json.loads(inputs.COCO_LABELS.read_text())
    images, offsets_by_image = [], {}
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for mosaic_index in range(len(coco["images"]) // 9):
        mosaic = Image.new("RGB", (3 * CELL_SIDE, 3 * CELL_SIDE), "grey")
        for cell_index, image in enumerate(coco["images"][9 * mosaic_index : 9 * mosaic_index + 9]):
            left, top = cell_index % 3 * CELL_SIDE, cell_index // 3 * CELL_SIDE
            mosaic.paste(Image.open(inputs.COCO_LABELS.with_name("images") / image["file_name"]), (left, top))
            offsets_by_image[image["id"]] = (mosaic_index, left, top)
        mosaic.save(directory / "images" / f"{mosaic_index}.jpg", quality=95)
        images.append({"id": mosaic_index, "file_name": f"{mosaic_index}.jpg"})
    boxes = []
    for box in coco["annotations"]:
        if box["image_id"] in offsets_by_image:
            (mosaic_index, left, top), (x, y, width, height) = offsets_by_image[box["image_id"]], box["bbox"]
            boxes.append(box | {"image_id": mosaic_index, "bbox": [x + left, y + top, width, height]})
    labels_path = directory / "instances.json"
    labels_path.write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": coco["categories"]})
    )
    return labels_path


if __name__ == "__main__":
    grids = [Vocabulary(name=grid, options={"tiles": grid}) for grid in ("1x1", "2x2", "3x3")]
    print_report(evaluate(write_mosaics(Path(sys.argv[1])), grids))
