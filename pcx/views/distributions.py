"""Where a class's samples lie."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from pcx.views import style

_MARKERS = "os^Dv<>p"


def plot_likelihoods(name: str, values: np.ndarray, marked: float | None, ax: Axes | None) -> Axes:
    ax = style.axes_or_new(ax, (5.0, 3.2))
    bins = int(np.clip(2 * np.sqrt(len(values)), 1, 50))
    ax.hist(values, bins, color=style.BLUE, alpha=0.8, label="training samples, cross-fitted")
    if marked is not None:
        ax.axvline(marked, color=style.RED, linewidth=2, label="this input")
        ax.legend(
            frameon=False, fontsize=9, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2)
        )
    ax.set(xlabel="Log-likelihood", ylabel="Samples", title=style.plain(name))
    return ax


def plot_map(
    name: str,
    points: np.ndarray,
    groups: np.ndarray,
    group_names: Sequence[str],
    marked: np.ndarray | None,
    ax: Axes | None,
) -> Axes:
    ax = style.axes_or_new(ax, (5.6, 3.6))
    for group, label in enumerate(group_names):
        colour = style.COLOURS[group % 8]
        marker = _MARKERS[(group + group // 8) % 8]  # a colour that returns gets another marker
        x, y = points[groups == group].T
        text = style.plain(style.wrap(label, 28))
        ax.scatter(x, y, s=14, c=colour, marker=marker, alpha=0.75, lw=0, label=text)
    if marked is not None:
        ax.scatter(marked[0], marked[1], 220, "white", marker="*", ec="black", label="this input")
    style.legend_beside(ax)
    ax.set(xticks=[], yticks=[], title=style.plain(name))
    ax.set(xlabel="First main direction", ylabel="Second main direction")
    return ax
