"""Image files and folders, read the same however they were saved."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from pcx.data.decoding import decode, decode_file, is_mostly_translucent
from pcx.data.labels import NO_LABEL
from pcx.data.preprocessing import Preprocessing
from pcx.data.rasters import FULL_16_BITS, Raster
from pcx.errors import DataError

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
    | {".ppm", ".pgm", ".jp2", ".j2k"}
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_FILES_FOR_DEPTH = 32
_NAMES_SHOWN = 5


def read_image(path: str | Path) -> Image.Image:
    """Read an image file as upright 8-bit RGB, with transparent parts on white."""
    return transformed(path, lambda image: image)


def as_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to upright 8-bit RGB, with transparent parts on white."""
    return transformed(image, lambda image: image)


def transformed(image: Image.Image | str | Path, transform: Callable[[Any], Any]) -> Any:
    """Transform an image or its file. `Preprocessing` gets all its bits; others get 8-bit RGB."""
    if isinstance(image, Image.Image):
        return _transformed(decode(image), transform, getattr(image, "filename", "") or "in memory")
    return _transformed(_decoded_for(transform, image), transform, image)


def _decoded_for(transform: Callable[[Any], Any], path: str | Path) -> Image.Image | Raster:
    if isinstance(transform, Preprocessing) and transform.fast_decoding:
        return decode_file(path, transform.crop.needed_size)
    return decode_file(path)


def _transformed(image: Image.Image | Raster, transform: Callable[[Any], Any], name: Any) -> Any:
    try:
        # Converting copies an image, which for a large photo costs a tenth of decoding it.
        is_ready = isinstance(image, Raster) or (
            image.mode == "RGB" and not image.has_transparency_data
        )
        if isinstance(transform, Preprocessing) and (transform.bands or is_ready):
            return transform(image)
        rgb = _to_8_bits(image) if isinstance(image, Raster) else _on_white(image)
    except DataError as error:
        raise DataError(f"Cannot use the image {name}. {error}") from error
    return transform(rgb)


def _to_8_bits(raster: Raster) -> Image.Image:
    pixels = raster.picture(3, None)
    if np.isnan(pixels).any():
        raise DataError("It holds NaN, which 8 bits cannot. Replace those pixels.")
    return Image.fromarray((255 * pixels).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if is_mostly_translucent(np.asarray(image.getchannel("A"))):
            warnings.warn(
                "An image is translucent nearly everywhere, and is read on white. If its alpha "
                "is a measured band, such as infrared, name the bands that the model takes, as in "
                "Preprocessing(bands=(0, 1, 2)) or --bands 0,1,2.",
                stacklevel=2,
            )
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def _sort_key(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def find_images(folder: Path) -> Iterator[Path]:
    return filter(_is_image, find_files(folder))


def find_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to this folder or to one above it would be followed for ever.
        loops = {name for name in folders if here.is_relative_to((here / name).resolve())}
        wanted = [name for name in folders if not _is_junk(name) and name not in loops]
        folders[:] = sorted(wanted, key=_sort_key)
        for name in sorted(files, key=_sort_key):
            if not _is_junk(name) and name.lower() not in _SYSTEM_FILES:
                yield Path(parent, name)


class ImageFiles(Dataset[tuple[Any, Any]]):
    """Images with their labels. Has the attributes of torchvision's `ImageFolder`."""

    def __init__(
        self,
        samples: list[tuple[str, Any]],
        transform: Callable[[Image.Image], Any],
        classes: list[str] | None = None,
        root: str | None = None,
    ) -> None:
        self.samples = samples
        self.transform = transform
        self.classes = classes
        self.root = root
        self.annotations: Any = None  # of a data set that was opened by the file that lists it

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        image = _decoded_for(self.transform, path)
        if isinstance(image, Raster) and self._is_just_dark(image):
            image = replace(image, known_range=FULL_16_BITS)
        if isinstance(label, list):  # a loader would collate a list column by column
            label = np.array(label, np.float32)
        return _transformed(image, self.transform, path), label

    def _is_just_dark(self, raster: Raster) -> bool:
        has_range = isinstance(self.transform, Preprocessing) and self.transform.value_range
        return not (has_range or raster.known_range) and raster.is_dim and self._fills_16_bits

    @cached_property
    def _fills_16_bits(self) -> bool:
        """Whether most 16-bit files use their upper bits, so that a dim one is simply dark."""
        rows = np.unique(np.linspace(0, len(self) - 1, _FILES_FOR_DEPTH).astype(int))
        are_dim = []
        for row in rows:
            with suppress(DataError):  # it is reported when its turn comes
                image = decode_file(self.samples[row][0])
                if isinstance(image, Raster) and image.has_16_bits:
                    are_dim.append(image.is_dim)
        return bool(are_dim and np.mean(are_dim) <= 0.5)


def image_files(paths: Iterable[str | Path], transform: Callable[[Image.Image], Any]) -> ImageFiles:
    """Collect the given files, and all images below the given folders, without labels."""
    files: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise DataError(f"{path} does not exist. Give an image file or a folder of images.")
        files += _images_below(path) if path.is_dir() else [path]
    return ImageFiles([(str(file), NO_LABEL) for file in files], transform)


def _images_below(folder: Path) -> list[Path]:
    files = list(find_files(folder))
    images = [file for file in files if _is_image(file)]
    skipped = [file.relative_to(folder) for file in files if not _is_image(file)]
    if not images:
        others = f" {_describe_skipped(skipped)}" if skipped else ""
        raise DataError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))}).{others}")
    if skipped:
        warnings.warn(f"{folder}: {_describe_skipped(skipped)}", stacklevel=2)
    return images


def _describe_skipped(files: list[Path]) -> str:
    kinds = Counter(file.suffix.lower() or "without a suffix" for file in files)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(_NAMES_SHOWN))
    names = ", ".join(file.as_posix() for file in files[:_NAMES_SHOWN])
    if len(files) > _NAMES_SHOWN:
        names += f" and {len(files) - _NAMES_SHOWN:,} more"
    return (
        f"Skipped {len(files):,} file(s) in formats that pcx does not read ({counts}): {names}. "
        "If they are images, convert them to PNG or TIFF, or read them in a Dataset."
    )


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
