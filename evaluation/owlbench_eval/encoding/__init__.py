"""Encoders for many images: the embedding cache and Ray."""
