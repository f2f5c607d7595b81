"""Rows of samples."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from pcx.data.display import Picture
from pcx.views import style

Rows = Mapping[str, Sequence[Picture]]
Shown = tuple[Picture, np.ndarray | None]  # a sample, and perhaps its heatmap


def plot_gallery(title: str, rows: Rows, note: str = "") -> Figure:
    """Draw a labelled row of pictures for each entry of `rows`."""
    widths, left = style.tile_widths(rows.values(), 3), style.label_room(rows)
    note = style.wrap(note, int(14 * (style.TILE * sum(widths) + left)))
    top = 0.45 + 0.17 * len(note.splitlines())
    figure, spec = style.grid(widths, [1.0] * len(rows), (left, top))
    figure.text(0.5, 1 - 0.36 / figure.get_figheight(), note, ha="center", va="top", fontsize=9)
    for row, (label, pictures) in enumerate(rows.items()):
        style.label_row(style.draw_row(figure, spec, row, 0, pictures), label)
    style.heading(figure, title)
    return figure


def plot_prototypes(title: str, prototypes: Mapping[str, Sequence[Shown]]) -> Figure:
    """Draw each prototype's description, its samples, and below them any heatmaps."""
    rows = [[picture for picture, _ in shown] for shown in prototypes.values()]
    widths = style.tile_widths(rows, 5)
    texts = [style.wrap(text, int(14 * style.TILE * sum(widths))) for text in prototypes]
    has_maps = any(heatmap is not None for shown in prototypes.values() for _, heatmap in shown)
    tiles = [1.0] * (1 + has_maps)
    heights = [x for text in texts for x in (0.14 + 0.15 * len(text.splitlines()), *tiles)]
    figure, spec = style.grid(widths, heights, (0.08, 0.35))
    for number, (text, shown) in enumerate(zip(texts, prototypes.values(), strict=True)):
        top = number * (1 + len(tiles))
        style.caption(figure.add_subplot(spec[top, :]), style.plain(text), align="left")
        style.draw_row(figure, spec, top + 1, 0, rows[number])
        for column, (picture, heatmap) in enumerate(shown):
            if heatmap is not None:
                style.draw_heatmap(figure.add_subplot(spec[top + 2, column]), picture, heatmap)
    style.heading(figure, title)
    return figure


def plot_matrix(
    title: str, concepts: Rows, prototypes: Mapping[str, Picture], values: np.ndarray
) -> Figure:
    """Draw each concept's share in each prototype, with the concept's reference samples."""
    widths = style.tile_widths(concepts.values(), 1)
    first = len(widths) + 1
    widths = [*widths, 0.12, *[widths[0]] * len(prototypes)]
    names = [style.wrap(name, 14) for name in prototypes]
    top = 0.55 + 0.15 * max(name.count("\n") + 1 for name in names)
    figure, spec = style.grid(
        widths, [1.0] * (len(concepts) + 1), (style.label_room(concepts), top)
    )
    for column, (name, picture) in enumerate(zip(names, prototypes.values(), strict=True), first):
        style.draw_row(figure, spec, 0, column, [picture]).set_title(style.plain(name), fontsize=9)
    style.caption(figure.add_subplot(spec[0, : first - 1]), "Samples that use the concept most")
    limit = np.abs(values).max() or 1
    for row, (label, pictures) in enumerate(concepts.items(), 1):
        style.label_row(style.draw_row(figure, spec, row, 0, pictures), label)
        for column, value in enumerate(values[row - 1], first):
            ax = style.bare(figure.add_subplot(spec[row, column]))
            ax.set_facecolor(colormaps[style.DIVERGING](0.5 + 0.42 * value / limit))
            ink = "white" if abs(value) > 0.65 * limit else "black"
            ax.text(0.5, 0.5, f"{value:.1%}", ha="center", va="center", color=ink, fontsize=11)
    style.heading(figure, title)
    return figure


def plot_heatmaps(picture: Picture, heatmaps: Mapping[str, np.ndarray]) -> Figure:
    widths = [1.5 * style.tile_widths([[picture]], 1)[0]] * (len(heatmaps) + 1)
    figure, spec = style.grid(widths, [1.5], (0.08, 0.45))
    style.draw_row(figure, spec, 0, 0, [picture]).set_title("Input", fontsize=9)
    for column, (name, heatmap) in enumerate(heatmaps.items(), 1):
        ax = figure.add_subplot(spec[0, column])
        style.draw_heatmap(ax, picture, heatmap)
        ax.set_title(style.plain(style.wrap(name, 22)), fontsize=9)
    return figure


def plot_captioned(rows: Sequence[tuple[str, Sequence[tuple[Picture, str]]]]) -> Figure:
    """Draw rows of pictures, each row under its sentence and each picture over its caption."""
    widths = style.tile_widths([[picture for picture, _ in shown] for _, shown in rows], 5)
    texts = [style.wrap(text, int(14 * style.TILE * sum(widths))) for text, _ in rows]
    heights = [x for text in texts for x in (0.05 + 0.17 * len(text.splitlines()), 1.0, 0.45)]
    figure, spec = style.grid(widths, heights, (0.08, 0.08))
    for number, (text, (_, shown)) in enumerate(zip(texts, rows, strict=True)):
        style.caption(figure.add_subplot(spec[3 * number, :]), style.plain(text), align="left")
        style.draw_row(figure, spec, 3 * number + 1, 0, [picture for picture, _ in shown])
        for column, (_, caption) in enumerate(shown):
            ax = figure.add_subplot(spec[3 * number + 2, column])
            ax.set_axis_off()
            words = style.plain(style.wrap(caption, int(18 * widths[0])))
            ax.text(0.5, 1, words, ha="center", va="top", fontsize=7)
    return figure
