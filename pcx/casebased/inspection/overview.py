"""All of a model's prototypes, with their source patches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from pcx.casebased.inspection.localise import localise
from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.sources import NO_SOURCE, SourcePatches
from pcx.casebased.parts.tree import TreeHead
from pcx.errors import DataError
from pcx.model.inference import remembered
from pcx.support.progress import progress_bar


def require_sources(model: PrototypeNetwork) -> SourcePatches:
    """Return the model's source patches, or say how it can get them."""
    if model.sources is None:
        raise DataError(
            "This model does not know its prototypes' source patches. Train it to the end, or "
            "give its training images: load_checkpoint(path, data), or --data."
        )
    return model.sources


def prototype_table(model: PrototypeNetwork) -> pd.DataFrame:
    """List the prototypes in use, with their classes and their source patches."""
    members = model.members.cpu().numpy()
    table = pd.DataFrame({"labels": [np.flatnonzero(row).tolist() for row in members]})
    if sources := model.sources:
        for name in ("index", "label", "cell"):
            table[f"source_{name}"] = getattr(sources, name).numpy()
    return table[members.any(1)].rename_axis("prototype")


def prototypes_of(model: PrototypeNetwork, label: int) -> list[int]:
    """A class's prototypes, the weightiest first."""
    ids = model.members[:, label].nonzero()[:, 0]
    if not isinstance(model.head, TreeHead):
        ids = ids[model.head.weights()[label, ids].argsort(descending=True, stable=True)]
    return ids.tolist()


def source_pictures(
    model: PrototypeNetwork, ids: Sequence[int], localisation: str, view: str
) -> list[np.ndarray | None]:
    """Each prototype's source image with its patch marked, or None if it has none."""
    from pcx.views.patches import marked

    sources = require_sources(model)
    maps: dict[int, np.ndarray] = remembered(model, (sources, localisation), dict)
    missing = [j for j in dict.fromkeys(ids) if j not in maps]
    batches = torch.tensor(missing).split(8) if missing else ()
    for batch in progress_bar("Locating patches", True, batches):
        cells = sources.cell[batch, None]
        found = localise(model, sources.inputs(batch), batch[:, None], cells, localisation)
        maps.update(zip(batch.tolist(), found[:, 0].half().numpy(), strict=True))

    def picture(j: int) -> np.ndarray | None:
        if sources.index[j] == NO_SOURCE:
            return None
        return marked(sources.display(sources.inputs(j)), maps[j].astype(np.float32), view)

    return [picture(j) for j in ids]


class Node(NamedTuple):
    """A branch with its absent and present child, or a leaf."""

    leaves: np.ndarray  # all that lie below it
    prototype: int | None
    children: Sequence["Node"]


def nested(head: TreeHead, depth: int | None = None) -> Node:
    """The tree for drawing. Below `depth`, a node stands for its whole subtree."""
    paths = head.paths.cpu().numpy()

    def node(leaves: np.ndarray, level: int) -> Node:
        if len(leaves) == 1 or level == depth:
            return Node(leaves, None, [])
        edges = paths[leaves, level]
        sides = [node(leaves[edges % 2 == present], level + 1) for present in (0, 1)]
        return Node(leaves, int(edges[0] // 2), sides)

    return node(np.arange(len(paths)), 0)


def leaf_text(head: TreeHead, class_names: Sequence[str], node: Node) -> str:
    """Caption a leaf with its class, or a subtree with a summary of its leaves."""
    chances, labels = head.leaves[node.leaves].softmax(1).max(1)
    if len(node.leaves) == 1:
        return f"{class_names[int(labels[0])]} ({chances[0]:.0%})"
    names = [class_names[label] for label in labels.unique().tolist()]
    summary = ", ".join(names) if len(names) < 3 else f"{len(names)} classes"
    return f"{len(node.leaves)} leaves: {summary}"
