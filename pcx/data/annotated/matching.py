"""Which annotation belongs to which image."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from pcx.errors import DataError

Key = tuple[str, ...]
_LAYOUT = frozenset({"images", "labels", "masks", "", "."})


def key_of(path: str) -> Key:
    """Give the parts of a path as Windows compares them, without the layout's own folders."""
    *folders, name = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return *(folder for folder in folders if folder not in _LAYOUT), name


def longest_ending(key: Key, known: Mapping[Key, object]) -> Key | None:
    return next((key[start:] for start in range(len(key)) if key[start:] in known), None)


def require_distinct[T](
    found: Mapping[int, T], images: Mapping[int, str], name: str = "{}"
) -> None:
    """Refuse an annotation that two images would share."""
    first: dict[T, str] = {}
    for index, annotation in found.items():
        if first.setdefault(annotation, images[index]) != images[index]:
            raise DataError(
                f"{name.format(annotation)} fits both {first[annotation]} and {images[index]}. "
                "Rename one, or give the annotations the same subfolders as the images."
            )


def named_after(images: Mapping[int, str], folder: Path, files: Iterable[Path]) -> dict[int, Path]:
    """Find each image's file: the one whose path below `folder` is the end of the image's path."""
    known, own = defaultdict(list), {os.path.abspath(image) for image in images.values()}
    depth = len(folder.parts)
    for file in files:
        if os.path.abspath(file) not in own:
            known[key_of("/".join([*file.parts[depth:-1], file.stem]))].append(file)
    found = {}
    for index, image in images.items():
        if key := longest_ending(key_of(os.path.splitext(os.path.abspath(image))[0]), known):
            found[index], *others = known[key]
            if others:
                raise DataError(f"Both {found[index]} and {others[0]} fit {image}. Remove one.")
    require_distinct(found, images)
    return found


def in_standard_places(
    images: Mapping[int, str], name: str, suffixes: tuple[str, ...]
) -> tuple[dict[int, Path], list[Path]]:
    """Find each image's file in `name`/X for images/X, and list all files in those folders."""
    by_folder: dict[str, dict[int, str]] = defaultdict(dict)
    for index, image in images.items():
        by_folder[os.path.dirname(os.path.abspath(image))][index] = image
    found: dict[int, Path] = {}
    listed: list[Path] = []
    for folder, some in by_folder.items():
        if twin := _twin(Path(folder), name):
            files = sorted(file for file in twin.iterdir() if file.suffix.lower() in suffixes)
            files = [file for file in files if not file.name.startswith(".")]
            found |= named_after(some, twin, files)
            listed += files
    return found, listed


def _twin(folder: Path, name: str) -> Path | None:
    places = [place for place, part in enumerate(folder.parts) if part.lower() == "images"]
    if not places:
        return None
    root, below = Path(*folder.parts[: places[-1]]), folder.parts[places[-1] + 1 :]
    twins = (twin.joinpath(*below) for twin in sorted(root.glob(name, case_sensitive=False)))
    return next((twin for twin in twins if twin.is_dir()), None)
