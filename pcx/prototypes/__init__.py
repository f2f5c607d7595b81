"""Mixtures, the choice of their size, and calibration. Arrays in, arrays out."""
