"""Image files as upright pixels, with all their bits, bands and pages.

Pillow reads ordinary pictures. It would cut colours to 8 bits and drop further bands and pages,
so such files go to tifffile and imagecodecs.
"""

import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from pcx.data.rasters import MIN_IS_WHITE, Raster, is_deep, is_signed
from pcx.errors import DataError
from pcx.support.limits import MAX_PIXELS

_BAD_EXIF = (SyntaxError, ValueError, TypeError, struct.error)
# imagecodecs raises kinds of RuntimeError.
_BAD_FILE = (*_BAD_EXIF, OSError, EOFError, RuntimeError, IndexError, Image.DecompressionBombError)
_TIFF_COLOURS = {0: 1, 1: 1, 2: 3}  # the bands of grey and RGB, by the tag Photometric
_TIFF_ALPHA = ((1,), (2,))  # the values of the tag ExtraSamples that declare transparency


def decode_file(
    path: str | Path, needed: Callable[[tuple[int, int]], tuple[int, int]] | None = None
) -> Image.Image | Raster:
    """Read an ordinary picture as one of Pillow's images, and any other as a `Raster`.

    `needed` gives, for a file's size, the smallest size at which a JPEG may be decoded.
    """
    try:
        try:
            image = Image.open(path)
        except UnidentifiedImageError:
            is_tiff = Path(path).suffix.lower() in (".tif", ".tiff")
            raster = _read_tiff(path) if is_tiff else None
            if raster is None:
                raise
            return raster
        with image:
            _require_size(image.width, image.height)
            if needed is not None:
                image.draft(None, needed(image.size))
            return decode(image)
    except _BAD_FILE as error:
        raise DataError(
            f"Cannot read the image {path}: {error}. Replace or remove it, then run again."
        ) from error


def size_and_orientation(path: str | Path) -> tuple[tuple[int, int], int]:
    """Give an image file's upright width and height, and its EXIF orientation."""
    orientation = 1
    with suppress(*_BAD_FILE), Image.open(path) as image:  # `decode_file` names any fault
        width, height = image.size
        orientation = _orientation(image)
        if image.format in ("JPEG", "MPO", "PNG", "WEBP"):  # others may turn as they are opened
            return (height, width) if orientation in (5, 6, 7, 8) else (width, height), orientation
    return decode_file(path).size, orientation


def decode(image: Image.Image) -> Image.Image | Raster:
    """Turn an image upright. If Pillow has yet to load it, first rescue what it would lose."""
    raster = beyond_pillow(image)
    if raster is not None:
        return raster
    image.load()
    if is_deep(image):
        return _upright(Raster.of(image), _orientation(image))
    if _orientation(image) != 1:
        image = image.copy()
        with suppress(*_BAD_EXIF):  # it turns the pixels first, and then rewrites the other tags
            ImageOps.exif_transpose(image, in_place=True)
    return image


def is_mostly_translucent(alpha: np.ndarray) -> bool:
    """Say whether alpha looks like a measured band. Transparency is mostly all or nothing."""
    opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    between = (alpha > 0) & (alpha < 0.98 * opaque)
    return bool(between.mean() > 0.5 and alpha.min() < alpha.max())


def _require_size(width: int, height: int, bands: int = 1) -> None:
    if width * height > MAX_PIXELS or width * height * bands > 4 * MAX_PIXELS:
        raise ValueError(f"{(width, height)} is over the limit of {MAX_PIXELS:,} pixels")


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except _BAD_EXIF:  # viewers show such an image as it is stored
        return 1


def _upright(raster: Raster, orientation: Any) -> Raster:
    return replace(raster, values=upright(raster.values, orientation))


