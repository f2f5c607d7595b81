"""Figures of a whole model."""

from collections.abc import Iterator

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from pcx.casebased.inspection.overview import (
    Node,
    leaf_text,
    nested,
    prototypes_of,
    source_pictures,
)
from pcx.casebased.network import PrototypeNetwork, require_count
from pcx.casebased.parts.tree import TreeHead
from pcx.errors import PCXError
from pcx.views import style
from pcx.views.gallery import plot_gallery
from pcx.views.patches import Column, plot_columns

_MAX_CLASSES = 40
_MAX_PER_CLASS = 12


def plot_prototypes(
    model: PrototypeNetwork, class_: int | str | None, localisation: str, view: str
) -> Figure:
    """Draw the source patches of one class, or a row of them for each class."""
    title = f"{type(model).__name__}'s prototypes"
    if class_ is not None:
        label = model.classes.label(class_)
        ids = prototypes_of(model, label)
        shown = ids[:_MAX_PER_CLASS]
        pictures = source_pictures(model, shown, localisation, view)
        columns = [Column([p], f"prototype {j}") for j, p in zip(shown, pictures, strict=True)]
        if len(shown) < len(ids):
            title += f", {len(shown)} of {len(ids)}"
        return plot_columns(title, [model.class_names[label]], columns)
    if model.n_classes > _MAX_CLASSES:
        raise PCXError(f"One figure holds {_MAX_CLASSES} classes. Give a label, or use report().")
    rows = {}
    for label, name in enumerate(model.class_names):
        ids = prototypes_of(model, label)
        pictures = source_pictures(model, ids[:_MAX_PER_CLASS], localisation, view)
        rows[f"{name} ({len(ids)})"] = [p for p in pictures if p is not None]
    return plot_gallery(title, rows)


def plot_tree(
    model: PrototypeNetwork, head: TreeHead, depth: int, localisation: str, view: str
) -> Figure:
    """Draw the tree from left to right. A branch's upper child means present."""
    require_count("depth", depth, 7)
    root = nested(head, depth)
    ids = [node.prototype for node in _walk(root) if node.prototype is not None]
    pictures = dict(zip(ids, source_pictures(model, ids, localisation, view), strict=True))
    figure = plt.figure(FigureClass=style.SignedFigure)
    ax = figure.add_axes((0, 0, 1, 1))
    rows = iter(range(len(ids) + 1))

    def draw(node: Node, level: int) -> float:
        """Draw a subtree, and return the height of its root. All lengths are in inches."""
        x = 1.7 * level
        if node.prototype is None:
            text = style.plain(style.wrap(leaf_text(head, model.class_names, node), 30))
            y = 0.6 * next(rows)
            ax.text(x - 0.4, y, text, va="center", fontsize=9)
            return y
        sides = [draw(child, level + 1) for child in node.children]
        y = sum(sides) / 2
        for side, colour, line in zip(sides, (style.GREY, style.BLUE), ("--", "-"), strict=True):
            ax.plot([x + 0.45, x + 0.8, x + 0.8, x + 1.25], [y, y, side, side], line, color=colour)
        picture = pictures[node.prototype]
        if picture is not None:
            style.draw_at(ax, picture, x, y, 0.9)
        ax.text(x, y - 0.47, str(node.prototype), ha="center", va="top", fontsize=8)
        return y

    draw(root, 0)
    right = 1.7 * min(depth, head.paths.shape[1]) + 2
    top = 0.6 * len(ids) + 0.9
    ax.set(xlim=(-0.6, right), ylim=(-0.5, top))
    ax.axis("off")
    figure.set_size_inches(right + 0.6, top + 0.5)
    style.heading(figure, "Solid: present. Dashed: absent")
    return figure


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _walk(child)
