"""`python -m benchmarks.studies.reference`: AP on 500 COCO photos at each precision, beside transformers'.

Also scores detections fetched with `Detect`, and counts what reduced decoding keeps of large photos.
"""

import io
import json
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import inputs
from owlbench import Client, Vocabulary
from owlbench_eval import evaluate
from owlbench_server import Detector
from tests.oracles import compute_pycocotools_metrics, count_matched_detections
from tests.samples import fetch_served_results


def compare_with_reference(precision: str, output_directory: Path) -> float:
    runs = json.loads(inputs.COCO_LABELS.with_name("reference.json").read_text())["runs"]
    vocabularies = [
        Vocabulary(
            name=f"{run['vocabulary']}-{run['nms']}", templates=run["templates"], options={"nms": run["nms"]}
        )
        for run in runs
    ]
    report = json.loads(
        evaluate(inputs.COCO_LABELS, vocabularies, precision=precision, out=output_directory).to_json()
    )
    for actual, expected in zip(report["runs"], runs, strict=True):
        print(
            f"{precision} {actual['name']}: AP {actual['metrics']['AP']:.4f}, "
            f"reference {expected['metrics']['AP']}"
        )
    return report["runs"][0]["metrics"]["AP"]


def measure_reduced_decoding(count: int = 30) -> None:
    matched_count = total_count = 0
    with Detector() as detector:
        for jpeg in map(inputs.make_large_jpeg, inputs.list_images(count)):
            # A PIL image is decoded at full resolution.
            expected = detector.detect(Image.open(io.BytesIO(jpeg)), inputs.read_coco_names())
            matched_count += count_matched_detections(
                expected, detector.detect(jpeg, inputs.read_coco_names(), threshold=0)
            )
            total_count += len(expected)
    print(
        f"12 megapixels: reduced decoding keeps {matched_count} of {total_count} detections "
        f"({matched_count / total_count:.1%})"
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        inputs.run_server() as address,
        Client(address) as client,
    ):
        compare_with_reference("float32", Path(directory))
        compare_with_reference("int8", Path(directory))
        evaluated_ap = compare_with_reference("auto", Path(directory))
        rows = fetch_served_results(
            client, inputs.COCO_LABELS, Vocabulary.load(Path(directory, "vocabularies", "photo-0.7.yaml"))
        )
    print(f"served: AP {compute_pycocotools_metrics(inputs.COCO_LABELS, rows)['AP']:.6f}", end=", ")
    print(f"evaluated {evaluated_ap:.6f}")
    measure_reduced_decoding()


if __name__ == "__main__":
    main()
