"""The classes of a large fit, each in a file of its own until the run is saved."""

import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from pcx.errors import StoreError
from pcx.store.files import reading, writing
from pcx.store.reader import RelevanceStore
from pcx.store.runs import ClassesOnDisk, Tree, read_tree, write_tree
from pcx.support.files import ScratchFolder, only_writer


class ClassFolder(ClassesOnDisk):
    """An interrupted fit resumes from it, and a finished one reads its prototypes from it.

    Once the fit is finished, the folder and its lock go when this object does.
    """

    is_temporary = True
    _removal: weakref.finalize

    def __init__(self, path: Path, owner: object) -> None:
        self.path, self._owner = path, owner  # a temporary folder lasts as long as its owner
        self.labels, self.size = [], 0

    @classmethod
    @contextmanager
    def beside(cls, store: RelevanceStore, key: str) -> Iterator[Self]:
        """The folder for the fit with this key; a temporary one if that cannot be had."""
        path = store.path.with_name(f"{store.path.name}.classes-{key}")
        with ExitStack() as stack:
            try:
                path.mkdir(exist_ok=True)
                stack.enter_context(only_writer(path / "fit"))
                folder = cls(path, store)
            except OSError, StoreError:
                folder = cls((scratch := ScratchFolder()).path, scratch)
            yield folder
            folder._removal = weakref.finalize(
                folder, _remove, folder.path, os.getpid(), stack.pop_all()
            )

    def finished(self, label: int) -> Tree | None:
        """A class's results for its samples, if they were written whole."""
        try:
            with reading(self._file(label)) as file:
                return self._noted(label, read_tree(file["samples"]))
        except StoreError:
            return None

    def add(self, label: int, mixture: Tree, samples: Tree) -> Tree:
        with writing(self._file(label)) as file:
            write_tree(file, {"mixture": mixture, "samples": samples})
        return self._noted(label, samples)

    def _noted(self, label: int, samples: Tree) -> Tree:
        self.labels.append(str(label))
        self.size += self._file(label).stat().st_size
        return samples

    def read(self, label: str, name: str = "") -> Any:
        with reading(self._file(label)) as file:
            return read_tree(file[f"mixture/{name}"])

    def mixtures(self) -> Self:
        return self

    def keep(self) -> None:
        """Leave the folder for the next attempt."""
        self._removal.detach()

    def _file(self, label: int | str) -> Path:
        return self.path / f"{label}.h5"


def _remove(path: Path, owner: int, lock: ExitStack) -> None:
    if os.getpid() == owner:  # not in a forked worker
        lock.close()
        shutil.rmtree(path, ignore_errors=True)
