"""Checkpoints, their towers, and the choice of device and precision."""
