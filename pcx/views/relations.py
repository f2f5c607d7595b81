"""How classes and prototypes relate."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import expit

from pcx.views import style

_MOST_LABELS = 40


def plot_similarity(cosines: pd.DataFrame, ax: Axes | None) -> Axes:
    ax = style.axes_or_new(ax, (6.4, 5.4))
    image = ax.imshow(cosines.to_numpy(), cmap=style.DIVERGING, vmin=-1, vmax=1)
    if len(cosines) <= _MOST_LABELS:
        keys = (key if isinstance(key, tuple) else (key,) for key in cosines.index)
        names = [style.plain(" ".join(str(part)[:28] for part in key)) for key in keys]
        ax.set_xticks(range(len(names)), names, rotation=90, fontsize=8)
        ax.set_yticks(range(len(names)), names, fontsize=8)
    ax.figure.colorbar(image, ax=ax, label="Cosine similarity", shrink=0.8)
    return ax


def plot_hierarchy(name: str, groups: pd.DataFrame, flows: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw a bar for each prototype of each level, and bands for the samples between them."""
    ax = style.axes_or_new(ax, (6.4, 3.6))
    half_width = 0.14
    gap = 0.02 * len(groups)
    starts = {}
    for level in groups:
        sizes = groups[level].value_counts().sort_index()
        positions = sizes.cumsum() - sizes + gap * (sizes.index - level / 2)
        for group, start in positions.items():
            starts[level, group] = start
            ax.bar(level, sizes[group], 2 * half_width, start, color=style.COLOURS[group % 8])
            if sizes[group] > 0.05 * len(groups):
                ax.text(
                    level,
                    start + sizes[group] / 2,
                    sizes[group],
                    ha="center",
                    va="center",
                    fontsize=8,
                    color="white",
                )
    leaving, arriving = dict(starts), dict(starts)
    steps = np.linspace(0, 1, 30)
    for level, source, target, samples in flows.itertuples(index=False):
        left, right = leaving[level, source], arriving[level + 1, target]
        low = left + (right - left) * expit(12 * steps - 6)
        x = level + half_width + steps * (1 - 2 * half_width)
        ax.fill_between(
            x, low, low + samples, color=style.COLOURS[source % 8], alpha=0.25, linewidth=0
        )
        leaving[level, source] += samples
        arriving[level + 1, target] += samples
    ax.set(xticks=list(groups), yticks=[], xlabel="Number of prototypes", title=style.plain(name))
    ax.spines["left"].set_visible(False)
    ax.invert_yaxis()
    return ax
