"""Data sets in the layouts in which they are published: class folders, CUB-200 and MNIST."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.data import Dataset

from pcx.data.images import ImageFiles, image_folder
from pcx.data.lists import is_label_list, label_list
from pcx.errors import DataError

Transform = Callable[[Image.Image], Any]


@dataclass(frozen=True)
class Split:
    """Name the training or the test images of a data set, for each model to preprocess.

    Parameters
    ----------
    root : str or Path
        A folder in CUB-200's or MNIST's layout, or one that holds `train` and `test` (or `val`)
        with class folders in them. A label list, or class folders alone, are training data.
        YOLO's `data.yaml`, or its folder, names the images of both splits.
    name : {"train", "test"}
        The split to read.
    """

    root: str | Path
    name: Literal["train", "test"]


def open_split(root: str | Path, split: str, transform: Transform) -> Any | None:
    """Open one split of the data set at `root`. Return None if it has no such split.

    A label list, and class folders that lie directly in `root`, are training data.
    """
    root = Path(root)
    if is_label_list(root):
        return label_list(root, transform) if split == "train" else None
    if not root.is_dir():
        raise DataError(f"There is no folder {root}. Check the path of the data.")
    if is_cub(root):
        return _cub(root, split, transform)
    if any(root.glob("train-images*ubyte*")):
        return IdxImages(root, "train" if split == "train" else "t10k", transform)
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    # "train" may also be a class, whose images lie directly in it.
    if "train" not in folders or not any(path.is_dir() for path in folders["train"].glob("[!.]*")):
        return image_folder(root, transform) if split == "train" else None
    names = ["train"] if split == "train" else ["test", "val", "valid", "validation"]
    return next((image_folder(folders[n], transform) for n in names if n in folders), None)


def is_cub(root: Path) -> bool:
    """Say whether a folder has the layout of CUB-200."""
    return (root / "images.txt").is_file() and (root / "images").is_dir()


def cub_table(path: Path, *columns: str) -> pd.DataFrame:
    """Read one of CUB-200's lists, indexed by its first column. The last may hold spaces."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        rows = [line.strip().split(maxsplit=len(columns)) for line in lines if line.strip()]
        table = pd.DataFrame(rows, columns=["id", *columns])
        numbers = {c: float for c in columns if c not in ("file", "name")}
        table = table.astype({"id": int, **numbers}).set_index("id")
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read {path}: {error}. Each line needs: id {' '.join(columns)}."
        ) from error
    if table.isna().any(axis=None):
        raise DataError(f"{path} has a line that is cut short. Each needs: id {' '.join(columns)}.")
    return table


def _cub(root: Path, split: str, transform: Transform) -> ImageFiles | None:
    names = cub_table(root / "classes.txt", "name").sort_index()["name"]
    table = cub_table(root / "images.txt", "file").join(
        [
            cub_table(root / "image_class_labels.txt", "label"),
            cub_table(root / "train_test_split.txt", "train"),
        ]
    )
    table["label"] = names.index.get_indexer(table["label"])
    unknown = (table["label"] < 0) | table["train"].isna()
    if unknown.any():
        raise DataError(f"{root}: image {unknown.idxmax()} has no class or no split. List it.")
    table = table[table["train"] == (split == "train")]
    samples = [(str(root / "images" / row.file), int(row.label)) for row in table.itertuples()]
    return ImageFiles(samples, transform, list(names), str(root / "images")) if samples else None


class IdxImages(Dataset[tuple[Any, int]]):
    """A data set in the IDX format, such as MNIST or Fashion-MNIST."""

    def __init__(self, root: Path, prefix: str, transform: Transform) -> None:
        self.images = _read_idx(root, f"{prefix}-images")
        self.labels = _read_idx(root, f"{prefix}-labels")
        self.transform = transform
        self.classes = [str(label) for label in range(int(self.labels.max()) + 1)]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def _read_idx(root: Path, name: str) -> np.ndarray:
    path = min(root.glob(f"{name}*ubyte*"), default=root / f"{name}-idx-ubyte")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)  # byte 3 counts the axes
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise DataError(f"Cannot read {path}: {error}. Download it again.") from error
