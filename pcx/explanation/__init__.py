"""Showing a fitted run: its concepts, and how one prediction differs from a prototype."""
