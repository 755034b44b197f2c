"""Fitting a vocabulary to labelled images, with the model's weights fixed. See docs/tuning.md."""

from owlbench_eval.tuning.job import tune

__all__ = ["tune"]
