"""Figures of a whole model."""

from collections.abc import Iterator

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from pcx.casebased.explaining.overview import (
    Node,
    leaf_text,
    nested,
    prototypes_of,
    source_pictures,
)
from pcx.casebased.model import CaseBasedModel, require_count
from pcx.errors import PCXError
from pcx.views import style
from pcx.views.gallery import plot_gallery
from pcx.views.patches import Column, plot_columns

_MOST_CLASSES, _MOST_EACH = 40, 12


def plot_prototypes(
    model: CaseBasedModel, class_: int | str | None, localisation: str, view: str
) -> Figure:
    title = f"{type(model).__name__}'s prototypes"
    if class_ is not None:
        label = model.classes.label(class_)
        ids = prototypes_of(model, label)
        shown = ids[:_MOST_EACH]
        pictures = source_pictures(model, shown, localisation, view)
        columns = [Column([p], f"prototype {j}") for j, p in zip(shown, pictures, strict=True)]
        more = f", {len(shown)} of {len(ids)}" if len(shown) < len(ids) else ""
        return plot_columns(title + more, [model.class_names[label]], columns)
    if model.n_classes > _MOST_CLASSES:
        raise PCXError(f"One figure holds {_MOST_CLASSES} classes. Give a label, or use report().")
    rows = {}
    for label, name in enumerate(model.class_names):
        ids = prototypes_of(model, label)
        pictures = source_pictures(model, ids[:_MOST_EACH], localisation, view)
        rows[f"{name} ({len(ids)})"] = [p for p in pictures if p is not None]
    return plot_gallery(title, rows)


def plot_tree(model: CaseBasedModel, depth: int, localisation: str, view: str) -> Figure:
    """From left to right. The upper child means present."""
    require_count("depth", depth, 7)
    root = nested(model.head, depth)
    ids = [node.prototype for node in _walk(root) if node.prototype is not None]
    pictures = dict(zip(ids, source_pictures(model, ids, localisation, view), strict=True))
    figure = plt.figure()
    ax = figure.add_axes((0, 0, 1, 1))
    rows = iter(range(len(ids) + 1))

    def draw(node: Node, level: int) -> float:
        x = 1.7 * level
        if node.prototype is None:
            text = style.plain(style.wrap(leaf_text(model, node), 30))
            ax.text(x - 0.4, y := 0.6 * next(rows), text, va="center", fontsize=9)
            return y
        sides = [draw(child, level + 1) for child in node.children]
        y = sum(sides) / 2
        for side, colour, line in zip(sides, (style.GREY, style.BLUE), ("--", "-"), strict=True):
            ax.plot([x + 0.45, x + 0.8, x + 0.8, x + 1.25], [y, y, side, side], line, color=colour)
        if (picture := pictures[node.prototype]) is not None:
            style.draw_at(ax, picture, x, y, 0.9)
        ax.text(x, y - 0.47, str(node.prototype), ha="center", va="top", fontsize=8)
        return y

    draw(root, 0)
    right, top = 1.7 * min(depth, model.head.paths.shape[1]) + 2, 0.6 * len(ids) + 0.9
    ax.set(xlim=(-0.6, right), ylim=(-0.5, top))
    ax.axis("off")
    figure.set_size_inches(right + 0.6, top + 0.5)
    style.heading(figure, "Solid: present. Dashed: absent")
    return figure


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _walk(child)
