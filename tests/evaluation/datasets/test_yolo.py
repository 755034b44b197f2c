import numpy as np
import pytest
from PIL import ExifTags, Image

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import ImagesNotFoundError, load_dataset
from owlbench_eval.datasets.formats.yolo import write_yolo

LINE = "1 0.5 0.5 0.25 0.5\n"
BOX = ("no", 75, 25, 50, 50)
NAMES = "names: [cat, no]\n"
BASE_FILES = {
    "data.yaml": NAMES + "train: images\nval: images\n",
    "images/a.jpg": (200, 100),
    "labels/a.txt": LINE,
}


@pytest.mark.parametrize(
    ("description", "images", "labels"),
    [
        (
            {"data.yaml": NAMES + "path: ../gone\ntrain: images/train\nval: images/val"},
            "images/val",
            "labels/val",
        ),
        (
            {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images"},
            "valid/images",
            "valid/labels",
        ),
        ({"data.yaml": NAMES + "val: C:\\sets\\x\\valid\\images"}, "valid/images", "valid/labels"),
        ({"pets.yml": "names: {1: no, 0: cat}\npath: sets\nval: [images]"}, "sets/images", "sets/labels"),
        (
            {"data.yaml": NAMES + "val: val.txt", "val.txt": "./images/v/a.jpg\r\n\r\n./images/v/b.PNG"},
            "images/v",
            "labels/v",
        ),
        (
            {
                "obj.data": "classes = 2\nvalid = data/v.txt\nnames = data/obj.names\nbackup = backup/",
                "obj.names": "\ufeffcat\r\nno \r\n\r\n",
                "v.txt": "data\\obj\\a.jpg\ndata\\obj\\b.png\n",
            },
            "obj",
            "obj",
        ),
        ({"data.yaml": NAMES + "path: /content/x/pets\nval: images"}, "pets/images", "pets/labels"),
        ({"data.yaml": NAMES + "path: D:\\x\\a\\b\\\nval: images"}, "a/b/images", "a/b/labels"),
        (
            {"data.yaml": NAMES + "path: pets\nval: images"},
            "../datasets/pets/images",
            "../datasets/pets/labels",
        ),
        (
            {
                "data.yaml": NAMES + "Validation: Validation.txt",
                "Validation.txt": "data/images/V/a.jpg\ndata/images/V/b.PNG",
            },
            "images/V",
            "labels/V",
        ),
        ({"data.yaml": "nc: 2\nval: images", "classes.txt": "cat\nno"}, "images", "labels"),
        ({"val/_darknet.labels": "cat\nno"}, "val", "val"),
        ({"val/labels.txt": "cat\nno"}, "val", "val"),
        (
            {
                "classes.txt": "no\ncat",
                "notes.json": {"categories": [{"id": "1", "name": "no"}, {"id": 0, "name": "cat"}]},
            },
            "images/val",
            "labels/val",
        ),
        ({"classes.txt": "cat\nno"}, "images/val", "labels/val"),
        ({"val/classes.txt": "cat\nno"}, "val", "val"),
        ({"val/labels/classes.txt": "cat\nno"}, "val/images", "val/labels"),
    ],
)
def test_conventional_layouts_are_read_including_unlabelled_images(
    write_files, list_boxes, description, images, labels
):
    files = {f"{images}/a.jpg": (200, 100), f"{images}/b.PNG": (8, 9), f"{labels}/a.txt": LINE}
    root = write_files({f"set/{name}": content for name, content in (description | files).items()})
    dataset = load_dataset(root / "set", split="val")
    assert (dataset.image_ids, dataset.class_ids) == (("a", "b"), (0, 1))
    assert dataset.sizes.tolist() == [[200, 100], [8, 9]]
    assert list_boxes(dataset) == [("a.jpg", *BOX)]


def test_split_directory_uses_class_names_from_its_parent(write_files, list_boxes):
    root = write_files({"data.yaml": NAMES, "test/images/a.jpg": (200, 100), "test/labels/a.txt": LINE})
    assert list_boxes(load_dataset(root / "test")) == [("a.jpg", *BOX)]


def test_symlinked_images_in_nested_directories_are_one_split(write_files, list_boxes):
    root = write_files(
        {"out/data.yaml": BASE_FILES["data.yaml"], "x.jpg": (200, 100), "out/labels/s/images/a.b.txt": LINE}
    )
    (root / "out/images/s/images").mkdir(parents=True)
    (root / "out/images/s/images/a.b.jpg").symlink_to(root / "x.jpg")
    (root / "out/images/s/loop").symlink_to(root / "out/images")
    dataset = load_dataset(root / "out")
    assert dataset.image_ids == ("s/images/a.b",)
    assert list_boxes(dataset) == [("s/images/a.b.jpg", *BOX)]


def test_images_parameter_overrides_the_image_directory(write_files, list_boxes):
    root = write_files({"set/classes.txt": "cat\nno", "set/labels/a.txt": LINE, "photos/a.jpg": (200, 100)})
    with pytest.raises(ImagesNotFoundError, match="`images`"):
        load_dataset(root / "set")
    assert list_boxes(load_dataset(root / "set", images=root / "photos")) == [("a.jpg", *BOX)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\r\n 1.0\t0.5  5e-1 .25 0.5 \r\n\r\n",
        "1 0.5 0.5 0.25 0.5 0.93",
        "1 0.5 0.5 0.25 0.5 17",
        "1 0.375 0.25 0.625 0.3 0.5 0.75",
        "1 0.375 0.25 0.625 0.3 0.5 0.75 0.93",
    ],
    ids=["windows", "confidence", "track-id", "polygon", "polygon-confidence"],
)
def test_line_variants_give_the_same_box(write_files, list_boxes, text):
    assert list_boxes(load_dataset(write_files(BASE_FILES | {"labels/a.txt": text}))) == [("a.jpg", *BOX)]


