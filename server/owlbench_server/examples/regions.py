"""The regions that resolution uses: the candidates for each example box, and statistics of all the others."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from owlbench._internal.text import quote_value
from owlbench.encoder import Encoder
from owlbench.errors import InvalidImageError, InvalidInputError
from owlbench.options import TileGrid
from owlbench.vocabulary import Vocabulary
from owlbench.vocabulary.example import Example
from owlbench_server.postprocessing.decode import compute_class_logits, refine_boxes
from owlbench_server.postprocessing.iou import compute_iou
from owlbench_server.postprocessing.queries import Queries, make_queries
from owlbench_server.postprocessing.region_batch import RegionBatch

_CANDIDATE_COUNT = 24  # regions per example, by IoU
_SAMPLE_SIZE = 12_000  # regions over all images, which bounds the time for their covariance
_MATCH_IOU, _MATCH_RATIO = 0.5, 0.8  # a match has this IoU, or this fraction of the example's best IoU
# A candidate's weight is IoU ** _IOU_POWER × exp(the weighted logits). Of the regions on one object, the
# model was trained to report only one, which is not always the one with the best IoU.
_IOU_POWER, _OBJECTNESS_WEIGHT, _WORD_WEIGHT = 6.0, 0.7, 0.5


@dataclass(frozen=True, eq=False)
class ExampleRegions:
    """E example boxes, each with the K regions of its image that overlap it most, best first."""

    classes: Tensor  # (E,) class indices
    is_negative: Tensor  # (E,)
    targets: Tensor  # (E, 4) the example's box, xyxy as fractions
    boxes: Tensor  # (E, K, 4)
    ious: Tensor  # (E, K)
    is_match: Tensor  # (E, K) whether the region counts as a detection of the example's object
    embeddings: Tensor  # (E, K, D)
    shift: Tensor  # (E, K)
    scale: Tensor  # (E, K)
    word_logits: Tensor  # (E, K) of the example's class, before resolution
    objectness: Tensor  # (E, K) the logits of the prompt "object"
    max_word_logits: Tensor  # (E,) over the whole image

    def __len__(self) -> int:
        return len(self.classes)

    def select_examples(self, index: Tensor) -> Self:
        return type(self)(*(column[index] for column in vars(self).values()))

    def compute_weights(self) -> Tensor:
        """Return (E, K) how much each candidate represents its example. Each row sums to 1."""
        logits = _OBJECTNESS_WEIGHT * self.objectness + _WORD_WEIGHT * self.word_logits
        return (logits + _IOU_POWER * self.ious.log()).softmax(1)

    def average_candidates(self, values: Tensor) -> Tensor:
        """Return the (E, ...) weighted means of (E, K, ...) `values`."""
        return torch.einsum("ek,ek...->e...", self.compute_weights(), values)

    def get_best_match(self, logits: Tensor) -> Tensor:
        """Return (E,) the maximum of (E, K) `logits` over each example's matches."""
        return logits.masked_fill(~self.is_match, -torch.inf).amax(1)

    def compute_features(self) -> Tensor:
        """Return (E, K, D) embeddings × scale, in which a logit is linear in the query."""
        return self.embeddings * self.scale[..., None]


@dataclass(frozen=True, eq=False)
class Background:
    """The distribution of embeddings × scale over all regions of the example images."""

    mean: Tensor  # (D,)
    covariance: Tensor  # (D, D)

    def solve_whitened(self, vectors: Tensor, shrinkage: float, scatter: Tensor | float = 0.0) -> Tensor:
        """Return (M, D) `vectors` × (covariance + `scatter` + `shrinkage` × the mean variance)⁻¹."""
        matrix = (self.covariance + scatter).double()
        matrix.diagonal().add_(shrinkage * self.covariance.diagonal().mean() + 1e-9)
        return torch.cholesky_solve(vectors.T.double(), torch.linalg.cholesky(matrix)).T.float()


