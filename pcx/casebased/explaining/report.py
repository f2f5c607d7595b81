"""A page with every prototype of a model, and its tree if it has one."""

from pathlib import Path

from pcx.casebased.explaining.overview import (
    leaf_text,
    nested,
    prototype_table,
    prototypes_of,
    require_sources,
    source_pictures,
)
from pcx.casebased.model import CaseBasedModel
from pcx.casebased.parts.tree import TreeHead
from pcx.views.pages import page_path, render, write_page
from pcx.views.pictures import picture_uri


def write_report(model: CaseBasedModel, path: Path, localisation: str) -> Path:
    path, sources = page_path(path), require_sources(model)
    ids = prototype_table(model).index.tolist()
    patches = {}
    for start in range(0, len(ids), 64):
        some = ids[start : start + 64]
        for j, picture in zip(some, source_pictures(model, some, localisation, "box"), strict=True):
            origin = f"image {sources.index[j]}, {model.class_names[sources.label[j]]}"
            patches[j] = {
                "uri": picture is not None and picture_uri(picture),
                "name": f"Prototype {j}: {'no source' if picture is None else origin}",
            }
    is_tree = isinstance(model.head, TreeHead)
    classes = [] if is_tree else [
        {
            "name": name,
            "samples": [
                patches[j] | {"caption": f"{j}: weight {model.head.weights()[label, j]:.2f}"}
                for j in prototypes_of(model, label)
            ],
        }
        for label, name in enumerate(model.class_names)
    ]  # fmt: skip
    page = render(
        "casebased.html", model=type(model).__name__, n_classes=model.n_classes, patches=patches,
        classes=classes, tree=is_tree and nested(model.head), localisation=localisation,
        leaf_text=lambda node: leaf_text(model, node),
    )  # fmt: skip
    write_page(path, page)
    return path
