"""What all figures share: colour-blind-safe colours, and how one sample is drawn."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcx.data.display import Picture, outline_of, smooth
from pcx.data.tokens import Passage
from pcx.support.signed import FIGURE_FORMATS
from pcx.views.passages import draw_passage

# The palette of Okabe and Ito.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999933", "#000000"]
BLUE = COLOURS[0]
ORANGE = COLOURS[1]
RED = COLOURS[5]
GREY = "#8a8a8a"
DIVERGING = "RdBu_r"
TILE = 1.05  # inches
LABEL_WIDTH = 22  # characters


class SignedFigure(Figure):
    """A figure that pcx knows as its output, also when the user saves it."""

    def savefig(self, fname: Any, **options: Any) -> None:
        suffix = Path(str(getattr(fname, "name", fname))).suffix
        file_format = options.get("format") or suffix[1:] or plt.rcParams["savefig.format"]
        for option, signature in FIGURE_FORMATS.get(f".{file_format.lower()}", {}).items():
            options[option] = signature | (options.get(option) or {})
        super().savefig(fname, **options)


def plain(text: str) -> str:
    """Escape dollar signs in users' text, since they would start a formula."""
    return text.replace("$", r"\$")


def axes_or_new(ax: Axes | None, size: tuple[float, float]) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained", FigureClass=SignedFigure)[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def wrap(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width, max_lines=4) for line in text.splitlines())


def label_room(labels: Iterable[str]) -> float:
    """Estimate the width in inches that `label_row` needs for these labels."""
    lines = (line for label in labels for line in wrap(label, LABEL_WIDTH).splitlines())
    return 0.3 + 0.075 * max(map(len, lines), default=0)


def tile_widths(rows: Iterable[Sequence[Picture]], least: int) -> list[float]:
    """Give a width for each picture of the longest row. Signals and texts get wider tiles."""
    rows = list(rows)
    widths = (
        2.0 if isinstance(picture, Passage) else 1.6 if picture.ndim == 2 else 1.0
        for row in rows
        for picture in row
    )
    return [max(widths, default=1.0)] * max([least, *map(len, rows)])


def grid(
    widths: list[float], heights: list[float], extra: tuple[float, float]
) -> tuple[Figure, Any]:
    """Make a figure with a grid of cells, whose sizes are given in tiles.

    `extra` is the room in inches on the left and at the top.
    """
    left, top = extra
    margin = 0.08
    width = TILE * sum(widths) + left + margin
    height = TILE * sum(heights) + top + margin
    figure = plt.figure(figsize=(width, height), FigureClass=SignedFigure)
    spec = figure.add_gridspec(
        len(heights),
        len(widths),
        width_ratios=widths,
        height_ratios=heights,
        wspace=0.05,
        hspace=0.05,
        left=left / width,
        right=1 - margin / width,
        top=1 - top / height,
        bottom=margin / height,
    )
    return figure, spec


def bare(ax: Axes) -> Axes:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(color="#cccccc", linewidth=0.5)
    return ax


def draw_sample(ax: Axes, picture: Picture) -> None:
    """Draw a text, an image `(height, width, 3)`, or a signal `(channels, time)` as lines."""
    if isinstance(picture, Passage):
        draw_passage(ax, picture)
    elif picture.ndim == 3:
        ax.imshow(picture, interpolation="nearest" if len(picture) < 64 else "antialiased")
    else:
        for channel, colour in zip(picture, cycle(COLOURS)):
            ax.plot(channel, color=colour, linewidth=0.7)
    bare(ax)


def draw_at(ax: Axes, picture: np.ndarray, x: float, y: float, side: float) -> None:
    """Draw an image, centred on a point of shared axes and fitted into a square."""
    up, across = (side / 2 * length / max(picture.shape[:2]) for length in picture.shape[:2])
    pixels = (255 * picture).round().astype(np.uint8)
    smoothing = "nearest" if len(picture) < 64 else "bilinear"
    ax.imshow(pixels, extent=(x - across, x + across, y - up, y + up), interpolation=smoothing)


def draw_row(figure: Figure, spec: Any, row: int, column: int, pictures: Sequence[Picture]) -> Axes:
    """Draw pictures side by side from one cell on, and return the first one's axes."""
    axes = [bare(figure.add_subplot(spec[row, column + i])) for i in range(len(pictures) or 1)]
    for ax, picture in zip(axes, pictures, strict=False):
        draw_sample(ax, picture)
    if not pictures:
        axes[0].text(0.5, 0.5, "none", ha="center", va="center", color=GREY)
    return axes[0]


def _heat_colours(heatmap: np.ndarray) -> np.ndarray:
    """Colour relevance red where it speaks for the class, and blue where against it."""
    heatmap = smooth(heatmap, 1 / 64)
    return colormaps[DIVERGING](0.5 + 0.45 * heatmap / (np.abs(heatmap).max() or 1))[..., :3]


def overlay(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Lay the heatmap over a faint copy of the image, in which only an outline stays as it is."""
    faint = _heat_colours(heatmap) * (0.72 + 0.28 * image.mean(2, keepdims=True))
    return np.where(outline_of(image), 0.6 * image, faint)


def draw_heatmap(ax: Axes, picture: Picture, heatmap: np.ndarray) -> None:
    if isinstance(picture, Passage):
        draw_sample(ax, picture.with_heatmap(heatmap))
        return
    draw_sample(ax, overlay(picture, heatmap) if picture.ndim == 3 else picture)
    if picture.ndim == 2:
        extent = (-0.5, len(heatmap) - 0.5, *ax.get_ylim())
        ax.imshow(_heat_colours(heatmap)[None], extent=extent, aspect="auto", alpha=0.7)


def legend_beside(ax: Axes) -> None:
    ax.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))


def caption(ax: Axes, text: str, align: str = "center") -> None:
    ax.axis("off")
    ax.text(0.5 if align == "center" else 0, 0.02, text, ha=align, va="bottom", fontsize=9)


def label_row(ax: Axes, text: str) -> None:
    ax.set_ylabel(
        plain(wrap(text, LABEL_WIDTH)), rotation=0, ha="right", va="center", fontsize=9, labelpad=8
    )


def heading(figure: Figure, text: str) -> None:
    top = 1 - 0.12 / figure.get_figheight()
    text = textwrap.shorten(text, int(10.5 * figure.get_figwidth()), placeholder="...")
    figure.suptitle(plain(text), y=top, fontsize=11, fontweight="bold")
