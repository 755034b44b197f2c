"""LVIS's protocol, with the `lvis` package as the oracle."""

import csv
import io
import json

import numpy as np
import pytest
from lvis import LVISEval, LVISResults
from numpy.testing import assert_allclose

from owlbench import Vocabulary
from owlbench_cli.report_view import print_report
from owlbench_eval import Report, score
from owlbench_eval.datasets import load_dataset, read_results
from owlbench_eval.datasets.model import concatenate_federated_labels
from owlbench_eval.detection_limits import DetectionLimits, fit_limits
from owlbench_eval.metrics import match, summarize
from owlbench_eval.report import AnalysisOptions, Run, build_report
from owlbench_eval.statistics import count_support
from tests.evaluation.metrics.scenes import make_dataset, make_random_scene


def make_document(image_lists, boxes, frequencies):
    """Return LVIS labels from each image's (negative, not exhaustive) ids and (image, class, xywh) boxes."""
    return {
        "images": [
            {
                "id": index,
                "coco_url": f"http://example.com/val2017/{index}.jpg",
                "neg_category_ids": negative_ids,
                "not_exhaustive_category_ids": not_exhaustive_ids,
            }
            for index, (negative_ids, not_exhaustive_ids) in enumerate(image_lists)
        ],
        "categories": [
            {"id": index, "name": f"class {index}", "frequency": frequency}
            for index, frequency in enumerate(frequencies)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            for number, (image, label, box) in enumerate(boxes, 1)
        ],
    }


def write_scene(directory, document, detections):
    """Write the labels and the (image, class, xywh, score) `detections`, and return both paths."""
    keys = ("image_id", "category_id", "bbox", "score")
    (directory / "labels.json").write_text(json.dumps(document))
    (directory / "run.json").write_text(json.dumps([dict(zip(keys, row, strict=True)) for row in detections]))
    return directory / "labels.json", directory / "run.json"


def write_random_scene(directory, seed, detection_count=300):
    rng, image_count = np.random.default_rng(seed), 3 + seed % 5
    dataset, results = make_random_scene(seed, images=image_count, classes=7, detections=detection_count)
    truth = dataset.truth
    # The two lists overlap each other and the classes with boxes.
    image_lists = [
        [np.flatnonzero(rng.random(7) < 0.3).tolist() for _ in range(2)] for _ in range(image_count)
    ]
    boxes = zip(truth.images.tolist(), truth.classes.tolist(), truth.boxes_xywh.tolist(), strict=True)
    document = make_document(image_lists, boxes, rng.choice(list("rcf"), 7).tolist())
    for row, area, is_crowd in zip(document["annotations"], truth.areas, truth.crowd, strict=True):
        row |= {"area": area, "iscrowd": int(is_crowd), "ignore": int(rng.random() < 0.15)}
    return write_scene(
        directory, document, zip(*(each.tolist() for each in vars(results).values()), strict=True)
    )


@pytest.fixture
def assert_equals_lvis(monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)  # lvis 0.5.3 uses this removed alias

    def assert_equal(metrics, labels, results, limit=300, **parameters):
        evaluation = LVISEval(str(labels), LVISResults(str(labels), str(results), limit), "bbox")
        vars(evaluation.params).update(parameters)
        evaluation.run()
        expected = {
            name.replace("AR@300", "AR100").removesuffix("@300"): None if value == -1 else value
            for name, value in evaluation.results.items()
        }
        assert len(expected) == 13
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-9)

    return assert_equal


def compute_metrics(dataset, results_path, limit=None):
    return summarize(match(dataset, read_results(results_path, dataset), limit)).metrics


@pytest.mark.parametrize(
    ("seed", "detection_count", "limit"),
    [*((seed, 300, None) for seed in range(8)), (0, 1400, None), (5, 1400, None), (1, 300, 20)],
)
def test_metrics_equal_the_lvis_package(tmp_path, assert_equals_lvis, seed, detection_count, limit):
    labels, results = write_random_scene(tmp_path, seed, detection_count)
    metrics = compute_metrics(load_dataset(labels, need_images=False), results, limit)
    assert_equals_lvis(metrics, labels, results, limit or 300)


def test_a_subset_equals_the_lvis_package_on_its_ids(tmp_path, assert_equals_lvis):
    labels, results = write_random_scene(tmp_path, 4)
    dataset = load_dataset(labels, need_images=False, limit=4, classes=["class 5", "class 1", "class 2"])
    metrics = compute_metrics(dataset, results)
    assert_equals_lvis(metrics, labels, results, img_ids=list(dataset.image_ids), cat_ids=[1, 2, 5])


