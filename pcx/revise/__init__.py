"""Removing a shortcut from a model."""
