"""Checkpoints and configs: those of pcx, of CaBRNet and of the original authors."""
