"""The six models, each with its losses and its published recipe."""