def test_keypoints_are_not_parsed_as_a_polygon(write_files, list_boxes):
    pose = {"data.yaml": NAMES + "kpt_shape: [1, 3]", "labels/a.txt": "1 0.5 0.5 0.25 0.5 0.1 0.1 2"}
    assert list_boxes(load_dataset(write_files(BASE_FILES | pose))) == [("a.jpg", *BOX)]


def make_rows(shape, seed):
    """Return 20 label rows of `shape`, and their xywh boxes in a 200 × 100 image."""
    random = np.random.default_rng(seed)
    rows, boxes = [], []
    for _ in range(20):
        # Small objects at the centre, where a polygon's first four numbers also form a box around the rest.
        centre, size = random.uniform(0.4, 0.6, 2), random.uniform(0.04, 0.12, 2)
        points = centre + size * random.uniform(-0.5, 0.5, (6, 2))
        if shape in ("rotated", "hexagon"):
            angles = random.uniform(0, 7) + np.linspace(0, 2 * np.pi, 4 if shape == "rotated" else 6, False)
            points = centre + size * np.column_stack([np.cos(angles), np.sin(angles)])
        if shape in ("rotated", "hexagon", "polygon"):
            points = points[: random.integers(3, 7)] if shape == "polygon" else points
            rows.append(points.ravel())
            boxes.append([*points.min(axis=0), *np.ptp(points, axis=0)])
            continue
        points[-1] = 0  # not labelled
        flags = {"visibility": [2, 2, 1, 2, 2, 0], "confidence": random.random(6)}.get(shape)
        points = points if flags is None else np.column_stack([points, flags])
        rows.append([*centre, *size, *(points[:1] if shape == "one-keypoint" else points).ravel()])
        boxes.append([*(centre - size / 2), *size])
    return "\n".join(" ".join(map(str, [1, *row])) for row in rows), np.multiply(boxes, [200, 100, 200, 100])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "shape", ["rotated", "hexagon", "polygon", "keypoints", "one-keypoint", "visibility", "confidence"]
)
def test_polygons_and_keypoints_are_distinguished_without_kpt_shape(write_files, shape, seed):
    text, expected = make_rows(shape, seed)
    dataset = load_dataset(write_files(BASE_FILES | {"labels/a.txt": text}))
    np.testing.assert_allclose(dataset.truth.boxes_xywh, expected, atol=1e-9)
    assert dataset.notices[0].startswith("Read 20 ")


@pytest.mark.parametrize(("task", "box"), [("segment", (100, 50, 20, 10)), ("pose", (40, 25, 120, 50))])
def test_task_decides_ambiguous_rows(write_files, list_boxes, task, box):
    files = {"data.yaml": f"{NAMES}task: {task}", "labels/a.txt": "1 .5 .5 .6 .5 .55 .55 .6 .6 .5 .6"}
    assert list_boxes(load_dataset(write_files(BASE_FILES | files))) == [("a.jpg", "no", *box)]


