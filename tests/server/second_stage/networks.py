"""Second stages with random weights."""

import torch

from owlbench.vocabulary.second_stage import SecondStage, SecondStageSettings
from owlbench_server.second_stage.network import CropNetwork
from owlbench_server.second_stage.weights import serialize_network


def make_random_network(class_count, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = CropNetwork(class_count)
        for layer in (network.votes, network.edge_offsets, network.scores):
            torch.nn.init.normal_(layer.weight, std=0.05)
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.running_mean.normal_(std=0.1)
                module.running_var.uniform_(0.2, 0.6)
    return network.eval()


def make_second_stage(classes, seed=0, candidate_count=6, shares=(1.0, 0.5, 0.5)):
    weights = serialize_network(make_random_network(len(classes), seed))
    return SecondStage(tuple(classes), SecondStageSettings(candidate_count, *shares), weights)