@pytest.mark.parametrize("limit", [None, 20])
def test_excluded_classes_count_towards_the_limit(tmp_path, assert_equals_lvis, limit):
    labels, results = write_random_scene(tmp_path, 0, 1400)
    report = score(labels, results, classes=["class 1", "class 2"], max_detections=limit, resamples=0)
    assert_equals_lvis(report.runs[0].metrics, labels, results, limit or 300, cat_ids=[1, 2])


def test_a_resample_equals_the_lvis_package_on_repeated_images(tmp_path, assert_equals_lvis):
    labels, results = write_random_scene(tmp_path, 1)
    dataset, weights = load_dataset(labels, need_images=False), [2, 0, 1, 3]
    document, sources = json.loads(labels.read_text()), np.arange(4).repeat(weights)

    def repeat_rows(rows, key):
        return [row | {key: i} for i, source in enumerate(sources) for row in rows if row[key] == source]

    document["images"] = repeat_rows(document["images"], "id")
    annotations = repeat_rows(document["annotations"], "image_id")
    document["annotations"] = [row | {"id": number} for number, row in enumerate(annotations, 1)]
    # Copies of tied detections would rank by image, and not next to each other.
    rows = json.loads(results.read_text())
    rows = [row | {"score": row["score"] + index * 1e-6} for index, row in enumerate(rows)]
    results.write_text(json.dumps(rows))
    metrics = summarize(match(dataset, read_results(results, dataset)), weights).metrics
    labels.write_text(json.dumps(document))
    results.write_text(json.dumps(repeat_rows(rows, "image_id")))
    assert_equals_lvis(metrics, labels, results)


BOX, DISTANT_BOX = [0, 0, 50, 50], [200, 200, 50, 50]


@pytest.fixture
def scene(tmp_path):
    """Return a scene with two objects of class 0 and one of class 1, all found, and one false detection."""
    document = make_document(
        [([], []), ([], [0]), ([0], []), ([], [])], [(0, 0, BOX), (1, 0, BOX), (3, 1, BOX)], "rf"
    )
    detections = [(0, 0, BOX, 0.5), (1, 0, BOX, 0.5), (3, 1, BOX, 0.5)]
    detections += [
        (1, 0, DISTANT_BOX, 0.9),  # not exhaustive: ignored
        (1, 0, BOX, 0.4),  # a duplicate there: ignored
        (2, 0, BOX, 0.8),  # verified absent: false
        (3, 0, BOX, 0.9),  # unverified, on an object of another class: ignored
    ]
    return write_scene(tmp_path, document, detections)


def test_rates_errors_confusions_and_pictures_count_only_the_verified_false_detection(scene):
    report = score(*scene, resamples=0)
    [run] = report.runs
    assert [run.metrics[name] for name in ("APr", "APc", "APf")] == pytest.approx([2 / 3, None, 1])
    assert (run.precision, run.recall, run.VOC_AP) == pytest.approx((3 / 4, 1, 5 / 6))
    assert [entry.best_F1 for entry in run.classes] == pytest.approx([4 / 5, 1])
    assert {error.kind: error.count for error in run.errors if error.count} == {"background": 1}
    assert sum(error.cost for error in run.errors) == pytest.approx(1 / 6)
    cells = {(cell.labelled, cell.detected): cell.count for cell in run.confusions}
    assert cells == {("class 0", "class 0"): 2, ("class 1", "class 1"): 1, (None, "class 0"): 1}
    assert [(each.file_name, each.panels[0].false) for each in report.examples] == [("val2017/2.jpg", 1)]


def test_the_support_of_a_frequency_counts_only_its_classes(scene):
    dataset = load_dataset(scene[0], need_images=False)
    support = count_support(match(dataset, read_results(scene[1], dataset)))
    assert support.cluster_counts[6:].tolist() == [[2, 0], [0, 0], [0, 1]]


