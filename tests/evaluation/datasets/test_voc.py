import pytest

from owlbench.errors import InvalidInputError
from owlbench_eval.datasets import load_dataset

XML = """<annotation>
  <filename>a.jpg</filename>
  <size><width>200</width><height>100</height></size>
  <object>
    <part><name>hand</name><bndbox><xmin>0</xmin><ymin>0</ymin><xmax>1</xmax><ymax>1</ymax></bndbox></part>
    <name>café owner</name><difficult>1</difficult>
    <bndbox><xmin>10.5</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>
  </object>
</annotation>"""
BOX = ("café owner", 10.5, 20, 29.5, 40)


@pytest.mark.parametrize(
    "text",
    [
        XML,
        "\ufeff" + XML.replace("\n", "\r\n"),
        '\n\n<?xml version="1.0"?>' + XML,
        b'<?xml version="1.0" encoding="ISO-8859-1"?>' + XML.encode("latin-1"),
        XML.replace("café owner", "\n café\u00a0owner ").replace(">1</diff", ">True</diff"),
        XML.replace("xmin", "XMIN").replace("<annotation>", '<annotation xmlns="urn:x">'),
        XML.replace("a.jpg", "renamed.jpg"),
        XML.replace("<filename>a.jpg</filename>", "").replace("<width>200</width>", "<width/>"),
    ],
    ids=["plain", "windows", "blank-lines", "latin-1", "spaces", "tags", "stale-name", "bare"],
)
def test_serialization_variants_give_the_same_box_and_ignore_parts(write_files, list_boxes, text):
    dataset = load_dataset(write_files({"Annotations/a.XML": text, "JPEGImages/a.jpg": (200, 100)}))
    assert list_boxes(dataset) == [("a.jpg", *BOX)]
    assert (dataset.image_ids, dataset.class_ids) == (("a",), ("café owner",))
    assert dataset.truth.difficult.tolist() == [True]
    assert dataset.truth.crowd.tolist() == [False]


BNDBOX = "<bndbox><xmin>10.5</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>"
ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (BNDBOX + ROTATION.format("0.0"), BOX[1:]),
        (BNDBOX + ROTATION.format("270.0"), (5.25, 25.25, 40, 29.5)),
        # The angle's cosine is 0.8, and its sine 0.6.
        (
            "<robndbox><cx>50</cx><cy>50</cy><w>20</w><h>10</h><angle>0.6435011088</angle></robndbox>",
            (39, 40, 22, 20),
        ),
        ("<polygon><x1>5</x1><y1>9</y1><x2>30</x2><y2>2</y2><x3>8</x3><y3>20</y3></polygon>", (5, 2, 25, 18)),
        ("<polygon><pt><x>5</x><y>9</y></pt><pt><x>30</x><y>2</y></pt></polygon>", (5, 2, 25, 7)),
        (BNDBOX + "<polygon><x1>5</x1><y1>9</y1><x2>30</x2><y2>2</y2></polygon>", BOX[1:]),
    ],
)
def test_rotated_boxes_and_polygons_give_the_enclosing_box(write_files, shape, expected):
    dataset = load_dataset(write_files({"a.xml": XML.replace(BNDBOX, shape)}), need_images=False)
    assert dataset.truth.boxes_xywh.tolist() == [pytest.approx(expected)]


def test_xml_file_may_be_named_with_the_image_extension(write_files, list_boxes):
    files = {"Annotations/a.jpg.xml": XML, "JPEGImages/a.jpg": (200, 100), "ImageSets/Main/val.txt": "a"}
    assert list_boxes(load_dataset(write_files(files))) == [("a.jpg", *BOX)]


def test_filename_element_is_the_fallback_image_name(write_files, list_boxes):
    root = write_files({"001.xml": XML, "a.jpg": (200, 100), "classes.txt": "café owner"})
    assert list_boxes(load_dataset(root)) == [("a.jpg", *BOX)]


def test_image_sets_are_splits_except_per_class_lists(write_files):
    files = {f"Annotations/{stem}.xml": XML for stem in "abc"} | {"JPEGImages/b.jpg": (200, 100)}
    lists = {"train": "a\nc\n", "val": "\ufeffb\r\n\r\n", "cat_val": "b -1\n", "test": ""}
    files |= {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    root = write_files({f"VOCdevkit/VOC2007/{name}": content for name, content in files.items()})
    with pytest.raises(InvalidInputError, match="splits: 'VOC2007/train', 'VOC2007/val';"):
        load_dataset(root / "VOCdevkit")
    assert load_dataset(root, split="val").file_names == ("b.jpg",)
    assert load_dataset(root / "VOCdevkit/VOC2007/ImageSets/Main/val.txt").file_names == ("b.jpg",)


def test_box_count_equals_the_object_element_count(data_directory):
    dataset = load_dataset(data_directory / "blood-cells", split="test")
    texts = [path.read_text() for path in (data_directory / "blood-cells/test/Annotations").iterdir()]
    assert len(dataset.truth.areas) == sum(text.count("<object>") for text in texts)
    assert dataset.class_names == ("Platelets", "RBC", "WBC")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": XML[:-3]}, r"a\.xml is not valid XML"),
        ({"a.xml": "<dataset/>"}, "not Pascal VOC"),
        ({"a.xml": XML.replace(BNDBOX, "")}, "'café owner' has no <bndbox>"),
        ({"a.xml": XML.replace("10.5", "10,5")}, "xmin.*'10,5'"),
        ({"a.xml": XML.replace("10.5", "50")}, r"negative size.* in a\.xml"),
        ({"a.xml": XML.replace("10.5", "NaN")}, r"a\.xml: <xmin> must be a finite"),
        ({"a.xml": XML.replace("200", "NaN")}, "size"),
        ({"a.xml": XML.replace("café owner", "")}, "no <name>"),
        ({"a.xml": XML.replace(">1</diff", ">maybe</diff")}, "difficult.*'maybe'"),
        ({"Annotations/a.xml": XML, "ImageSets/Main/val.txt": "a\ngone"}, "no XML file.*'gone'"),
    ],
)
def test_invalid_annotation_error_names_the_cause(write_files, files, message):
    with pytest.raises(InvalidInputError, match=message):
        load_dataset(write_files(files), need_images=False)
