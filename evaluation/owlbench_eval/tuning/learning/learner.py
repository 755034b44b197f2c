"""From a vocabulary and two regularisation strengths to a vocabulary with learned parameters."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from owlbench._internal.arrays import Mask
from owlbench.encoder import Encoder
from owlbench.vocabulary import Vocabulary
from owlbench.vocabulary.learned import LearnedParameters
from owlbench_eval.tuning.learning.box_regression import BoxRegression
from owlbench_eval.tuning.learning.query_regression import QueryRegression, QueryUpdate
from owlbench_server.postprocessing.queries import Queries, make_queries


@dataclass(eq=False)
class Learner:
    """Fits parameters on the images in `image_mask`: those outside one fold, or all."""

    initial: Vocabulary
    image_mask: Mask
    query_regression: QueryRegression
    box_regression: BoxRegression
    encoder: Encoder
    _regressors: dict[float, Tensor] = field(default_factory=dict)  # by ridge
    _warm_start: QueryUpdate | None = None

    def learn_vocabulary(self, l2_strength: float | None, ridge: float | None) -> Vocabulary:
        """Return `initial` with queries fitted at `l2_strength` and boxes at `ridge`; None skips that fit."""
        if l2_strength is None and ridge is None:
            return self.initial
        queries = make_queries(self.initial, self.encoder)
        if ridge is not None:
            if ridge not in self._regressors:
                [self._regressors[ridge]] = self.box_regression.fit_regressors(self.image_mask, [ridge])
            queries = replace(queries, box_regressor=self._regressors[ridge])
        update = None
        if l2_strength is not None:
            update = self._warm_start = self.query_regression.fit_update(
                queries, self.image_mask, l2_strength, self._warm_start
            )
        return replace(self.initial, learned=self._make_parameters(queries, update))

    def _make_parameters(self, queries: Queries, update: QueryUpdate | None) -> LearnedParameters:
        """Return parameters for classes in `update` or learned earlier; others keep their prompts."""
        names, info = queries.class_names, self.encoder.info
        earlier_classes = set(self.initial.learned.classes if self.initial.learned else ())
        is_learned = torch.tensor([name in earlier_classes for name in names])
        vectors, biases = torch.zeros(len(names), info.dimension), torch.zeros(len(names))
        if update:
            is_learned[update.classes] = True
            vectors[update.classes], biases[update.classes] = update.vectors, update.biases
        query_classes = torch.cat([torch.arange(len(names)), queries.synonym_classes])
        rows = is_learned[query_classes].nonzero()[:, 0]
        row_classes = query_classes[rows]
        return LearnedParameters(
            model=info.model,
            weights=info.weights,
            classes=tuple(names[index] for index in row_classes.tolist()),
            vectors=(queries.vectors[rows] + vectors[row_classes]).numpy(),
            biases=(biases[row_classes] + (0 if queries.biases is None else queries.biases[rows])).numpy(),
            box_regressor=None if queries.box_regressor is None else np.array(queries.box_regressor.numpy()),
        )
