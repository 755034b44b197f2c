"""The asynchronous interface to a model, for `Detector` and the service. One module per model family."""
