import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from owlbench import InvalidImageError, InvalidInputError
from owlbench.options import TileGrid
from owlbench_eval.encoding.cache import EmbeddingCache
from tests.samples import make_random_image, write_photos


class RecordingEncoder:
    """An encoder that records the images and texts of its calls."""

    def __init__(self, encoder, **changes):
        self.encoder, self.info, self.images, self.texts = encoder, replace(encoder.info, **changes), [], []

    def embed_images(self, images, tiles):
        for image in images:
            self.images.append(image)
            yield from self.encoder.embed_images([image], tiles)

    def embed_texts(self, texts):
        self.texts += texts
        return self.encoder.embed_texts(texts)


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", 5)


@pytest.fixture
def encoder(tiny_detector):
    return RecordingEncoder(tiny_detector)


@pytest.fixture
def cache(encoder, tmp_path):
    return EmbeddingCache(encoder, tmp_path / "cache")


def convert_to_lists(results):
    return [
        {name: np.asarray(value).tolist() for name, value in vars(regions).items()} for regions in results
    ]


def list_cache_entries(tmp_path, subdirectory):
    return sorted(path for path in (tmp_path / "cache" / subdirectory).rglob("*") if path.is_file())


def test_each_content_is_encoded_once_and_read_back_identically(cache, encoder, photos, tmp_path):
    duplicate = shutil.copy(photos[0], tmp_path / "twin.png")
    first = convert_to_lists(cache.embed_images([*photos, duplicate]))
    assert convert_to_lists(cache.embed_images([*photos, photos[0].read_bytes()])) == first
    assert encoder.images == photos
    assert first[:5] == convert_to_lists(encoder.embed_images(photos, TileGrid()))


def test_other_content_tiles_or_fingerprints_miss_the_cache(cache, encoder, photos, tiny_detector, tmp_path):
    list(cache.embed_images(photos))
    make_random_image(seed=99).save(photos[1])
    list(cache.embed_images(photos))
    [tiled] = cache.embed_images(photos[:1], TileGrid(2, 1))
    assert (encoder.images[5:], len(tiled.boxes)) == ([photos[1], photos[0]], 3 * 36)
    other = RecordingEncoder(tiny_detector, fingerprint="0" * 32)
    list(EmbeddingCache(other, tmp_path / "cache").embed_images(photos))
    assert other.images == photos


def test_an_interrupted_run_keeps_its_cached_entries(cache, encoder, photos):
    list(islice(cache.embed_images(photos), 2))
    assert cache.look_up_images(photos).missing_indices == [2, 3, 4]


def test_corrupt_entries_are_encoded_again(cache, encoder, photos, tmp_path):
    expected, texts = convert_to_lists(cache.embed_images(photos)), cache.embed_texts(["cat", "dog", "cat"])
    empty, truncated, flipped, swapped, intact = list_cache_entries(tmp_path, "regions")
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-2])
    flipped.write_bytes(
        flipped.read_bytes()[:99] + bytes([flipped.read_bytes()[99] ^ 1]) + flipped.read_bytes()[100:]
    )
    shutil.copy(intact, swapped)
    list_cache_entries(tmp_path, "prompts")[0].write_bytes(b"junk")
    for _ in range(2):
        assert convert_to_lists(cache.embed_images(photos)) == expected
        assert cache.embed_texts(["cat", "dog", "cat"]) == pytest.approx(texts, abs=1e-6)
        assert (len(encoder.images), len(encoder.texts)) == (5 + 4, 2 + 1)


def test_unreadable_files_yield_errors_at_their_indices(cache, photos):
    photos[1].write_bytes(b"junk")
    photos[2].write_bytes(b"junk")
    photos[3].unlink()
    results = list(cache.embed_images(photos))
    assert [isinstance(result, InvalidImageError) for result in results] == [False, True, True, True, False]
    assert all(photos[index].name in str(results[index]) for index in (1, 2, 3))


def test_a_file_modified_after_lookup_is_not_cached_under_its_old_key(cache, photos):
    before = photos[0].read_bytes()
    lookup = cache.look_up_images(photos[:1])
    make_random_image(seed=99).save(photos[0])
    list(cache.embed_images(lookup))
    assert cache.look_up_images([before]).missing_indices == [0]


def test_concurrent_runs_can_share_a_cache(tiny_detector, tmp_path):
    photos = write_photos(tmp_path / "photos", 30)
    with ThreadPoolExecutor(2) as executor:
        runs = list(
            executor.map(
                lambda _: list(EmbeddingCache(tiny_detector, tmp_path / "cache").embed_images(photos)),
                range(2),
            )
        )
    assert np.stack([r.shift for r in runs[0]]) == pytest.approx(
        np.stack([r.shift for r in runs[1]]), abs=1e-5
    )
    assert len(list_cache_entries(tmp_path, "regions")) == 30


def test_insufficient_disk_space_is_refused_before_any_encoding(cache, encoder, photos, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(InvalidInputError, match=r"storing 5 images takes .* only 1\.0 MB free"):
        cache.embed_images(photos)
    assert not encoder.images
