"""Artifacts in the inputs: finding them, imitating them, and testing what they do to a model."""