@pytest.mark.parametrize("split", ["images", "v.txt"])
@pytest.mark.parametrize("name", ["a b.jpg", "A B.PNG", "a b.txt", "a b.xml", "a b ", "0fa3c9d1-a%20b"])
def test_misnamed_label_file_is_read_with_a_notice(write_files, list_boxes, split, name):
    files = {"data.yaml": f"{NAMES}val: {split}", "v.txt": "images/a b.jpg", "images/a b.jpg": (200, 100)}
    dataset = load_dataset(write_files(files | {f"labels/{name}.txt": LINE}))
    assert list_boxes(dataset) == [("a b.jpg", *BOX)]
    assert dataset.notices == (f"Read 1 misnamed label file: '{name}.txt' for 'a b.jpg'.",)


def test_label_files_of_other_images_are_neither_orphans_nor_reused(write_files, list_boxes):
    files = {
        "data.yaml": NAMES + "val: v.txt",
        "v.txt": "images/b.png\nimages/b.png.jpg",
        "labels/b.png.txt": LINE,
    }
    images = dict.fromkeys(["images/b.png", "images/b.png.jpg"], (200, 100))
    dataset = load_dataset(write_files(BASE_FILES | files | images))
    assert list_boxes(dataset) == [("b.png.jpg", *BOX)]
    assert dataset.notices[0].startswith("No label file for 1 of 2 images")


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({}, ("unnamed_0", "unnamed_1")),
        (
            {"pets.yaml": "nc: 3\nval: images", "model.yaml": "nc: 80"},
            ("unnamed_0", "unnamed_1", "unnamed_2"),
        ),
        ({"obj.data": "classes = 3"}, ("unnamed_0", "unnamed_1", "unnamed_2")),
        ({"data.yaml": "names:\n  0: cat\n  1:"}, ("cat", "unnamed_1")),
    ],
)
def test_classes_without_names_are_named_by_id(write_files, config, names):
    dataset = load_dataset(write_files(config | {"images/a.jpg": (200, 100), "labels/a.txt": LINE}))
    assert (dataset.class_names, dataset.truth.classes.tolist()) == (names, [1])
    assert "without a name" in dataset.notices[0]


def test_image_list_does_not_search_subdirectories_for_orphans(write_files):
    files = {"data.yaml": NAMES + "val: v.txt", "v.txt": "images/a.jpg\nimages/b.jpg", "images/b.jpg": (8, 8)}
    assert load_dataset(write_files(BASE_FILES | files | {"labels/old/c.txt": LINE})).image_ids == ("a", "b")


def test_coordinates_are_relative_to_the_upright_image(write_files, list_boxes):
    root, exif = write_files(BASE_FILES), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 200)).save(root / "images/a.jpg", exif=exif)
    assert list_boxes(load_dataset(root)) == [("a.jpg", *BOX)]


def test_digest_depends_on_the_label_content(write_files):
    digests = [
        load_dataset(write_files(BASE_FILES | {"labels/a.txt": text})).digest
        for text in (LINE, LINE * 2, LINE)
    ]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels/a.txt": LINE + "2 0.5 0.5 0.1 0.1"}, r"a\.txt, line 2.*class 2 has no name"),
        ({"labels/a.txt": "1 100 50 50 50"}, "fractions"),
        ({"labels/a.txt": "1 0.5 nan 0.1 0.1"}, "fractions"),
        ({"labels/a.txt": "1 0.5 0.5 -0.1 0.1"}, "negative size"),
        ({"labels/a.txt": "1 0,5 0,5 0,1 0,1"}, "numbers like 0.25"),
        ({"labels/a.txt": "1 0.5 0.5 0.1 0.1 -0.7"}, "angle"),
        ({"labels/a.txt": "nan 0.5 0.5 0.1 0.1"}, "class nan has no name"),
        ({"labels/a.txt": "1 .5 .5 .6 .5 .3 .7"}, "`task: segment` or `task: pose`"),
        ({"data.yaml": NAMES + '"\\ud800": x'}, "invalid Unicode"),
        ({"data.yaml": r'names: ["\ud800", no]'}, "invalid Unicode"),
        ({"data.yaml": 'names: "\\0"'}, "not a valid path"),
        ({"data.yaml": NAMES + "val: v.txt", "v.txt": "\0/images/a.jpg"}, "not a valid path"),
        ({"data.yaml": "nc: 10000000000"}, "nc"),
        (
            {
                "data.yaml": NAMES + "val: v.txt",
                "v.txt": "images/b.jpg\nimages/a.jpg",
                "images/b.jpg": (8, 8),
                "labels/b_1.txt": LINE,
            },
            r"missing: b_1\.txt",
        ),
        ({"labels/a.txt": "1 0.5 0.5"}, "class x y width height"),
        ({"labels/gone.txt": LINE}, r"missing: gone\.txt"),
        ({"images/b.jpg": b"not a photo"}, r"b\.jpg"),
        ({"data.yaml": NAMES + "nc: 3"}, "nc: 3"),
        ({"data.yaml": NAMES + "train: images\nval: val/images"}, "`split`"),
        ({"data.yaml": NAMES + "val: other", "other/a.jpg": (8, 8)}, "no label files"),
        ({"data.yaml": NAMES + "val: v.txt", "v.txt": "images/a.jpg\nimages/gone.jpg"}, r"gone\.jpg"),
    ],
)
def test_invalid_dataset_error_names_the_cause(write_files, change, message):
    with pytest.raises(InvalidInputError, match=message):
        load_dataset(write_files(BASE_FILES | change))


