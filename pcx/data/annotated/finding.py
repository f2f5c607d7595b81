"""Reading the annotations of image files, from a given path or from the standard places."""

import os
from contextlib import suppress
from pathlib import Path

from pcx.data.annotated.boxes import BoxTable
from pcx.data.annotated.coco import Coco, NotCocoError, is_json
from pcx.data.annotated.data_yaml import DataYaml, is_yaml, yaml_in
from pcx.data.annotated.masks import MASK_SUFFIXES, MaskFiles
from pcx.data.annotated.matching import in_standard_places, named_after
from pcx.data.annotated.yolo import read_yolo
from pcx.data.images import find_files
from pcx.errors import DataError

Images = dict[int, str]  # files by data set index
_FOLDERS = {"boxes": "labels", "masks": "masks"}
_SUFFIXES = {"boxes": (".txt",), "masks": MASK_SUFFIXES}


def read_given(path: Path, kind: str, images: Images, count: int) -> BoxTable | MaskFiles:
    """Read the annotations at `path` for some of `count` images."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path of the annotations.")
    if is_json(path) and kind == "boxes":
        if (boxes := Coco.read(path).boxes_of(images, count, must=True)) is None:
            raise DataError(f"{path} lists images, but no 'annotations'. Leave it out.")
        return boxes
    config = path if is_yaml(path) else yaml_in(path)
    if config and (standard := read_standard(DataYaml.read(config), kind, images, count)):
        return standard
    if not (config or path.is_dir()):
        forms = "a COCO .json, a data.yaml or a folder of YOLO's text files"
        raise DataError(
            f"Cannot read {kind} from {path}. Give {forms if kind == 'boxes' else 'their folder'}."
        )
    folder = path if path.is_dir() else path.parent
    files = [file for file in find_files(folder) if file.suffix.lower() in _SUFFIXES[kind]]
    found = named_after(images, folder, files)
    if not found:
        image = Path(next(iter(images.values())))
        raise DataError(
            f"{folder} has {kind} for none of the images, such as {image.stem}{_SUFFIXES[kind][0]} "
            f"for {image}. Name them after the images, in the same subfolders or in none."
        )
    if kind == "boxes":
        return read_yolo(found, count, DataYaml.read(config) if config else None)
    folders, own = {file.parent for file in found.values()}, set(map(Path, images.values()))
    is_beside = not folders.isdisjoint(file.parent for file in own)
    others = list(found.values()) if is_beside else [f for f in files if f.parent in folders]
    return MaskFiles.of(found, others)


def read_standard(
    listing: Coco | DataYaml | None, kind: str, images: Images, count: int
) -> BoxTable | MaskFiles | None:
    """Read what the file that listed the images has, or what lies in the standard places."""
    if kind == "boxes" and isinstance(listing, Coco):
        return listing.boxes_of(images, count, must=True)
    found, others = in_standard_places(images, _FOLDERS[kind], _SUFFIXES[kind])
    if kind == "masks":
        return MaskFiles.of(found, others) if found else None
    if found:
        return read_yolo(found, count, listing if isinstance(listing, DataYaml) else None)
    folder = Path(
        os.path.commonpath({os.path.dirname(os.path.abspath(f)) for f in images.values()})
    )
    files = list(folder.glob("[!.]*.json", case_sensitive=False))
    with suppress(NotCocoError):
        if len(files) == 1:
            return Coco.read(files[0]).boxes_of(images, count, must=False)
    return None
