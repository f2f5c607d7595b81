"""Showing what a model's prototypes are, and which of them lie behind a prediction."""
