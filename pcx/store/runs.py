"""A run file: a store, plus the group `run` with what was fitted to it."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pcx.errors import StoreError
from pcx.store.files import only_writer, reading, writing
from pcx.store.reader import RelevanceStore

Tree = dict[str, Any]  # arrays become data sets, dicts groups, and all else JSON attributes


def write_run(path: Path, store: RelevanceStore, run: Tree) -> None:
    with only_writer(path), writing(path) as file:
        store.copy_into(file)
        _write(file.create_group("run"), run)


def read_run(path: Path) -> tuple[RelevanceStore, Tree]:
    return RelevanceStore(path), _read_group(path, "run")


def holds_run(path: Path) -> bool:
    with reading(path) as file:
        return "run" in file


def read_settings(path: Path) -> Tree:
    return _read_group(path, "run/settings")


def _read_group(path: Path, name: str) -> Tree:
    with reading(path) as file:
        if "run" not in file:
            raise StoreError(
                f"{path} holds concept vectors but no prototypes. Fit them with "
                "PCX(model).fit(RelevanceStore.open(path)), or run `pcx fit` again."
            )
        return _read(file[name])


def _write(group: h5py.Group, tree: Tree) -> None:
    for key, value in tree.items():
        if isinstance(value, dict):
            _write(group.create_group(key), value)
        elif isinstance(value, np.ndarray):
            group[key] = value
        else:
            group.attrs[key] = json.dumps(value, default=np.generic.item)


def _read(group: h5py.Group) -> Tree:
    tree = {key: json.loads(value) for key, value in group.attrs.items()}
    for key, item in group.items():
        tree[key] = _read(item) if isinstance(item, h5py.Group) else item[()]
    return tree
