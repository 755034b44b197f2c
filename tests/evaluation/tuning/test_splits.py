import numpy as np
import pytest
from PIL import ImageOps

from owlbench_eval.tuning.clusters import find_clusters, merge_groups, renumber_clusters
from owlbench_eval.tuning.near_duplicates import load_thumbnails
from owlbench_eval.tuning.splits import assign_folds, choose_holdout
from tests.evaluation.tuning.synthetic import make_noise_image


def test_resaved_resized_mirrored_and_shifted_copies_share_a_cluster(tmp_path):
    first, second = make_noise_image(0, (400, 300)), make_noise_image(1, (400, 300))
    images = [
        first,
        first.resize((200, 150)),
        ImageOps.mirror(first),
        second,
        second.crop((4, 3, 400, 300)),
    ]
    images += [make_noise_image(seed) for seed in range(2, 7)]
    paths = [tmp_path / f"{index}.jpg" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    keys = [*"abcdefghi", "i"]
    clusters, is_separated = find_clusters(np.arange(10, dtype=np.int32), keys, load_thumbnails(paths))
    assert (clusters.tolist(), is_separated) == ([0, 0, 0, 1, 1, 2, 3, 4, 5, 5], True)


@pytest.mark.parametrize("seed", range(40))
def test_no_cluster_is_divided_and_every_split_has_a_labelled_image(seed):
    rng = np.random.default_rng(seed)
    clusters = renumber_clusters(
        np.append(rng.integers(rng.integers(3, 30), size=rng.integers(40)), [0, 1, 2])
    )
    is_labelled = rng.random(len(clusters)) < rng.random()
    is_labelled[-3:] = True
    held_out = choose_holdout(clusters, is_labelled, rng.uniform(0.01, 0.99), seed)
    assert not set(clusters[held_out]) & set(clusters[~held_out])
    assert is_labelled[held_out].any()
    folds = assign_folds(renumber_clusters(clusters[~held_out]), is_labelled[~held_out], seed)
    assert len(set(zip(clusters[~held_out], folds, strict=True))) == len(set(clusters[~held_out]))
    assert set(folds) == set(folds[is_labelled[~held_out]]) == set(range(max(2, folds.max() + 1)))


def test_the_holdout_has_the_requested_fraction():
    assert choose_holdout(np.arange(500, dtype=np.int32), np.arange(500) < 400, 0.3, 0).sum() == 150


def test_merged_groups_are_numbered_by_their_lowest_input_group():
    assert merge_groups(np.array([5, 2, 0, 3, 2]), np.array([0, 1, 0, 2, 3])).tolist() == [0, 1, 0, 2, 1]
