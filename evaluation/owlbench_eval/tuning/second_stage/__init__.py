"""Training and validation of the second stage."""
