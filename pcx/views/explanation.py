"""One prediction beside its prototype."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcx.data.display import Picture
from pcx.views import style


class EvidenceRow(NamedTuple):
    """A factor or a concept."""

    name: str
    usage: str
    here: float
    usually: float
    picture: Picture  # the input, or the part of it that `heatmap` covers
    heatmap: np.ndarray
    references: Sequence[Picture]


def plot_explanation(
    text: Sequence[str],
    picture: Picture,
    heatmap: np.ndarray,
    prototype: str,
    typical: Sequence[Picture],
    rows: Sequence[EvidenceRow],
    kind: str,
) -> Figure:
    tiles = style.tile_widths([[picture], typical, *(row.references for row in rows)], 3)
    widths = [max(1.7, tiles[0]), tiles[0], 0.12, *tiles]
    labels = [f"{row.name}\n{row.usage}" for row in rows]
    left = style.label_room([*labels, "under-used"])
    characters = int(13.2 * (style.TILE * sum(widths) + left))  # 13.2 fit in an inch
    lines = "\n".join(style.wrap(line, characters) for line in text)
    top = 0.55 + 0.18 * (lines.count("\n") + 1)
    figure, spec = style.grid(widths, [1.0, 0.25, *[1.0] * len(rows)], (left, top))
    figure.text(0.015, 1 - 0.12 / figure.get_figheight(), style.plain(lines), va="top", fontsize=10)

    style.draw_row(figure, spec, 0, 0, [picture]).set_title("This input", fontsize=9)
    whole = figure.add_subplot(spec[0, 1])
    style.draw_heatmap(whole, picture, heatmap)
    whole.set_title(f"All {kind}s", fontsize=9)
    if rows:
        style.caption(figure.add_subplot(spec[1, 0]), "Share of relevance")
        style.caption(figure.add_subplot(spec[1, 1]), "Where")
    if typical:
        first = style.draw_row(figure, spec, 0, 3, typical)
        first.set_title(style.plain(f"Typical of {prototype}"), fontsize=9, loc="left")
        style.caption(figure.add_subplot(spec[1, 3:]), f"Training samples that show the {kind}")

    values = [0.0, *(value for row in rows for value in (row.here, row.usually))]
    for number, (row, label) in enumerate(zip(rows, labels, strict=True), 2):
        bars = figure.add_subplot(spec[number, 0])
        _draw_bars(bars, row, min(values), max(values))
        style.label_row(bars, label)
        style.draw_heatmap(figure.add_subplot(spec[number, 1]), row.picture, row.heatmap)
        if row.references:
            style.draw_row(figure, spec, number, 3, row.references)
    return figure


def _draw_bars(ax: Axes, row: EvidenceRow, low: float, high: float) -> None:
    colours = {"over-used": style.RED, "under-used": style.ORANGE, "opposing": style.BLUE}
    colours |= {"more than usual": style.RED, "less than usual": style.ORANGE}
    colour = colours.get(row.usage, style.COLOURS[2])
    ax.barh([1, 0], [row.here, row.usually], 0.3, color=[colour, style.GREY])
    ax.plot([0, 0], [-0.25, 0.2], [0, 0], [0.75, 1.2], color="black", linewidth=0.6)
    span = (high - low) or 1
    for y, label in ((1, f"{row.here:z.1%} here"), (0, f"{row.usually:z.1%} in the prototype")):
        ax.text(low, y + 0.24, label, fontsize=8, va="bottom")
    ax.set(xlim=(low - 0.02 * span, high + 0.08 * span), ylim=(-0.5, 2.0), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