def test_a_frequency_has_the_interval_and_difference_of_its_classes_alone(tmp_path):
    labels, results = write_random_scene(tmp_path, 4)
    dataset = load_dataset(labels, need_images=False)
    detections = read_results(results, dataset)
    runs = [Run("all", detections), Run("half", detections.select_rows(np.arange(100)))]
    report = build_report(dataset, runs, AnalysisOptions(resamples=100))
    names = [entry.name for entry in report.runs[0].classes if entry.frequency == "c"]
    subset = dataset.select_classes(names)
    indices = np.array([names.index(name) if name in names else -1 for name in dataset.class_names], np.int32)
    subset_runs = []
    for run in runs:
        selected = run.results.select_rows(np.flatnonzero(indices[run.results.classes] >= 0))
        selected.classes[:] = indices[selected.classes]
        subset_runs.append(Run(run.name, selected))
    expected = build_report(subset, subset_runs, AnalysisOptions(resamples=100))
    for actual_entry, expected_entry in (
        (report.runs[0].intervals["APc"], expected.runs[0].intervals["AP"]),
        (report.comparisons[0].APc, expected.comparisons[0].AP),
    ):
        assert_allclose(list(vars(actual_entry).values()), list(vars(expected_entry).values()), atol=1e-12)


def test_every_output_names_the_protocol_and_has_its_metrics(scene, tmp_path, capsys):
    (tmp_path / "copy.json").write_bytes(scene[1].read_bytes())
    report = score(*scene, tmp_path / "copy.json", resamples=100, out=tmp_path / "out")
    assert Report.load(tmp_path / "out").comparisons[0].APr.delta == 0
    assert (report.protocol["scoring"], report.protocol["max_detections"]) == ("LVIS", 300)
    print_report(report)
    files = report.render_files()
    for text in capsys.readouterr().out, files["report.html"]:
        assert "LVIS protocol. Scored on up to 300 detections per image." in text
        assert all(word in text for word in ("APr", "66.7", "AR300"))
        assert "AR10" not in text
    row = next(csv.DictReader(io.StringIO(files["runs.csv"])))
    assert (row["scoring"], row["APc"], float(row["APf"])) == ("LVIS", "", 1)
    assert [row["frequency"] for row in csv.DictReader(io.StringIO(files["classes.csv"]))] == list("rfrf")
    assert "AP$_r$ & AP$_c$ & AP$_f$" in files["runs.tex"]
    assert "66.7 & -- & 100.0" in files["runs.tex"]
    assert "LVIS protocol" in files["runs.tex"]


def test_the_limit_stays_300_with_a_notice_and_top_k_follows_it(tmp_path):
    boxes = [(0, 0, [20 * index, 0, 10, 10]) for index in range(400)]
    labels, results = write_scene(
        tmp_path, make_document([([], [])], boxes, "f"), [(*row, 0.5) for row in boxes]
    )
    dataset = load_dataset(labels, need_images=False)
    assert fit_limits(dataset) == DetectionLimits(300, 300, 300)
    assert fit_limits(dataset, max_detections=500) == DetectionLimits(500, 500, 500)
    assert fit_limits(dataset, tuning=True).top_k == 800
    run = Run("a", read_results(results, dataset), Vocabulary("a").resolve(dataset.class_names, top_k=100))
    report = build_report(dataset, [run], AnalysisOptions(resamples=0))
    assert report.runs[0].recall == 300 / 400
    limit_notice, top_k_notice = report.notices
    assert "100 of 400 count as missed" in limit_notice
    assert "--top-k 300" in top_k_notice


def test_a_new_class_is_unverified_and_a_merged_coco_data_set_is_exhaustive(scene):
    dataset = load_dataset(scene[0], need_images=False).select_classes(["new", "class 0"])
    merged = concatenate_federated_labels([make_dataset([], 1, dataset.class_names), dataset])
    assert merged.exhaustive.tolist() == [[1, 1], [0, 1], [0, 0], [0, 1], [0, 0]]
    assert merged.frequencies.tolist() == ["", "r"]


def test_incomplete_lvis_fields_are_counted_in_notices(tmp_path):
    document = make_document([([0, 77], []), (None, [])], [(0, 1, BOX)], ["r", None])
    dataset = load_dataset(write_scene(tmp_path, document, [])[0], need_images=False)
    assert dataset.get_exhaustive_mask().tolist() == [[True, True], [False, False]]
    for notice, text in zip(dataset.notices, ["1 id", "1 image without", "1 class whose"], strict=True):
        assert text in notice
    document = make_document([(None, None)], [(0, 0, BOX)], "r")
    dataset = load_dataset(write_scene(tmp_path, document, [])[0], need_images=False)
    assert dataset.protocol.name == "COCO"
    assert "scored by the COCO protocol" in dataset.notices[0]
