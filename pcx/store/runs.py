"""A run file: a store, plus the group `run` with what was fitted to it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pcx.errors import StoreError
from pcx.store.arrays import checked
from pcx.store.checksums import read_array, write_array
from pcx.store.files import keep_additions, reading, writing
from pcx.store.reader import RelevanceStore

Tree = dict[str, Any]  # arrays become data sets, mappings groups, and all else JSON attributes
BY_CLASS = ("classes", "factors")  # the groups that are read class by class


class ClassesOnDisk(Mapping[str, Tree]):
    """What was fitted for each class, by label. A class is read when it is asked for."""

    labels: list[str]
    size: int  # in bytes, roughly
    is_temporary = False

    def read(self, label: str, name: str = "") -> Any:
        """A class's tree, or one array of it."""
        raise NotImplementedError

    def __getitem__(self, label: str) -> Tree:
        return self.read(label)

    def __contains__(self, label: object) -> bool:
        return label in self.labels

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)


class SavedClasses(ClassesOnDisk):
    """A group of a run file with a tree for each class."""

    def __init__(self, path: Path, group: str = "classes") -> None:
        self.path, self._group = path.absolute(), f"run/{group}"
        with reading(self.path) as file:
            classes = file.get(self._group, {})
            self.labels, self._fit_id = list(classes), _fit_id(file)
            sizes: list[int] = []
            for label in self.labels[:20]:
                classes[label].visititems(lambda _, x: sizes.append(getattr(x, "nbytes", 0)))
            self.size = sum(sizes) * max(20, len(self.labels)) // 20

    def read(self, label: str, name: str = "") -> Any:
        with reading(self.path) as file:
            if "run" not in file or _fit_id(file) != self._fit_id:
                raise StoreError(
                    f"{self.path} has been fitted anew since it was loaded. Load it again."
                )
            return read_tree(file[f"{self._group}/{label}/{name}"])


def _fit_id(file: h5py.File) -> bytes:
    """Changes with any fit, but not with notes or calibration."""
    return checked(file["run/scale/centre"])[()].tobytes()


def write_run(path: Path, store: RelevanceStore, run: Tree) -> None:
    """Call inside `only_writer(path)`."""
    with writing(path) as file:
        keep_additions(path, file)
        store.copy_into(file)
        write_tree(file.create_group("run"), run)


def read_run(path: Path) -> tuple[RelevanceStore, Tree]:
    store = RelevanceStore(path)
    with reading(path) as file:
        state = read_tree(_run_group(file, path), skip=BY_CLASS)
    return store, state | {group: SavedClasses(path, group) for group in BY_CLASS}


def holds_run(path: Path) -> bool:
    with reading(path) as file:
        return "run" in file


def holds_users_work(path: Path) -> bool:
    """Whether a file has names, marks or a held-out calibration, which no fit brings back."""
    with reading(path) as file:
        if "run" not in file:
            return False
        has_notes = any(read_tree(file["run/notes"]).values())
        return has_notes or json.loads(file["run/calibration"].attrs["kind"]) == "held-out"


def read_settings(path: Path) -> Tree:
    with reading(path) as file:
        return read_tree(_run_group(file, path)["settings"])


def _run_group(file: h5py.File, path: Path) -> h5py.Group:
    if "run" not in file:
        raise StoreError(
            f"{path} holds concept vectors but no prototypes. Fit them with "
            "PCX(model).fit(RelevanceStore.open(path)), or run `pcx fit` again."
        )
    return file["run"]


def write_tree(group: h5py.Group, tree: Mapping[str, Any]) -> None:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            write_tree(group.create_group(key), value)
        elif isinstance(value, np.ndarray):
            write_array(group, key, value)
        else:
            group.attrs[key] = json.dumps(value, default=np.generic.item)


def read_tree(item: h5py.Group | h5py.Dataset, skip: tuple[str, ...] = ()) -> Any:
    if isinstance(item, h5py.Dataset):
        return read_array(item)
    tree = {key: json.loads(value) for key, value in item.attrs.items()}
    return tree | {key: read_tree(item[key]) for key in item if key not in skip}
