"""A small network with a planted shortcut, on a bundled subset of Fashion-MNIST."""

from pcx.demo.fashion import CLASS_NAMES, SmallCNN, foreign_images, load, stamp, train, watermarked

__all__ = ["CLASS_NAMES", "SmallCNN", "foreign_images", "load", "stamp", "train", "watermarked"]
