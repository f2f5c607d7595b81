"""Factors: a few directions for each class that together carry its relevance."""
