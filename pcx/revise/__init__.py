"""Removing a shortcut from a model (Reveal to Revise; Pahde et al. 2023)."""

from pcx.revise.checking import Correction
from pcx.revise.comparison import Comparison, compare
from pcx.revise.copies import load
from pcx.revise.corrections import correct
from pcx.revise.direction import Direction, find_direction

__all__ = ["Comparison", "Correction", "Direction", "compare", "correct", "find_direction", "load"]
