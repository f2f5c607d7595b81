"""Rows of samples."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from pcx.plots import style


def plot_gallery(title: str, rows: Mapping[str, Sequence[np.ndarray]]) -> Figure:
    """One labelled row of pictures for each entry."""
    longest = max(len(line) for label in rows for line in label.splitlines())
    is_signal = any(pictures[0].ndim == 2 for pictures in rows.values() if pictures)
    widths = [1.6 if is_signal else 1.0] * max(3, *map(len, rows.values()))
    figure, spec = style.grid(widths, len(rows), (0.3 + 0.075 * longest, 0.45))
    for row, (label, pictures) in enumerate(rows.items()):
        for column, picture in enumerate(pictures):
            ax = figure.add_subplot(spec[row, column])
            style.draw_sample(ax, picture)
            if column == 0:
                style.label_row(ax, label)
    style.heading(figure, title)
    return figure
