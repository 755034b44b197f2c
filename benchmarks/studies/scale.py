"""`python -m benchmarks.studies.scale DIR [CASE...]`: time and peak memory of whole commands on large inputs.

The images are links to 500 COCO photos whose regions are cached; each link is hashed, read and decoded
like any other image. Eight are modified on every run, so that the model's load time and memory count.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import inputs
from owlbench import Vocabulary
from owlbench_server.cache_directory import get_cache_directory


def write_dataset(directory: Path, count: int) -> Path:
    coco = json.loads(inputs.COCO_LABELS.read_text())
    (directory / "images").mkdir(parents=True, exist_ok=True)
    images, boxes = [], []
    for copy_index in range(count // 500):
        for image in coco["images"]:
            name = f"{copy_index}-{image['file_name']}"
            if not (directory / "images" / name).exists():
                (directory / "images" / name).symlink_to(
                    inputs.COCO_LABELS.with_name("images") / image["file_name"]
                )
            images.append(image | {"id": image["id"] * 1000 + copy_index, "file_name": name})
        boxes += [
            {key: box[key] for key in ("bbox", "area", "iscrowd", "category_id")}
            | {"image_id": box["image_id"] * 1000 + copy_index}
            for box in coco["annotations"]
        ]
    for image in images[:8]:
        path = directory / "images" / image["file_name"]
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content + os.urandom(8))
    (directory / "instances.json").write_text(json.dumps(coco | {"images": images, "annotations": boxes}))
    return directory / "instances.json"


def measure_command(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen(
        [inputs.EXECUTABLE, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    print(
        f"{label}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss * 1024e-9:.2f} GB, exit {status}",
        flush=True,
    )


def measure_many_vocabularies(directory: Path) -> None:
    flags = []
    for index in range(20):
        Vocabulary(name=f"v{index}", templates=f"photo {index} of a {{}}").save(directory / f"v{index}.yaml")
        flags += ["-v", directory / f"v{index}.yaml"]
    measure_command(
        "5,000 images, 20 vocabularies",
        "evaluate",
        write_dataset(directory / "5000", 5000),
        *flags,
        "--out",
        directory / "out",
    )


def measure_many_classes(directory: Path) -> None:
    labels_path = write_dataset(directory / "5000", 5000)
    content = json.loads(labels_path.read_text())
    coco_classes = {category["name"] for category in content["categories"]}
    extra_classes = [name for name in inputs.read_lvis_names() if name not in coco_classes][
        : 1203 - len(coco_classes)
    ]
    content["categories"] += [{"id": 100 + index, "name": name} for index, name in enumerate(extra_classes)]
    labels_path.write_text(json.dumps(content))
    measure_command("5,000 images, 1,203 classes", "evaluate", labels_path, "--out", directory / "out")


def measure_many_images(directory: Path) -> None:
    Vocabulary(inputs.read_coco_names()).save(directory / "coco.yaml")
    for count in (5000, 50000):
        dataset_directory = directory / str(count)
        measure_command(
            f"evaluate, {count:,} images",
            "evaluate",
            write_dataset(dataset_directory, count),
            "--out",
            directory / "out",
        )
        write_dataset(dataset_directory, count)
        flags = ["-v", directory / "coco.yaml", "--cache", get_cache_directory(), "--format", "coco"]
        measure_command(
            f"detect, {count:,} images",
            "detect",
            dataset_directory / "images",
            *flags,
            "--out",
            dataset_directory / str(time.time()),
        )


if __name__ == "__main__":
    measure_command("filling the cache", "evaluate", inputs.COCO_LABELS)
    for case in sys.argv[2:] or ["vocabularies", "lvis", "growth"]:
        {
            "vocabularies": measure_many_vocabularies,
            "lvis": measure_many_classes,
            "growth": measure_many_images,
        }[case](Path(sys.argv[1]))
