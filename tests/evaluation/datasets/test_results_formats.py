"""Other tools' predictions, and the plausibility check, on three classes in six images."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.studies import plausibility
from owlbench.errors import InvalidInputError
from owlbench_eval import score
from owlbench_eval.datasets import Results, read_results, write_results
from owlbench_eval.datasets.results.selection import validate_labels_fit

WIDTH, HEIGHT = 200, 160
MUTATION_COUNT = 25
CLASS_NAMES = ["dog", "cat", "bird"]
CLASS_IDS = [1, 3, 7]
BOXES = [
    (10, 90, 60, 40),
    (120, 10, 50, 60),
    (60, 50, 40, 30),
    (130, 100, 44, 50),
    (20, 8, 36, 60),
    (80, 110, 30, 30),
]
OBJECTS = [(image, image % 3, box) for image, box in enumerate(BOXES)]
IMAGES = [{"id": i + 1, "file_name": f"val/img_{i}.jpg", "width": WIDTH, "height": HEIGHT} for i in range(6)]
ROWS = [{"image_id": i + 1, "category_id": CLASS_IDS[c], "bbox": box, "score": 0.9} for i, c, box in OBJECTS]
CATEGORIES = [{"id": i, "name": name} for i, name in zip(CLASS_IDS, CLASS_NAMES, strict=True)]
LABELS = {"images": IMAGES, "categories": CATEGORIES, "annotations": ROWS}


def to_corners(x, y, w, h):
    return [x, y, x + w, y + h]


def to_centre(x, y, w, h):
    return [x + w / 2, y + h / 2, w, h]


def to_fractions(values):
    return [value / (WIDTH, HEIGHT)[index % 2] for index, value in enumerate(values)]


def to_polygon(x, y, w, h):
    return [x, y + h / 2, x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h]


def to_keypoints(x, y, w, h, *visibility):
    points = [(x + w * a, y + h * b) for a, b in ((0.2, 0.3), (0.7, 0.4), (0.5, 0.9))]
    return [value for point in points for value in (*to_fractions(point), *visibility)]


def change_rows(key, change):
    return [row | {key: change(row[key])} for row in ROWS]


def make_text_files(convert_box, *suffix):
    return {
        f"run/labels/img_{i}.txt": " ".join(f"{value:g}" for value in (c, *convert_box(*box), *suffix))
        for i, c, box in OBJECTS
    }


def convert_to_yolo(*box):
    return to_fractions(to_centre(*box))


RECORDS = [
    {
        "image": f"img_{i}.jpg",
        "width": WIDTH,
        "height": HEIGHT,
        "detections": [
            {"label": CLASS_NAMES[c].title(), "class_id": 0, "score": 0.9, "box": to_corners(*box)}
        ],
    }
    for i, c, box in OBJECTS
]
DOCUMENT = {  # its ids are the labels', but in another order
    "images": [
        image | {"id": 7 - image["id"], "file_name": f"C:\\x\\IMG_{i}.png"} for i, image in enumerate(IMAGES)
    ],
    "categories": [{"id": CLASS_IDS[2 - c], "name": name} for c, name in enumerate(CLASS_NAMES)],
    "annotations": [
        {"image_id": 6 - i, "category_id": CLASS_IDS[2 - c], "bbox": box, "attributes": {"score": 0.9}}
        for i, c, box in OBJECTS
    ],
}
ULTRALYTICS = [
    {"image_id": f"img_{i}", "category_id": c + 1, "bbox": box, "score": 0.9} for i, c, box in OBJECTS
]
DARKNET = [
    {
        "filename": f"data/img_{i}.jpg",
        "objects": [
            {
                "class_id": c,
                "name": CLASS_NAMES[c],
                "relative_coordinates": dict(
                    zip(("center_x", "center_y", "width", "height"), convert_to_yolo(*box), strict=True)
                ),
                "confidence": 0.9,
            }
        ],
    }
    for i, c, box in OBJECTS
]
FORMATS = {
    "whole-coco": {"run": DOCUMENT},
    "detect-directory": {"run/detections.jsonl": "\r\n".join(map(json.dumps, RECORDS))},
    "detect-json": {"run": {"images": RECORDS, "unreadable": []}},
    "json-lines": {"run": "\n".join(map(json.dumps, ROWS))},
    "class-names": {"run": [row | {"category_id": CLASS_NAMES[i % 3]} for i, row in enumerate(ROWS)]},
    "ultralytics": {"run/predictions.json": ULTRALYTICS},
    "ultralytics-file-names": {
        "run": [row | {"image_id": 0, "file_name": f"{row['image_id']}.jpg"} for row in ULTRALYTICS]
    },
    "rbox": {
        "run": [
            {**row, "bbox": None, "rbox": [x + w / 2, y + h / 2, h, w, np.pi / 2]}
            for row, (x, y, w, h) in zip(ULTRALYTICS, BOXES, strict=True)
        ]
    },
    "darknet": {"run": DARKNET},
    "text": make_text_files(convert_to_yolo, 0.9),
    "text-tracked": make_text_files(convert_to_yolo, 0.9, 12),
    "text-rotated": make_text_files(lambda *box: to_fractions(to_polygon(*box)), 0.9),
    "text-polygon": make_text_files(
        lambda *box: to_fractions([*to_polygon(*box), box[0], box[1] + box[3]]), 0.9
    ),
    "text-pose": make_text_files(lambda *box: convert_to_yolo(*box) + to_keypoints(*box), 0.9),
    "text-pose-visibility": make_text_files(
        lambda *box: convert_to_yolo(*box) + to_keypoints(*box, 0.99), 0.9
    ),
}


@pytest.fixture
def read_run(write_files, load_coco):
    def read_files(files, labels=LABELS, limit=None, **options):
        return read_results(write_files(files) / "run", load_coco(labels, limit=limit), **options)

    return read_files


@pytest.fixture
def score_rows(write_files):
    def score_runs(*runs, labels=LABELS, **options):
        directory = write_files({"labels.json": labels} | {f"{i}.json": run for i, run in enumerate(runs)})
        paths = [directory / f"{i}.json" for i in range(len(runs))]
        return score(directory / "labels.json", paths, resamples=0, **options)

    return score_runs


def assert_is_perfect(results):
    assert (results.images.tolist(), results.classes.tolist()) == ([0, 1, 2, 3, 4, 5], [0, 1, 2, 0, 1, 2])
    np.testing.assert_allclose(results.boxes_xywh, BOXES, atol=1e-3)
    assert results.scores.tolist() == [0.9] * 6


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_detections(read_run, name):
    assert_is_perfect(read_run(FORMATS[name]))


@pytest.mark.parametrize("name", ["whole-coco", "detect-directory", "text"])
def test_named_images_outside_the_limit_are_dropped(read_run, name):
    assert read_run(FORMATS[name], limit=2).images.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_text_files(convert_to_yolo), "save_conf=True"),
        (make_text_files(lambda *box: to_fractions(to_polygon(*box))), "save_conf=True"),
        (make_text_files(lambda *box: convert_to_yolo(*box) + to_keypoints(*box, 0.99)), "save_conf=True"),
        (make_text_files(to_centre, 0.9), "in pixels"),
        ({"run/img_0.txt": "cat 0.9 1 2 3 4"}, "line 1.*expected `class x y"),
        ({"run/comp4_det_test_cat.txt": "1 0.9 1 2 3 4"}, "one file per class"),
        ({"run/detections/photo.json": []}, "such as detections/photo.json"),
        ({"run": [{"image_id": 1, "category_id": 1, "bbox": BOXES[0]}]}, "no `score`"),
        ({"run": [{"image_id": 1, "category_id": 1, "score": 1, "segmentation": {}}]}, "no `bbox`"),
        ({"run/detections.jsonl": ""}, "not valid JSON"),
        ({"run": {"predictions": []}}, "Roboflow"),
        ({"run": [{"data": {}, "predictions": []}]}, "Label Studio"),
        ({"run": {"labels": [], "scores": [], "bboxes": []}}, "mmdetection"),
        ({"run": [{"x_min": 0, "y_min": 0}]}, "supervision"),
        ({"run": [RECORDS[0] | {"width": 100, "height": 80}]}, "100 × 80 against 200 × 160"),
        ({"run": [RECORDS[0] | {"image": "other.jpg"}, RECORDS[1]]}, "lacks: 'other.jpg'"),
    ],
)
def test_unusable_results_are_refused_with_the_cause(read_run, files, message):
    with pytest.raises(InvalidInputError, match=message):
        read_run(files)


def test_a_stem_that_two_images_share_is_refused(read_run):
    labels = LABELS | {"images": [*IMAGES, {"id": 9, "file_name": "train/img_0.jpg"}]}
    with pytest.raises(InvalidInputError, match=r"several images .* 'img_0'"):
        read_run(FORMATS["ultralytics"], labels)


def test_numeric_stems_that_are_also_ids_are_read_as_they_fit(read_run):
    labels = LABELS | {"images": [image | {"file_name": f"00{7 - image['id']}.jpg"} for image in IMAGES]}
    assert_is_perfect(read_run({"run": ROWS}, labels))
    assert_is_perfect(read_run({"run": change_rows("image_id", lambda image_id: 7 - image_id)}, labels))


def test_names_that_are_not_utf8_are_matched(write_files, load_coco):
    dataset = load_coco(LABELS)
    dataset = replace(
        dataset, image_ids=("caf\udce9", *"bcdef"), file_names=("caf\udce9.jpg", *dataset.file_names[1:])
    )
    directory = write_files({"run": [RECORDS[0] | {"image": "caf\udce9.jpg"}, *RECORDS[1:]]})
    write_results(directory / "copy", dataset, read_results(directory / "run", dataset))
    assert_is_perfect(read_results(directory / "copy", dataset))


def test_upright_detections_move_into_the_stored_frame(read_run, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # displayed after a clockwise quarter turn: stored (x, y) is at (HEIGHT - y, x)
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "img_0.jpg", exif=exif)
    detection = {"label": "dog", "score": 0.9, "box": [30, 10, 70, 70]}
    record = {"image": "img_0.jpg", "width": HEIGHT, "height": WIDTH, "detections": [detection]}
    assert read_run({"run": [record]}).boxes_xywh.tolist() == [list(BOXES[0])]


def test_listed_images_decide_the_coverage(score_rows):
    extra = RECORDS[0] | {"image": "train/img_0.jpg"}
    report = score_rows([extra, *(record | {"image": f"val/{record['image']}"} for record in RECORDS)])
    assert report.runs[0].metrics["AP"] == 1
    assert "1 image that the labels lack" in report.notices[0]
    with pytest.raises(InvalidInputError, match=r"lacks val/img_0.jpg.*`only_result_images`"):
        score_rows(RECORDS[1:])
    with pytest.raises(InvalidInputError, match=r"lacks val/img_0\.jpg"):
        score_rows(LABELS | {"images": IMAGES[1:], "annotations": ROWS[1:]})
    report = score_rows([RECORDS[1] | {"detections": []}, *RECORDS[2:]], only_result_images=True)
    assert report.protocol["images"] == 5


@pytest.mark.parametrize(
    ("rows", "option", "value"),
    [
        (change_rows("bbox", lambda box: to_corners(*box)), "box_format", "xyxy"),
        (change_rows("bbox", lambda box: to_centre(*box)), "box_format", "cxcywh"),
        (change_rows("bbox", to_fractions), "box_format", "xywhn"),
        (change_rows("bbox", lambda box: convert_to_yolo(*box)), "box_format", "cxcywhn"),
        (change_rows("bbox", lambda box: to_corners(box[1], box[0], box[3], box[2])), "box_format", "yxyx"),
        (change_rows("category_id", CLASS_IDS.index), "class_ids", "index0"),
        (change_rows("category_id", lambda class_id: class_id + 1), "class_ids", "plus1"),
        (change_rows("category_id", {1: 2, 3: 1, 7: 0}.get), "class_ids", "sorted0"),
        (change_rows("image_id", lambda image_id: image_id - 1), "image_ids", "minus1"),
    ],
)
def test_a_misreading_is_refused_with_the_option_that_corrects_it(read_run, rows, option, value):
    with pytest.raises(InvalidInputError, match=f"likely cause.*give `{option}` {value}(;|$)"):
        read_run({"run": rows})
    assert_is_perfect(read_run({"run": rows}, **{option: value}))


def test_labels_given_as_corners_are_refused_or_reinterpreted(score_rows, load_coco):
    labels = LABELS | {"annotations": change_rows("bbox", lambda box: to_corners(*box))}
    with pytest.raises(InvalidInputError, match=r"labels' boxes are two corners.*`label_box_format` xyxy"):
        score_rows(ROWS, labels=labels)
    assert score_rows(ROWS, labels=labels, label_box_format="xyxy").runs[0].metrics["AP"] == 1
    truth = load_coco(LABELS).truth
    results = Results(truth.images, truth.classes, truth.boxes_xywh, np.ones(6))
    with pytest.raises(InvalidInputError, match="the run 'photo' does not fit"):
        validate_labels_fit(load_coco(labels), results, "photo", "auto")
    shifted = replace(results, images=truth.images + 1).select_rows(np.arange(5))
    assert "image ids are one above" in validate_labels_fit(load_coco(LABELS), shifted, "photo", "auto")[0]


def test_each_file_has_its_own_options_and_the_literal_reading_can_be_forced(score_rows, load_coco, tmp_path):
    corners = change_rows("bbox", lambda box: to_corners(*box))
    report = score_rows(ROWS, corners, corners, box_format=["auto", "xyxy", "xywh"])
    assert [run.metrics["AP75"] for run in report.runs] == [1, 1, 0]
    assert report.protocol["box_format"] == ["auto", "xyxy", "xywh"]
    with pytest.raises(InvalidInputError, match="1 value for 2 results files"):
        score_rows(ROWS, corners, box_format="xyxy")
    with pytest.raises(InvalidInputError, match="must be one of auto, xywh"):
        score_rows(ROWS, box_format="corners")
    assert score(load_coco(LABELS), tmp_path / "0.json", resamples=0).runs[0].metrics["AP"] == 1


@pytest.mark.parametrize(
    ("rows", "notice"),
    [
        (change_rows("bbox", lambda _: [0, 0, 1, 1]), "Almost no detection"),
        (change_rows("category_id", {1: 3, 3: 7, 7: 1}.get), "have another class"),
    ],
)
def test_a_useless_detector_is_scored_with_a_notice(score_rows, rows, notice):
    report = score_rows(rows)
    assert report.runs[0].metrics["AP"] == 0
    assert notice in report.notices[0]


@pytest.mark.parametrize("scene", ["100 images, 1 large object", "200 images, 80 classes"])
def test_simulated_detectors_are_refused_only_when_misread(scene):
    rng = np.random.default_rng(1)
    dataset = plausibility.generate_dataset(rng, *plausibility.SCENES[scene])
    tables = {
        name: plausibility.build_table(dataset, plausibility.simulate_detector(rng, dataset, *skill))
        for name, skill in plausibility.DETECTORS.items()
    }
    assert [name for name, table in tables.items() if plausibility.is_refused(dataset, table)] == []
    for name, apply_fault in plausibility.FAULTS.items():
        assert plausibility.is_refused(*apply_fault(dataset, tables["noisy"]), with_option=True), name


def mutate_value(value, generator):
    """Return a JSON `value` with one nested item replaced or removed."""
    if not isinstance(value, list | tuple | dict) or not value or generator.random() < 0.1:
        return generator.choice(
            [None, True, -1, 10**30, 1e308, "", "nan", "²", "9" * 5_000, "\udce9", [], {}, [0] * 7]
        )
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = generator.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutate_value(copy[key], generator)
    if generator.random() < 0.1:
        del copy[key]
    return copy


def test_mutated_results_are_read_or_refused(write_files, load_coco):
    generator, dataset, read_count = random.Random(0), load_coco(LABELS), 0
    for name, files in FORMATS.items():
        file_name, content = next(iter(files.items()))
        for _ in range(MUTATION_COUNT):
            if isinstance(content, str):
                fields = content.split(" ")
                fields[generator.randrange(len(fields))] = generator.choice(
                    ["", "nan", "inf", "-1", "1e30", "\n"]
                )
                mutated = " ".join(fields)
            else:
                mutated = json.dumps(mutate_value(content, generator))
            with suppress(InvalidInputError):
                results = read_results(write_files({f"{name}/{file_name}": mutated}) / name / "run", dataset)
                assert np.isfinite(results.boxes_xywh).all()
                read_count += 1
    assert read_count > MUTATION_COUNT


@pytest.mark.parametrize(("convert_box", "box_format"), [(to_centre, "cxcywh"), (convert_to_yolo, "cxcywhn")])
def test_misread_results_are_not_blamed_on_yolo_labels(write_files, convert_box, box_format):
    rows = [
        row | {"category_id": row["category_id"] - 1, "bbox": convert_box(*row["bbox"])}
        for row in ULTRALYTICS
    ]
    images = {f"run/images/img_{index}.jpg": (WIDTH, HEIGHT) for index in range(6)}
    directory = write_files(make_text_files(convert_to_yolo) | images | {"run.json": rows})
    with pytest.raises(InvalidInputError, match=f"its boxes are.*give `box_format` {box_format};"):
        score(directory / "run", directory / "run.json")


def test_an_id_offset_is_suggested_even_if_no_box_matches(read_run):
    rows = [row | {"image_id": row["image_id"] - 1, "bbox": [0, 0, 1, 1]} for row in ROWS]
    with pytest.raises(InvalidInputError, match=r"one below the labels' ids, give `image_ids` minus1"):
        read_run({"run": rows})


def test_equal_file_names_are_matched_below_a_longer_path(read_run):
    names = ["1.jpg", "x/1.jpg", "y/1.jpg", "x/y/1.jpg", "a.jpg", "A.jpg"]
    images = [image | {"file_name": name} for image, name in zip(IMAGES, names, strict=True)]
    records = [record | {"image": f"photos/{name}"} for record, name in zip(RECORDS, names, strict=True)]
    assert_is_perfect(read_run({"run": records}, LABELS | {"images": images}))
