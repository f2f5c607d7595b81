"""YOLO's data.yaml, which names a data set's classes and the images of its splits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from pcx.data.annotated.names import by_number
from pcx.data.images import find_images
from pcx.errors import DataError

YAML_NAMES = ("data.yaml", "data.yml")
_SPLITS = {"train": ("train",), "test": ("val", "valid", "validation", "test")}


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def yaml_in(folder: Path) -> Path | None:
    found = (path for name in YAML_NAMES for path in folder.glob(name, case_sensitive=False))
    return next(found, None)


@dataclass(frozen=True)
class DataYaml:
    path: Path
    entries: dict[Any, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            entries = yaml.safe_load(path.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise DataError(f"Cannot read {path}: {error}. Save it as YAML in UTF-8.") from error
        return cls(path, entries if isinstance(entries, dict) else {})

    @property
    def has_keypoints(self) -> bool:
        return "kpt_shape" in self.entries

    @property
    def names(self) -> list[str] | None:
        names = self.entries.get("names") or []
        if isinstance(names, list):
            names = dict(enumerate(names))
        if not isinstance(names, dict) or not all(str(key).isdecimal() for key in names):
            raise DataError(f"{self.path}: names must be a list, or lines such as '0: person'.")
        return by_number({int(key): str(name) for key, name in names.items()}, self.path)

    def images(self, split: str) -> list[Path]:
        """List the images of "train" or "test", or none if there is no such split."""
        places: Any = next(filter(None, map(self.entries.get, _SPLITS[split])), [])
        files: list[Path] = []
        for entry in places if isinstance(places, list) else [places]:
            place = self._find(str(entry), self.path)
            found = list(find_images(place)) if place.is_dir() else self._listed(place)
            if not found:
                raise DataError(f"{self.path} names {place}, which holds no images. Correct it.")
            files += found
        return files

    def _listed(self, path: Path) -> list[Path]:
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {path}: {error}. List an image on each line.") from error
        return [self._find(line.strip(), path) for line in lines if line.strip()]

    def _find(self, entry: str, origin: Path) -> Path:
        """`path` often names the author's own folder, and Roboflow adds a "../" too many."""
        entry, folder = entry.replace("\\", "/"), self.path.parent
        root = folder / Path(str(self.entries.get("path") or "").replace("\\", "/")).expanduser()
        bases = (root, folder) if origin == self.path else (origin.parent, root, folder)
        inside = [folder / entry[3:]] if entry.startswith("../") else []
        for place in [*inside, *(base / entry for base in bases)]:
            if place.exists():
                return place
        raise DataError(
            f"{origin} names {entry}, but there is no {bases[0] / entry}. Correct the path; pcx "
            "downloads nothing."
        )
