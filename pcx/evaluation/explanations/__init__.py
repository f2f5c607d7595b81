"""Metrics for explanations. Each is written once, against `pcx.interpretation.Explained`."""
