"""COCO's JSON files of images, categories and boxes."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np

from pcx.data.annotated.boxes import BoxTable
from pcx.data.annotated.matching import Key, key_of, longest_ending, require_distinct
from pcx.data.annotated.names import by_number
from pcx.data.images import find_images
from pcx.errors import DataError


class NotCocoError(DataError):
    """A JSON file holds something else."""


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # most of the file
    return entry


def _id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _whole(value: Any) -> int:
    return int(_id(value))


@dataclass(frozen=True)
class Coco:
    """The images that a file lists, and their boxes in that order unless it has none."""

    path: Path
    file_names: list[str]
    boxes: BoxTable | None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes(), object_hook=_without_outline)
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {path}: {error}. Save it as JSON in UTF-8.") from error
        if not (isinstance(content, dict) and content.get("images")):
            raise NotCocoError(
                f"{path} lists no 'images'. Give COCO's annotations, such as instances_val.json."
            )

        def each(section: str, read: Any, needs: str) -> list[Any]:
            found = []
            try:
                for entry in content.get(section) or ():
                    found.append(read(entry))
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise DataError(
                    f"{path}: cannot read entry {len(found) + 1} of '{section}' ({error!r}). "
                    f"Each needs {needs}."
                ) from error
            return found

        ids, files, sizes = zip(*each("images", _image, "an id and a file_name"), strict=True)
        places = {id_: place for place, id_ in enumerate(ids)}
        if len(places) < len(ids):
            twice = next(id_ for place, id_ in enumerate(ids) if places[id_] != place)
            raise DataError(f"{path} gives the id {twice} to two images. Give each its own.")
        if "annotations" not in content:
            return cls(path, list(files), None)
        names = dict(each("categories", _category, "a whole number as its id, and a name"))
        needs = "a listed image_id and category_id, and a bbox of x, y, width and height"
        objects = each("annotations", lambda entry: _object(entry, places, names), needs)
        rows = np.array(objects, float).reshape(-1, 7)
        if len(rows) and (rows[:, 3:5] - rows[:, 1:3]).max() <= 1 and rows[:, 1:3].max() < 1:
            raise DataError(f"The boxes of {path} are shares of the image. Give them in pixels.")
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        ends = np.searchsorted(rows[:, 0], np.arange(len(ids) + 1))
        spans = np.column_stack([ends[:-1], ends[1:]])
        table = BoxTable(path, rows[:, 1:], spans, np.array(sizes), by_number(names, path))
        return cls(path, list(files), table)

    def _places(self) -> tuple[dict[Key, int], Key]:
        """Index the images without the folders that all share, which may be the author's own."""
        keys = [key_of(name) for name in self.file_names]
        levels = zip(*(key[:-1] for key in keys), strict=False)
        shared = keys[0][: len(list(takewhile(lambda names: len(set(names)) == 1, levels)))]
        places = {key[len(shared) :]: place for place, key in enumerate(keys)}
        if len(places) < len(keys):
            twice = next(i for i, key in enumerate(keys) if places[key[len(shared) :]] != i)
            raise DataError(f"{self.path} lists {self.file_names[twice]} twice. Join the two.")
        return places, shared

    def boxes_of(self, images: Mapping[int, str], count: int, must: bool) -> BoxTable | None:
        """Give the boxes by data set index. Unless it `must`, it may list none of the images."""
        places, _ = self._places()
        keys = {i: longest_ending(key_of(os.path.abspath(f)), places) for i, f in images.items()}
        unlisted = [images[index] for index, key in keys.items() if key is None]
        if self.boxes is None or (not must and len(unlisted) == len(images)):
            return None
        if unlisted:  # taking them for empty would make every detection in them false
            raise DataError(
                f"{self.path} does not list {len(unlisted):,} of the {len(images):,} images, such "
                f"as {unlisted[0]}. Remove them, or give the JSON file as the data."
            )
        found = {index: places[key] for index, key in keys.items() if key}
        require_distinct({i: self.file_names[place] for i, place in found.items()}, images)
        order = np.zeros(count, int)
        order[list(found)] = list(found.values())
        assert self.boxes.sizes is not None
        return replace(self.boxes, spans=self.boxes.spans[order], sizes=self.boxes.sizes[order])

    def find_images(self) -> list[Path]:
        """Find the listed images below the file's folder, or else below that folder's parent."""
        places, shared = self._places()
        folder = self.path.parent
        for root in (folder, Path(os.path.abspath(folder)).parent):
            # Splits may use the same names, so the images are sought in one folder first.
            homes: dict[Key, dict[int, Path]] = defaultdict(dict)
            for file in find_images(root):
                parts = key_of(os.path.abspath(file))
                if key := longest_ending(parts, places):
                    homes[parts[: -len(key)]].setdefault(places[key], file)
            found = {place: file for home in homes.values() for place, file in home.items()}
            if len(found) == len(places):
                if sum(map(len, homes.values())) > len(found):
                    found = self._choose(homes, shared)
                return [found[place] for place in range(len(places))]
        missing = [name for place, name in enumerate(self.file_names) if place not in found]
        raise DataError(
            f"{len(missing):,} of the images of {self.path}, such as {missing[0]}, are not below "
            f"{root}. Give the folder of images as the data, and this file as the annotations."
        )

    def _choose(self, homes: dict[Key, dict[int, Path]], shared: Key) -> dict[int, Path]:
        whole = [home for home in homes if len(homes[home]) == len(self.file_names)]
        own = key_of(os.path.abspath(self.path))
        for fits in (
            lambda home: bool(shared) and home[-1:] == shared[-1:],
            lambda home: bool(home) and home[-1] in own[-1],  # val2017 for instances_val2017.json
            lambda home: home == own[:-1],
            lambda home: True,
        ):
            if len(chosen := list(filter(fits, whole))) == 1:
                return homes[chosen[0]]
        raise DataError(
            f"The images of {self.path} have namesakes in several folders. Give their folder as "
            "the data, and this file as the annotations."
        )


def _image(entry: Any) -> tuple[str, str, tuple[float, float]]:
    size = float(entry.get("width") or 0), float(entry.get("height") or 0)
    return _id(entry["id"]), entry["file_name"].strip(), size


def _category(entry: Any) -> tuple[int, str]:
    return _whole(entry["id"]), str(entry["name"])


def _object(entry: Any, places: dict[str, int], names: dict[int, str]) -> tuple[float, ...]:
    x, y, width, height = map(float, entry["bbox"])
    label = _whole(entry["category_id"])
    if not (width >= 0 and height >= 0 and abs(x + y + width + height) < np.inf):
        raise ValueError(f"bbox {entry['bbox']}")
    if label < 0 or (names and label not in names):
        raise ValueError(f"category_id {label}")
    is_crowd = int(entry.get("iscrowd") or 0) != 0
    return places[_id(entry["image_id"])], x, y, x + width, y + height, label, is_crowd
