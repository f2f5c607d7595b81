"""What all figures share: colour-blind-safe colours, and how one sample is drawn."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The palette of Okabe and Ito.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999933", "#000000"]
BLUE, ORANGE, RED, GREY = COLOURS[0], COLOURS[1], COLOURS[5], "#8a8a8a"
DIVERGING = "RdBu_r"
TILE = 1.05  # inches


def plain(text: str) -> str:
    """Users' text stays text: dollar signs would start a formula."""
    return text.replace("$", r"\$")


def axes_or_new(ax: Axes | None, size: tuple[float, float]) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def grid(widths: list[float], rows: int, extra: tuple[float, float]) -> tuple[Figure, Any]:
    """Rows of cells, `widths` in tiles. `extra` is the room in inches for labels and titles."""
    size = (TILE * sum(widths) + extra[0], TILE * rows + extra[1])
    figure = plt.figure(figsize=size)
    spec = figure.add_gridspec(
        rows, len(widths), width_ratios=widths, wspace=0.05, hspace=0.06,
        left=extra[0] / size[0], right=1 - 0.08 / size[0],
        top=1 - extra[1] / size[1], bottom=0.08 / size[1],
    )  # fmt: skip
    return figure, spec


def bare(ax: Axes) -> Axes:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(color="#cccccc", linewidth=0.5)
    return ax


def draw_sample(ax: Axes, picture: np.ndarray) -> None:
    """An image `(height, width, 3)`, or a signal `(channels, time)` as lines."""
    if picture.ndim == 3:
        ax.imshow(picture, interpolation="nearest" if len(picture) < 64 else "antialiased")
    else:
        for channel, colour in zip(picture, COLOURS, strict=False):
            ax.plot(channel, color=colour, linewidth=0.7)
    bare(ax)


def label_row(ax: Axes, text: str) -> None:
    ax.set_ylabel(plain(text), rotation=0, ha="right", va="center", fontsize=9, labelpad=8)


def heading(figure: Figure, text: str) -> None:
    top = 1 - 0.12 / figure.get_figheight()
    figure.suptitle(plain(text), y=top, fontsize=11, fontweight="bold")
