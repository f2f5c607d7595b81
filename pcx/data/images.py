"""Image files and folders, read the same however they were saved."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch.utils.data import Dataset

from pcx.data.labels import NO_LABEL
from pcx.errors import DataError
from pcx.support.limits import MAX_PIXELS

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm"}
)


def read_image(path: str | Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.size} is over the limit of {MAX_PIXELS:,} pixels")
            return as_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            f"Cannot read the image {path}: {error}. Replace or remove it, then run again."
        ) from error


def as_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to upright 8-bit RGB, with transparent parts on white."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 instead of scaling them
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _sort_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to this folder or to one above it would be followed for ever.
        loops = {name for name in folders if here.is_relative_to((here / name).resolve())}
        wanted = [name for name in folders if not _is_junk(name) and name not in loops]
        folders[:] = sorted(wanted, key=_sort_key)
        for name in sorted(files, key=_sort_key):
            if not _is_junk(name) and Path(name).suffix.lower() in SUFFIXES:
                yield Path(parent, name)


class ImageFiles(Dataset[tuple[Any, int]]):
    """Images with their labels. Has the attributes of torchvision's `ImageFolder`."""

    def __init__(
        self,
        samples: list[tuple[str, int]],
        transform: Callable[[Image.Image], Any],
        classes: list[str] | None = None,
        root: str | None = None,
    ) -> None:
        self.samples = samples
        self.transform = transform
        self.classes = classes
        self.root = root

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        return self.transform(read_image(path)), label


def image_files(paths: Iterable[str | Path], transform: Callable[[Image.Image], Any]) -> ImageFiles:
    """Collect the given files, and all images below the given folders, without labels."""
    files: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise DataError(f"{path} does not exist. Give an image file or a folder of images.")
        found = list(find_images(path)) if path.is_dir() else [path]
        if not found:
            raise DataError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))}).")
        files += found
    return ImageFiles([(str(file), NO_LABEL) for file in files], transform)


def image_folder(root: str | Path, transform: Callable[[Image.Image], Any]) -> ImageFiles:
    """Open a folder with a subfolder for each class. As in torchvision, classes are sorted.

    Without subfolders, or with images beside them, the images are unlabelled.
    """
    root = Path(root)
    images = image_files([root], transform)
    images.root = str(root)
    parts = [Path(file).relative_to(root).parts for file, _ in images.samples]
    if all(len(part) > 1 for part in parts):
        # An empty folder keeps its number, so that later classes do not shift.
        names = (_sort_key(p.name) for p in root.iterdir() if p.is_dir() and not _is_junk(p.name))
        images.classes = sorted(names)
        label = {name: i for i, name in enumerate(images.classes)}
        images.samples = [
            (file, label[_sort_key(part[0])])
            for (file, _), part in zip(images.samples, parts, strict=True)
        ]
    return images


def require_no_strays(dataset: Any) -> None:
    """Refuse an image beside the class folders, which would leave all images without labels."""
    if isinstance(dataset, ImageFiles) and dataset.root and dataset.samples[0][1] == NO_LABEL:
        strays = [file for file, _ in dataset.samples if Path(file).parent == Path(dataset.root)]
        is_unlabelled = all(label == NO_LABEL for _, label in dataset.samples)
        if is_unlabelled and 0 < len(strays) < len(dataset):
            raise DataError(
                f"{strays[0]} lies beside the class folders, so it has no label. Move it into "
                "one, or fit by predicted class (unlabelled=True, --unlabelled)."
            )
