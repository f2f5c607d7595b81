"""A page with every prototype of a model, and its tree if it has one."""

from functools import partial
from pathlib import Path
from typing import Any

from pcx.casebased.inspection.overview import (
    leaf_text,
    nested,
    prototype_table,
    prototypes_of,
    require_sources,
    source_pictures,
)
from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.heads import LinearHead
from pcx.casebased.parts.tree import TreeHead
from pcx.views.pages import page_path, render, write_page
from pcx.views.pictures import picture_uri


def write_report(model: PrototypeNetwork, path: Path, localisation: str) -> Path:
    """Write the page, and return the path of its file."""
    path = page_path(path)
    patches = _patches(model, localisation)
    head = model.head
    if isinstance(head, TreeHead):
        content = {
            "tree": nested(head),
            "leaf_text": partial(leaf_text, head, model.class_names),
            "classes": [],
        }
    else:
        content = {"tree": None, "classes": _classes(model, head, patches)}
    page = render(
        "casebased.html",
        model=type(model).__name__,
        n_classes=model.n_classes,
        patches=patches,
        localisation=localisation,
        **content,
    )
    write_page(path, page)
    return path


def _patches(model: PrototypeNetwork, localisation: str) -> dict[int, dict[str, Any]]:
    """Make each prototype's picture and name, in batches so that few pictures are held raw."""
    sources = require_sources(model)
    ids = prototype_table(model).index.tolist()
    patches: dict[int, dict[str, Any]] = {}
    for start in range(0, len(ids), 64):
        batch = ids[start : start + 64]
        pictures = source_pictures(model, batch, localisation, "box")
        for j, picture in zip(batch, pictures, strict=True):
            if picture is None:
                patches[j] = {"uri": False, "name": f"Prototype {j}: no source"}
            else:
                origin = f"image {sources.index[j]}, {model.class_names[sources.label[j]]}"
                patches[j] = {"uri": picture_uri(picture), "name": f"Prototype {j}: {origin}"}
    return patches


def _classes(
    model: PrototypeNetwork, head: LinearHead, patches: dict[int, dict[str, Any]]
) -> list[dict[str, Any]]:
    """List each class with its prototypes' patches and their weights."""
    weights = head.weights()
    classes = []
    for label, name in enumerate(model.class_names):
        samples = [
            patches[j] | {"caption": f"{j}: weight {weights[label, j]:.2f}"}
            for j in prototypes_of(model, label)
        ]
        classes.append({"name": name, "samples": samples})
    return classes
