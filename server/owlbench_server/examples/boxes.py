"""A box regressor from the positive examples, for objects whose outline the model draws differently."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from owlbench_server.examples.regions import ExampleRegions
from owlbench_server.postprocessing.box_offsets import compute_box_offsets

_MIN_IOU = 0.55  # a lower IoU needs an offset that does not generalise
_RIDGE = 2.0  # so one example moves the boxes like it a third of the way


def fit_box_regressor(positives: ExampleRegions) -> Tensor:
    """Return a (D + 1, 4) ridge regressor. It has no intercept, so it moves unlike regions little."""
    mask = positives.ious > _MIN_IOU
    embeddings = positives.embeddings[mask].double()
    offsets = compute_box_offsets(positives.boxes[mask], positives.targets.repeat_interleave(mask.sum(1), 0))
    weighted = embeddings.T * positives.compute_weights()[mask]
    gram = weighted @ embeddings + _RIDGE * torch.eye(embeddings.shape[1])
    return pad(torch.linalg.solve(gram, weighted @ offsets.double()).float(), (0, 0, 0, 1))
