import numpy as np
import pytest

from owlbench.options import TileGrid
from owlbench_server.preprocessing.tiles import compute_windows
from tests.samples import encode_image, make_random_image


@pytest.mark.parametrize("grid", [TileGrid(2, 2), TileGrid(3, 1), TileGrid(1, 4), TileGrid(8, 8)])
def test_tiles_cover_the_image_and_overlap_by_a_quarter(grid):
    whole_frame, *tiles = compute_windows(grid)
    tiles = np.reshape(tiles, (grid.rows, grid.columns, 4))
    assert whole_frame == (0, 0, 1, 1) == (*tiles[0, 0, :2], *tiles[-1, -1, 2:])
    width, height = tiles[0, 0, 2:]
    assert tiles[0, :-1, 2] - tiles[0, 1:, 0] == pytest.approx([width / 4] * (grid.columns - 1))
    assert tiles[:-1, 0, 3] - tiles[1:, 0, 1] == pytest.approx([height / 4] * (grid.rows - 1))


def test_tile_boxes_map_to_image_coordinates_and_truncated_boxes_are_dropped(tiny_detector):
    image = make_random_image(168, 96)  # two tiles of 96 pixels, the second from x = 72
    [tiled] = tiny_detector.embed_images([encode_image(image)], TileGrid(2, 1))
    whole_frame, second_tile = tiny_detector.embed_images(
        [encode_image(image), encode_image(image.crop((72, 0, 168, 96)))]
    )
    assert tiled.boxes[:36] == pytest.approx(whole_frame.boxes, abs=1e-5)
    assert tiled.shift[:36] == pytest.approx(whole_frame.shift, abs=1e-5)
    assert np.exp((tiled.shift[72:] - second_tile.shift) * second_tile.scale) == pytest.approx(0.5, abs=1e-4)
    is_truncated = second_tile.boxes[:, 0] < 0.01  # only the left edge is inside the image
    assert 0 < is_truncated.sum() < 36
    assert not tiled.boxes[72:][is_truncated].any()
    assert tiled.boxes[72:][~is_truncated] * [168, 96, 168, 96] == pytest.approx(
        second_tile.boxes[~is_truncated] * 96 + [72, 0, 72, 0], abs=1e-3
    )


def test_tiling_accepts_a_one_pixel_image(tiny_detector):
    detections = tiny_detector.detect(make_random_image(1, 1), "cat", tiles="3x3", threshold=0)
    assert len(detections)
    assert ((detections.boxes >= 0) & (detections.boxes <= 1)).all()
