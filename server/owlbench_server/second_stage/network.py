"""The crop network: a ResNet-18 without its last stage, and heads for the edges, the quality and the class.

Vocabulary files hold its tensors by name, so a change here needs a new vocabulary format.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, one_hot
from torch.nn.utils.fusion import fuse_conv_bn_eval
from transformers.models.resnet.modeling_resnet import ResNetConfig, ResNetEmbeddings, ResNetStage

from owlbench_server.second_stage.crops import CONTEXT_SCALE, CROP_SIDE, compute_cell_centres
from owlbench_server.second_stage.geometry import TRANSFORM_COUNT, UNIT_EDGES

_TRUNK_WIDTHS = (64, 64, 128, 256)
_HEAD_WIDTH, _HIDDEN_WIDTH = 64, 128
_COARSE_SIDE, _FINE_SIDE = CROP_SIDE // 16, CROP_SIDE // 8


class NetworkOutput(NamedTuple):
    edges: Tensor  # (N, 4) relative to the cropped box
    input_quality: Tensor  # (N,) the logit of how well the cropped box fits an object
    output_quality: Tensor  # (N,) the same for `edges`
    class_logits: Tensor  # (N, C) for a softmax


class CropNetwork(nn.Module):
    """Each cell of a feature map votes for each edge, which needs fewer labels than regressing the box.

    Each of the square's symmetries has its own correction to the scores, so training on transformed crops is
    safe where a transform changes the class.
    """

    vote_positions: Tensor
    vote_priors: Tensor
    centre_weights: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__()
        config = ResNetConfig(layer_type="basic")
        self.stem = ResNetEmbeddings(config)
        self.stages = nn.ModuleList(
            ResNetStage(config, inputs, outputs, stride=outputs // inputs)
            for inputs, outputs in pairwise(_TRUNK_WIDTHS)
        )
        self.fine_projection = nn.Conv2d(_TRUNK_WIDTHS[-2], _HEAD_WIDTH, 1)
        self.coarse_projection = _make_conv_block(_TRUNK_WIDTHS[-1], 1)
        self.position_embedding = nn.Parameter(torch.zeros(_HEAD_WIDTH, _FINE_SIDE, _FINE_SIDE))
        self.vote_block = _make_conv_block(_HEAD_WIDTH, 3)
        self.votes = nn.Conv2d(_HEAD_WIDTH, 8, 1)  # each edge's weight logit, then each edge's offset
        self.hidden = nn.Linear(_HEAD_WIDTH * _COARSE_SIDE**2, _HIDDEN_WIDTH)
        self.edge_offsets = nn.Linear(_HIDDEN_WIDTH, 4)
        self.scores = nn.Linear(
            _HIDDEN_WIDTH + _TRUNK_WIDTHS[-1] + 4 + 2, TRANSFORM_COUNT * (2 + class_count)
        )
        for layer in (self.votes, self.edge_offsets, self.scores):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        for module in self.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = True

        x, y = _make_cell_grid(_FINE_SIDE)
        positions, lateral_positions = torch.stack([x, y, x, y]), torch.stack([y, x, y, x])
        distances = positions - torch.tensor(UNIT_EDGES)[:, None]
        self.register_buffer("vote_positions", positions, persistent=False)
        priors = -((distances / 0.25) ** 2 + (lateral_positions / 0.4) ** 2) / 2
        self.register_buffer("vote_priors", priors, persistent=False)
        x, y = _make_cell_grid(_COARSE_SIDE)
        self.register_buffer("centre_weights", (-(x**2 + y**2) / (2 * 0.35**2)).softmax(0), persistent=False)

    def forward(self, crops: Tensor, shapes: Tensor, transforms: Tensor, dtype: torch.dtype) -> NetworkOutput:
        """Run on (N, 3, S, S) `crops`, (N, 2) `shapes` and (N,) `transforms`, with the trunk in `dtype`."""
        with torch.autocast(crops.device.type, dtype, enabled=dtype != torch.float32):
            fine = self.stages[1](self.stages[0](self.stem(crops)))
            coarse = self.stages[2](fine)
            fine, projected = self.fine_projection(fine), self.coarse_projection(coarse)
            merged = fine + interpolate(projected, scale_factor=2) + self.position_embedding.to(fine.dtype)
            vote_features = self.vote_block(merged)
        hidden = self.hidden(projected.float().flatten(1)).relu()
        vote_logits, vote_offsets = self.votes(vote_features.float()).flatten(2).split(4, 1)
        votes = (vote_logits + self.vote_priors).softmax(-1) * (self.vote_positions + 0.15 * vote_offsets)
        edges = votes.sum(-1) + 0.05 * self.edge_offsets(hidden)
        corrections = (edges.detach() - edges.new_tensor(UNIT_EDGES)).abs() * 8 - 0.6
        features = torch.cat(
            [hidden, coarse.float().flatten(2) @ self.centre_weights, corrections, shapes], 1
        )
        weights = one_hot(transforms, TRANSFORM_COUNT).index_fill_(1, transforms.new_zeros(1), 1)
        scores = (self.scores(features).unflatten(1, (TRANSFORM_COUNT, -1)) * weights[..., None]).sum(1)
        return NetworkOutput(edges, scores[:, 0], scores[:, 1], scores[:, 2:])


def fold_batch_norms(root: nn.Module) -> None:
    """Fold each batch norm below `root` into the convolution before it, in place."""
    for module in list(root.eval().modules()):
        for (name, layer), (next_name, next_layer) in pairwise(list(module.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
                setattr(module, name, fuse_conv_bn_eval(layer, next_layer))
                setattr(module, next_name, nn.Identity())


def _make_conv_block(input_width: int, kernel_side: int) -> nn.Module:
    convolution = nn.Conv2d(input_width, _HEAD_WIDTH, kernel_side, padding=kernel_side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(_HEAD_WIDTH), nn.ReLU())


def _make_cell_grid(side: int) -> tuple[Tensor, Tensor]:
    """Return the (side²,) x and y of a feature map's cells, in units of the cropped box."""
    steps = compute_cell_centres(side) * CONTEXT_SCALE
    return steps.repeat(side), steps.repeat_interleave(side)