def upright(values: np.ndarray, orientation: Any) -> np.ndarray:
    """Turn and mirror stored pixels as this EXIF orientation asks."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def beyond_pillow(image: Any) -> Raster | None:
    """Read the file of an image that was only opened, or return None if Pillow loses nothing."""
    is_unread_file = getattr(image, "tile", None) and getattr(image, "filename", None)
    if not is_unread_file or image.tell() > 0:  # a later page was chosen on purpose
        return None
    if image.format == "TIFF":
        return None if _is_ordinary_tiff(image) else _read_tiff(image.filename)
    if image.format == "PPM":
        return _read_deep_ppm(image)
    is_deep_png = image.format == "PNG" and ";16" in image.tile[0][3] and not is_deep(image)
    if is_deep_png or image.format == "JPEG2000":
        import imagecodecs

        read = imagecodecs.png_decode if is_deep_png else imagecodecs.jpeg2k_decode
        values = np.atleast_3d(read(Path(image.filename).read_bytes()))
        if values.dtype == np.uint8:
            return None
        with Image.open(image.filename) as again:  # reading EXIF would load the caller's image
            return _upright(Raster(values), _orientation(again))
    # The further frames of a camera's JPEG (MPO) are previews of the same picture.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        warnings.warn(
            f"{image.filename} has {image.n_frames} frames, and only the first is read. To use "
            "the others, save each as a file.",
            stacklevel=2,
        )
    return None


def _is_ordinary_tiff(image: Any) -> bool:
    tags = image.tag_v2
    return (
        not image.is_animated
        and not is_signed(image)
        and max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) <= 8
        and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) == len(image.getbands())
        and image.mode not in ("RGBA", "RGBX", "LA")
    )


def _read_tiff(path: str | Path) -> Raster | None:
    """Read the bands of all pages, or return None for one ordinary picture with previews."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        first, *later = (page.aspage() for page in file.pages)
        pages = [first, *(page for page in later if not (page.is_reduced or page.is_mask))]
        if any(page.shape != first.shape for page in pages):
            raise ValueError(f"its {len(pages)} pages differ in size, and each needs its own file")
        # ImageJ writes a large stack with the header of its first page only.
        if (file.imagej_metadata or {}).get("images", 1) > len(pages):
            raise ValueError("it is a stack, and each of its pages needs its own file")
        bands = len(pages) * first.samplesperpixel * first.imagedepth
        _require_size(first.imagewidth, first.imagelength, bands)
        # The axes are: separate bands, depth, height, width, and interleaved bands.
        stack = np.concatenate([page.asarray().reshape(page.shaped) for page in pages])
        orientation = first.tags.valueof("Orientation", 1)
    values = stack.transpose(2, 3, 0, 1, 4).reshape(first.imagelength, first.imagewidth, bands)
    colours = _TIFF_COLOURS.get(first.photometric)
    has_alpha = first.extrasamples in _TIFF_ALPHA and not is_mostly_translucent(values[..., -1])
    is_single = len(pages) == 1 and first.imagedepth == 1
    is_picture = is_single and colours == (bands - 1 if has_alpha else bands)
    is_for_pillow = is_picture or (is_single and colours is None)  # such as CMYK or a palette
    if is_for_pillow and first.bitspersample <= 8 and values.dtype.kind in "ub":
        return None
    known_range = None
    if first.bitspersample not in (16, 32, 64) and values.dtype.kind in "ub":
        known_range = (0, 2**first.bitspersample - 1)
    raster = Raster(values, is_picture, known_range, len(pages), _inverted_bands(pages))
    return _upright(raster, orientation)


def _inverted_bands(pages: list[Any]) -> tuple[int, ...]:
    """Find the grey bands of the pages whose lowest value is white. Extra samples are not grey."""
    inverted: list[bool] = []
    for page in pages:
        is_grey = np.zeros((*page.shaped[:2], page.shaped[-1]), bool)
        is_grey[0, :, 0] = True
        inverted.extend(is_grey.ravel() & (page.photometric == MIN_IS_WHITE))
    return tuple(np.flatnonzero(inverted).tolist())


def _read_deep_ppm(image: Any) -> Raster | None:
    """Read a binary PGM or PPM file whose header gives a largest value above 255."""
    codec, _, offset, arguments = image.tile[0]
    if codec != "ppm" or arguments[-1] <= 255:
        return None
    shape = (image.height, image.width, len(image.getbands()))
    values = np.fromfile(image.filename, ">u2", np.prod(shape), offset=offset).reshape(shape)
    largest = arguments[-1]
    return Raster(values, known_range=(0, largest) if largest < 2**16 - 1 else None)
