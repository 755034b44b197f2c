"""Fitting query vectors, biases and a box regressor to cached region embeddings."""
