import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from owlbench import Vocabulary
from owlbench.options import WHOLE_FRAME
from owlbench_eval.datasets import load_dataset
from owlbench_eval.inference import DatasetRunner
from owlbench_eval.session import EncoderConfig, Session
from owlbench_eval.tuning.cross_validation import CrossValidator
from owlbench_eval.tuning.learning import augmentation
from owlbench_eval.tuning.learning.box_regression import BoxRegression
from owlbench_eval.tuning.stages.augmented_copies import learn_with_copies
from owlbench_eval.tuning.stages.state import TuningState

pytestmark = pytest.mark.usefixtures("encoder")


def make_runner(path):
    return DatasetRunner.from_dataset(Session(EncoderConfig()), load_dataset(path), WHOLE_FRAME)


@pytest.mark.parametrize("orientation", [1, 6, 8])
def test_boxes_follow_their_pixels_and_truncated_objects_are_ignored(tmp_path, orientation):
    exif, images, annotations = Image.Exif(), [], []
    exif[ExifTags.Base.Orientation] = orientation
    for index in range(8):  # labelled in the stored frame
        image, left = Image.new("RGB", (200, 120)), 22 * index
        image.paste("red", (left, 20, left + 40, 50))
        image.save(tmp_path / f"{index}.png", exif=exif)
        images.append({"id": index, "file_name": f"{index}.png", "width": 200, "height": 120})
        annotations.append({"image_id": index, "category_id": 1, "bbox": [left, 20, 40, 30]})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "aa"}]}
    (tmp_path / "instances.json").write_text(json.dumps(content))
    runner, crowd_flags = make_runner(tmp_path / "instances.json"), []
    for index, variant in np.ndindex(8, 3):
        copy = augmentation.make_copy(runner, index, variant)
        image = Image.open(io.BytesIO(copy.content))
        assert (image.width > image.height) == (orientation == 1)
        if not (extent := image.getchannel("R").point(lambda value: value > 200).getbbox()):
            assert not len(copy.truth.images)
            continue
        left, top, right, bottom = extent
        assert copy.truth.boxes_xywh[0] == pytest.approx([left, top, right - left, bottom - top])
        assert copy.truth.crowd[0] == ((right - left) * (bottom - top) < 0.9 * 40 * 30)
        crowd_flags.append(bool(copy.truth.crowd[0]))
    assert set(crowd_flags) == {False, True}


def test_copies_are_bounded_and_cached_whichever_other_images_there_are(train, encoder, monkeypatch):
    runner = make_runner(train)
    augmentation.add_augmented_copies(runner.select_images(np.arange(24) < 6))
    training_set = augmentation.add_augmented_copies(runner.select_images(np.isin(np.arange(24), [2, 5])))
    assert encoder.encoded_image_count == 18
    assert np.bincount(training_set.originals).tolist() == [4, 4]
    monkeypatch.setattr(augmentation, "MAX_COPY_COUNT", 30)
    assert sorted(np.bincount(augmentation.add_augmented_copies(runner).originals)) == [2] * 18 + [3] * 6


def test_a_copy_is_fitted_with_its_original_and_never_validated(train, monkeypatch):
    runner, calls = make_runner(train).select_images(np.arange(24) < 6), []
    folds = np.arange(6, dtype=np.int32) % 2
    validator = CrossValidator(runner, np.arange(6, dtype=np.int32), folds, seed=0)
    vocabulary = Vocabulary({"aa": "apple"}).resolve(runner.dataset.class_names)
    state = TuningState(vocabulary, [vocabulary] * 2, validator.run_trials([vocabulary] * 2)[0])
    monkeypatch.setattr(BoxRegression, "choose_ridge", lambda _, *masks: calls.append(masks))
    result = learn_with_copies(state, state, validator, {})
    originals = np.concatenate([np.arange(6), np.tile(np.argsort(runner.lookup.keys), 3)])
    [(training_masks, scored_mask)] = calls
    assert np.array_equal(training_masks, [originals % 2 != 0, originals % 2 != 1])
    assert scored_mask.tolist() == [True] * 6 + [False] * 18
    assert (result.trial.matches.image_count, result.stages[-1]["setting"]) == (6, "18 copies")
