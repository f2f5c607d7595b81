"""Small networks to try pcx on, from a bundled subset of Fashion-MNIST."""

from pcx.demo.composed import GARMENTS, Scenes, scenes, train_on_scenes
from pcx.demo.fashion import CLASS_NAMES, SmallCNN, foreign_images, load, stamp, train, watermarked

__all__ = [
    "CLASS_NAMES",
    "GARMENTS",
    "Scenes",
    "SmallCNN",
    "foreign_images",
    "load",
    "scenes",
    "stamp",
    "train",
    "train_on_scenes",
    "watermarked",
]
