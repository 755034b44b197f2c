"""Conversion of images to tower inputs."""