def test_written_labels_round_trip(write_files, list_boxes):
    root = write_files({"images/a.jpg": (200, 100)})
    write_yolo(root, ["cat", "no"], [("a", 200, 100, [(1, [75, 25, 125, 75])])])
    assert (root / "labels/a.txt").read_text() == "1 0.500000 0.500000 0.250000 0.500000\n"
    assert list_boxes(load_dataset(root)) == [("a.jpg", *BOX)]


def format_rows(rows):
    return "\n".join(" ".join(map(str, [1, *row])) for row in rows)


@pytest.mark.parametrize("counts", [[1], [2], [4], [6], [3, 6]])
def test_keypoints_of_a_box_whose_size_is_near_its_centre_are_recognised(write_files, counts):
    offsets = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (0, 0.1), (0.65, 0)])
    centres, size = 0.3 + np.outer(np.arange(6), (0.05, 0.03)), np.array([0.34, 0.3])
    rows = [
        [*centre, *size, *(centre + offsets[: counts[index % len(counts)]] * size).ravel()]
        for index, centre in enumerate(centres)
    ]
    dataset = load_dataset(write_files(BASE_FILES | {"labels/a.txt": format_rows(rows)}))
    np.testing.assert_allclose(dataset.truth.boxes_xywh[:, :2], (centres - size / 2) * (200, 100))


def test_rows_with_different_counts_of_flagged_keypoints_are_boxes(write_files, list_boxes):
    text = "1 .5 .5 .25 .5 .5 .5 2 .6 .6 1\n0 .5 .5 .25 .5 .5 .5 2 .6 .6 1 0 0 0 .4 .4 2"
    dataset = load_dataset(write_files(BASE_FILES | {"labels/a.txt": text}))
    assert list_boxes(dataset) == [("a.jpg", "cat", *BOX[1:]), ("a.jpg", *BOX)]


@pytest.mark.parametrize("row_count", [1, 4])
def test_equally_long_concave_polygons_need_no_task(write_files, row_count):
    outline = np.array([(0, 0), (2, 0), (2, 3), (4, 3), (4, 0), (6, 0), (6, 5), (0, 5)]) / 100
    rows = [(outline + 0.4 + index / 20).ravel() for index in range(row_count)]
    dataset = load_dataset(write_files(BASE_FILES | {"labels/a.txt": format_rows(rows)}))
    expected = [(80 + 10 * index, 40 + 5 * index, 12, 5) for index in range(row_count)]
    np.testing.assert_allclose(dataset.truth.boxes_xywh, expected)


@pytest.mark.parametrize(
    ("text", "used_ids", "expected", "notice"),
    [
        ("a\n\nb\nc\n", (0, 3), {0: "a", 2: "b", 3: "c"}, "Counted 1 blank line"),
        ("a\n\nb\nc\n", (0, 2), {0: "a", 2: "b", 3: "c"}, "Counted 1 blank line"),
        ("a\n\nb\nc\n", (1, 3), {0: "a", 1: "unnamed_1", 2: "b", 3: "c"}, "Counted 1 blank line"),
        ("a\n\nb\nc\n", (1, 2), {0: "a", 1: "b", 2: "c"}, "Skipped 1 blank line"),
        ("a\r\r\nb\r\r\nc\r\r\n", (0, 2), {0: "a", 1: "b", 2: "c"}, "Skipped 2 blank lines"),
        ("\na\nb\n\n", (0, 1), {0: "a", 1: "b"}, ""),
    ],
)
def test_labels_decide_whether_blank_lines_between_names_count(write_files, text, used_ids, expected, notice):
    labels = "".join(f"{class_id} .5 .5 .2 .2\n" for class_id in used_ids)
    dataset = load_dataset(write_files({"classes.txt": text, "a.jpg": (8, 8), "a.txt": labels}))
    assert dict(zip(dataset.class_ids, dataset.class_names, strict=True)) == expected
    assert "".join(dataset.notices).partition(" between")[0] == notice
