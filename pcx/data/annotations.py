"""Where objects and their parts are, carried through each image's resize and crop."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from pcx.data.annotated.geometry import Frame, have_same_proportions
from pcx.data.decoding import decode_file
from pcx.data.images import find_images
from pcx.data.layouts import cub_table, is_cub
from pcx.data.preprocessing import Preprocessing
from pcx.errors import DataError

KEYPOINT_RADIUS = 0.07  # of the input's shorter side


class Regions(NamedTuple):
    """The masks of one image, in the size of the model's input. Hidden parts are left out."""

    object: np.ndarray | None
    parts: dict[str, np.ndarray]


class Annotations(Protocol):
    def regions(self, file: Path, preprocessing: Preprocessing) -> Regions: ...


def open_annotations(root: str | Path) -> Annotations:
    """Open annotations in CUB-200's layout, as Oxford Pet's trimaps, or as a folder of masks."""
    root = Path(root)
    if not root.is_dir():
        raise DataError(f"There is no folder {root}. Check the path of the annotations.")
    if is_cub(root):
        return CubAnnotations(root)
    for folder in (root, root / "trimaps", root / "annotations/trimaps"):
        if folder.name.lower() == "trimaps" and folder.is_dir():
            return MaskFolder(folder, are_trimaps=True)
    return MaskFolder(root, are_trimaps=False)


class _Geometry:
    """Turns annotations in the pixels of an image file into masks over the model's input."""

    def __init__(self, file: Path, preprocessing: Preprocessing) -> None:
        self.file = file
        self.preprocessing = preprocessing
        self.size = decode_file(file).size
        self.frame = Frame.of(self.size, preprocessing.crop)
        self.shape = preprocessing.crop.shape(self.size)
        self.y, self.x = np.indices(self.shape) + 0.5

    def _in_input(self, points: list[Any]) -> np.ndarray:
        return self.frame.to_shares(np.array(points)) * self.shape[::-1]

    def box(self, x: float, y: float, width: float, height: float) -> np.ndarray:
        low, high = self._in_input([[x, y], [x + width, y + height]])
        return (self.x >= low[0]) & (self.x < high[0]) & (self.y >= low[1]) & (self.y < high[1])

    def disc(self, x: float, y: float) -> np.ndarray:
        centre = self._in_input([x, y])
        inside = ((centre >= 0) & (centre <= self.shape[::-1])).all()
        radius = KEYPOINT_RADIUS * min(self.shape)
        return inside & (np.hypot(self.x - centre[0], self.y - centre[1]) <= radius)

    def mask(self, path: Path, is_trimap: bool = False) -> np.ndarray:
        mask = _read_mask(path, is_trimap)
        if not have_same_proportions((mask.shape[1], mask.shape[0]), self.size):
            raise DataError(
                f"{path} has the size {mask.shape[::-1]}, but {self.file} has {self.size}. A "
                "mask must cover its whole, upright image."
            )
        image = Image.fromarray(mask.astype(np.uint8) * 255).resize(self.size)
        plain = replace(
            self.preprocessing, mean=(0.0,), std=(1.0,), interpolation="bilinear", bands=None
        )
        return plain(image)[0].numpy() > 0.5


def _read_mask(path: Path, is_trimap: bool) -> np.ndarray:
    try:
        with Image.open(path) as image:
            values = np.atleast_3d(np.asarray(image)).astype(float)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the mask {path}: {error}. Replace it.") from error
    has_alpha = values.shape[2] in (2, 4)
    if has_alpha:
        values = values[..., :-1] * (values[..., -1:] > 0)  # what is transparent is outside
    values = values.max(2)
    if is_trimap:  # the animal and its border
        return values != 2
    if values.min() > 0 and values.min() < values.max() <= 3:
        raise DataError(f"{path} looks like a trimap. Call its folder 'trimaps'.")
    threshold = values.max() / 2 if values.max() > 127 else 0  # soft edges, or JPEG's noise
    return values > threshold


