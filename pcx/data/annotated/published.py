"""Opening the images that a data.yaml or a COCO file lists."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pcx.data.annotated.coco import Coco, is_json
from pcx.data.annotated.data_yaml import DataYaml, is_yaml, yaml_in
from pcx.data.images import ImageFiles
from pcx.data.labels import NO_LABEL
from pcx.errors import DataError


def open_published(path: Path, split: str, transform: Callable[..., Any]) -> ImageFiles | None:
    """Open a split without labels, or return None if `path` is no such data set.

    A COCO file is whichever split is asked for.
    """
    listing: Coco | DataYaml
    if is_json(path):
        listing = Coco.read(path)
        files = listing.find_images()
    elif config := path if is_yaml(path) else yaml_in(path):
        listing = DataYaml.read(config)
        if path.is_dir() and not {"train", "names"} <= set(listing.entries):
            return None
        files = listing.images(split)
        if not files:
            entry = "train" if split == "train" else "val"
            raise DataError(f"{config} names no {entry} images. Add '{entry}: FOLDER'.")
    else:
        return None
    root, names = os.path.abspath(listing.path.parent), [os.path.abspath(file) for file in files]
    is_inside = all(name.startswith(os.path.join(root, "")) for name in names)
    samples = [(name, NO_LABEL) for name in names]
    images = ImageFiles(samples, transform, None, root if is_inside else None)
    images.annotations = listing
    return images
