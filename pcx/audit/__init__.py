"""Findings about a model, from its stored vectors."""