def collect_regions(
    examples: Sequence[tuple[int, Example]], queries: Queries, encoder: Encoder, tiles: TileGrid
) -> tuple[ExampleRegions, Background]:
    """Encode each image once. `examples` pairs each example with the index of its class in `queries`."""
    indices_by_image: dict[str, list[int]] = defaultdict(list)
    for index, (_, example) in enumerate(examples):
        indices_by_image[example.file.digest].append(index)
    groups = [indices_by_image[digest] for digest in sorted(indices_by_image)]
    object_queries = make_queries(Vocabulary(["object"]), encoder)
    stride = math.ceil(len(groups) * encoder.info.regions * tiles.view_count / _SAMPLE_SIZE)
    contents = [examples[group[0]][1].file.content for group in groups]
    parts, features = [], []
    for group, regions in zip(groups, encoder.embed_images(contents, tiles), strict=True):
        if isinstance(regions, InvalidImageError):  # callers skip an InvalidImageError, as one of their own
            raise InvalidInputError(f"the example {describe_example(examples[group[0]][1])}: {regions}")
        batch = RegionBatch.from_regions([regions])
        parts.append(_find_candidates([examples[index] for index in group], batch, queries, object_queries))
        # A fixed stride would sample the same few columns of the patch grid.
        generator = torch.Generator().manual_seed(len(parts))
        rows = torch.randperm(len(regions.shift), generator=generator)[::stride]
        features.append(batch.embeddings[0, rows] * batch.scale[0, rows, None])
    columns = map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True))
    order = torch.tensor([index for group in groups for index in group]).argsort()
    sample = torch.cat(features)
    mean = sample.mean(0)
    sample -= mean
    background = Background(mean, sample.T @ sample / len(sample))
    return ExampleRegions(*columns).select_examples(order), background


def describe_example(example: Example) -> str:
    """Return the example's box and image, for a message."""
    image = quote_value(str(example.image), 300) if isinstance(example.image, Path) else "its image"
    return f"[{', '.join(f'{value:g}' for value in example.box)}] in {image}"


def _find_candidates(
    examples: Sequence[tuple[int, Example]], regions: RegionBatch, queries: Queries, object_queries: Queries
) -> ExampleRegions:
    """Return the candidates for the `examples` of the one image in `regions`."""
    classes = torch.tensor([class_index for class_index, _ in examples])
    is_negative = torch.tensor([example.negative for _, example in examples])
    size = torch.tensor([regions.headers[0].width, regions.headers[0].height] * 2)
    targets = (torch.tensor([example.box for _, example in examples]) / size).clamp(0, 1)
    boxes = refine_boxes(regions, queries)[0]
    ious = compute_iou(targets[:, None].unbind(-1), boxes.clamp(0, 1).unbind(-1))  # (E, R)
    # A negative box may overlap a positive box of its class. The regions that fit the latter better are its.
    is_rival = is_negative[:, None] & ~is_negative & (classes[:, None] == classes)
    for index in is_rival.any(1).nonzero()[:, 0]:
        ious[index] *= ious[index] > ious[is_rival[index]].amax(0)
    ious, rows = (array[:, :_CANDIDATE_COUNT] for array in ious.sort(descending=True, stable=True))
    is_visible = torch.ones_like(regions.shift, dtype=torch.bool)
    word_logits = compute_class_logits(regions, queries, is_visible)[0].T[classes]
    return ExampleRegions(
        classes=classes,
        is_negative=is_negative,
        targets=targets,
        boxes=boxes[rows],
        ious=ious,
        is_match=ious >= (_MATCH_RATIO * ious[:, :1]).clamp(max=_MATCH_IOU),
        embeddings=regions.embeddings[0, rows],
        shift=regions.shift[0, rows],
        scale=regions.scale[0, rows],
        word_logits=word_logits.gather(1, rows),
        objectness=compute_class_logits(regions, object_queries, is_visible)[0, rows, 0],
        max_word_logits=word_logits.amax(1),
    )
