"""A second stage whose weights are random bytes, for the code that stores and sends them unparsed."""

from dataclasses import fields

import numpy as np

from owlbench import Vocabulary
from owlbench.vocabulary.second_stage import NetworkWeights, SecondStage, SecondStageSettings


def make_opaque_vocabulary(byte_count=3000, seed=0):
    settings = {field.name: 0.5 if field.type is float else 8 for field in fields(SecondStageSettings)}
    weights = NetworkWeights(np.random.default_rng(seed).bytes(byte_count))
    stage = SecondStage(("dog", "", "cat"), SecondStageSettings(**settings), weights)
    return Vocabulary(["cat", "dog"], name="staged", second_stage=stage, options={"threshold": 0.0})
