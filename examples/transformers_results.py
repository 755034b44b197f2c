"""Write a COCO results file for a data set from any closed-set detector in transformers.

    python examples/transformers_results.py DATASET --model facebook/detr-resnet-50 --out detr.json
    owlbench evaluate DATASET -v photo --results detr.json

Give both commands the same --split, --limit and --seed.
"""

import argparse
import sys

import numpy as np
import torch
from rich.progress import track
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from owlbench._internal.text import format_list, quote_value
from owlbench.boxes import convert_xyxy_to_xywh
from owlbench.errors import InvalidInputError, OwlbenchError
from owlbench.images import open_image
from owlbench.vocabulary import match_names
from owlbench_eval.datasets import Dataset, Results, fits_frame, load_dataset, to_label_frame, write_results


def map_labels_to_classes(labels: dict[int, str], dataset: Dataset) -> np.ndarray:
    """Return, for each model label id, the index of the data set's class of that name, or -1."""
    label_by_class = match_names(labels.values(), dataset.class_names)
    if not label_by_class:
        raise InvalidInputError(
            f"the data set has none of the model's classes: {format_list(labels.values())}"
        )
    if unmatched_names := [quote_value(name) for name in dataset.class_names if name not in label_by_class]:
        print(
            f"The model has no class for {format_list(unmatched_names, 20)}, so these score 0.",
            file=sys.stderr,
        )
    class_index_by_label = {label: dataset.class_names.index(name) for name, label in label_by_class.items()}
    return np.array(
        [class_index_by_label.get(labels.get(index), -1) for index in range(max(labels) + 1)], np.int32
    )


@torch.inference_mode()
def detect_dataset(model_name: str, dataset: Dataset, device: str) -> Results:
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModelForObjectDetection.from_pretrained(model_name).to(device).eval()
    class_index_by_label = map_labels_to_classes(model.config.id2label, dataset)
    columns = []
    for index in track(range(len(dataset.image_ids)), "Detecting"):
        image, stated_size = open_image(dataset.image_path(index)), dataset.sizes[index]
        if not fits_frame(stated_size, image.header):
            raise InvalidInputError(
                f"{image.name} is not {stated_size[0]} × {stated_size[1]}, as its labels state"
            )
        outputs = model(**processor(images=image.decode_pixels(), return_tensors="pt").to(device))
        # No threshold: AP needs the low scores too.
        (prediction,) = processor.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=[(image.header.height, image.header.width)]
        )
        class_indices = class_index_by_label[prediction["labels"].cpu().numpy()]
        boxes = to_label_frame(prediction["boxes"].cpu().double().numpy(), stated_size, image.header)
        scores = prediction["scores"].cpu().double().numpy()
        is_matched = class_indices >= 0
        columns.append(
            (
                np.full(is_matched.sum(), index, np.int32),
                class_indices[is_matched],
                convert_xyxy_to_xywh(boxes[is_matched]),
                scores[is_matched],
            )
        )
    return Results(*map(np.concatenate, zip(*columns, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a hub name or a directory")
    parser.add_argument("--out", required=True, help="the results file to write")
    parser.add_argument("--images")
    parser.add_argument("--split")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    try:
        dataset = load_dataset(
            args.dataset, images=args.images, split=args.split, limit=args.limit, seed=args.seed
        )
        write_results(args.out, dataset, detect_dataset(args.model, dataset, args.device))
    except OwlbenchError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