class CubAnnotations:
    """CUB-200's annotations. The object is its segmentation if there is one, or else its box."""

    def __init__(self, root: Path) -> None:
        self.root = root
        files = cub_table(root / "images.txt", "file")["file"]
        self._ids = {_key(Path(file)): (id_, file) for id_, file in files.items()}
        folders = root / "segmentations", root.parent / "segmentations"
        self._segmentations = next((folder for folder in folders if folder.is_dir()), None)
        self._boxes = cub_table(root / "bounding_boxes.txt", "x", "y", "width", "height")
        self._points = None
        if (root / "parts/part_locs.txt").is_file():
            self._names = cub_table(root / "parts/parts.txt", "name")["name"]
            self._points = cub_table(root / "parts/part_locs.txt", "part", "x", "y", "visible")

    def regions(self, file: Path, preprocessing: Preprocessing) -> Regions:
        id_, listed = self._ids.get(_key(file), (None, ""))
        if id_ not in self._boxes.index:
            raise DataError(f"{self.root} does not list {file} with a box. Use its own images.")
        geometry = _Geometry(file, preprocessing)
        parts = {}
        if self._points is not None:
            seen = self._points[(self._points.index == id_) & (self._points["visible"] > 0)]
            parts = {
                self._names[row.part]: geometry.disc(row.x, row.y) for row in seen.itertuples()
            }
        if self._segmentations is None:
            return visible(geometry.box(*self._boxes.loc[id_]), parts)
        return visible(geometry.mask((self._segmentations / listed).with_suffix(".png")), parts)


def _key(file: Path) -> tuple[str, str]:
    return file.parent.name.casefold(), file.stem.casefold()


class MaskFolder:
    """A folder of masks that are named after their images.

    For the image `NAME`, `NAME.png` shows the object, and `PART/NAME.png` or `NAME_PART.png` a
    part. Class folders may lie in between. Without a mask, the object is all parts together.
    """

    def __init__(self, root: Path, are_trimaps: bool) -> None:
        self.root, self._are_trimaps = root, are_trimaps
        self._masks: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        for path in find_images(root):
            words = path.stem.casefold().split("_")
            for cut in range(1, len(words) + 1):
                if all(word.isalpha() for word in words[cut:]):
                    self._masks["_".join(words[:cut])].append((path, "_".join(words[cut:])))

    def regions(self, file: Path, preprocessing: Preprocessing) -> Regions:
        class_name, stem = _key(file)
        class_folders = file.absolute().parent.parent.iterdir()
        other_classes = {folder.name.casefold() for folder in class_folders} - {class_name}
        found = []
        for path, suffix in self._masks.get(stem, ()):
            folders = [name.casefold() for name in path.relative_to(self.root).parts[:-1]]
            if path.resolve() != file.resolve() and other_classes.isdisjoint(folders):
                found.append((path, suffix, folders))
        if not found:
            raise DataError(f"{self.root} has no mask for {file}. Add {file.stem}.png.")

        geometry = _Geometry(file, preprocessing)
        not_parts = {class_name, "train", "test", "val"}
        masks = {}
        for path, suffix, folders in found:
            if self._are_trimaps:
                name = "object"
            else:
                name = suffix or next((part for part in folders if part not in not_parts), "object")
            if name in masks:
                raise DataError(f"{self.root} has two masks of {name!r} for {file}. Keep one.")
            masks[name] = geometry.mask(path, self._are_trimaps)
        whole = masks.pop("object", None)
        if whole is None:
            whole = np.logical_or.reduce(list(masks.values()))
        return visible(whole, masks)


def visible(whole: np.ndarray, parts: dict[str, np.ndarray]) -> Regions:
    """Collect the masks that are not empty."""
    visible_parts = {name: mask for name, mask in parts.items() if mask.any()}
    return Regions(whole if whole.any() else None, visible_parts)
