import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from owlbench.images import ImageHeader, read_header
from owlbench_eval.datasets import fits_frame, to_label_frame, to_upright

STORED_BOX = (3, 5, 11, 9)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_are_transformed_to_the_frame_that_matches_the_stated_size(tmp_path, orientation):
    stored, exif = Image.new("L", (40, 20)), Image.Exif()
    stored.paste(255, STORED_BOX)
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        upright = ImageOps.exif_transpose(image)
    header, box = read_header(tmp_path / "a.png"), np.array([upright.getbbox()], float)
    labelled = np.array([STORED_BOX], float) if orientation >= 5 else box
    assert fits_frame(stored.size, header)
    assert to_label_frame(box, stored.size, header).tolist() == labelled.tolist()
    assert to_upright(labelled, stored.size, header).tolist() == box.tolist()
    for stated in upright.size, (0, 0), (-1, -1):
        assert fits_frame(stated, header)
        assert to_label_frame(box, stated, header).tolist() == box.tolist()


def test_rotated_square_image_uses_the_upright_frame():
    box = np.array([STORED_BOX], float)
    assert to_label_frame(box, (20, 20), ImageHeader(20, 20, 6)).tolist() == box.tolist()


@pytest.mark.parametrize(
    ("stated", "orientation"), [((20, 40), 1), ((20, 40), 3), ((80, 40), 6), ((7, 0), 6)]
)
def test_mismatched_size_fits_neither_frame(stated, orientation):
    assert not fits_frame(stated, ImageHeader(40, 20, orientation))
