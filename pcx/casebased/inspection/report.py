"""A page with every prototype of a model, and its tree if it has one."""

from pathlib import Path
from typing import Any

from pcx.casebased.inspection.overview import (
    Node,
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
from pcx.views import pages
from pcx.views.pictures import tile

Json = dict[str, Any]
_SIDE, _AT_ONCE = 224, 64


def write_report(model: PrototypeNetwork, path: Path, localisation: str) -> Path:
    """Write the page, and return the path of its file."""
    path = pages.page_path(path)
    patches, head = _patches(model, localisation), model.head
    parts: Json = {f"patch/{j}": patch for j, patch in patches.items()}
    overview: Json = {
        "title": f"{type(model).__name__}'s prototypes",
        "lines": [
            f"{len(patches)} prototypes for {model.n_classes} classes. Each is shown in the "
            f"training image that it comes from, with a box found by {localisation}."
        ],
        "classes": [],
    }
    if isinstance(head, TreeHead):
        overview["tree"] = _branch(model, head, nested(head))
    else:
        names = enumerate(model.class_names)
        overview["classes"] = [{"label": c, "name": name, "hasCard": True} for c, name in names]
        parts |= {f"card/{c}": _card(model, head, c) for c in range(model.n_classes)}
    return pages.write_report(path, overview, parts.items(), in_one_file=True)


def _patches(model: PrototypeNetwork, localisation: str) -> dict[int, Json]:
    """Make each prototype's page, in batches so that few pictures are held raw."""
    sources, ids = require_sources(model), prototype_table(model).index.tolist()
    patches: dict[int, Json] = {}
    for start in range(0, len(ids), _AT_ONCE):
        batch = ids[start : start + _AT_ONCE]
        for j, picture in zip(
            batch, source_pictures(model, batch, localisation, "box"), strict=True
        ):
            patches[j] = {"title": f"Prototype {j}", "tile": None, "lines": ["It has no source."]}
            if picture is not None:
                origin = f"From image {sources.index[j]}, {model.class_names[sources.label[j]]}."
                patches[j] |= {"tile": tile(picture, _SIDE), "lines": [origin]}
    return patches


def _card(model: PrototypeNetwork, head: LinearHead, label: int) -> list[Json]:
    weights = head.weights()
    return [
        {"patch": int(j), "caption": f"Prototype {j}, weight {weights[label, j]:.2f}"}
        for j in prototypes_of(model, label)
    ]


def _branch(model: PrototypeNetwork, head: TreeHead, node: Node) -> Json:
    if node.prototype is None:
        return {"caption": leaf_text(head, model.class_names, node)}
    children = [_branch(model, head, child) for child in node.children]
    return {"patch": node.prototype, "caption": f"Prototype {node.prototype}", "children": children}
