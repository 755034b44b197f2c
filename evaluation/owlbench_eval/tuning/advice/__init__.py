"""What to do after tuning, from the quick stages' cross-validation. No held-out image is used."""

from owlbench_eval.report.tuning_schema import Advice, Effort
from owlbench_eval.tuning.advice.classes import assess_classes, describe_classes
from owlbench_eval.tuning.advice.learning_curve import describe_learning_curve, measure_learning_curve
from owlbench_eval.tuning.advice.tiles import describe_tiles, measure_tile_evidence
from owlbench_eval.tuning.cross_validation import CrossValidator, Trial
from owlbench_eval.tuning.stages.learned_parameters import SubsetTrialRunner


def make_advice(
    trial: Trial, validator: CrossValidator, run_subset_trial: SubsetTrialRunner | None, effort: Effort
) -> Advice:
    """Return the advice for `trial`. `run_subset_trial` is None if no parameters were fitted."""
    curve = measure_learning_curve(trial, validator, run_subset_trial) if run_subset_trial else []
    classes, tiles = assess_classes(trial, validator), measure_tile_evidence(validator.runner)
    suggestions = [
        describe_learning_curve(curve, effort),
        describe_classes(classes),
        describe_tiles(tiles, validator.runner.lookup.tiles),
    ]
    return Advice(
        learning_curve=curve, classes=classes, tiles=tiles, suggestions=list(filter(None, suggestions))
    )
