"""The stages of tuning. Each extends a `TuningState`, and is kept only if it gains in cross-validation."""
