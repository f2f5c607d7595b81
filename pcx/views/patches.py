"""An image with a place marked in it, and figures made of such pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from pcx.data.maps import top_box
from pcx.errors import PCXError
from pcx.views import style

VIEWS = ("box", "crop", "heatmap")
_STEP = 1.35  # inches


def marked(picture: np.ndarray, heat: np.ndarray, view: str) -> np.ndarray:
    """Show where a heatmap from 0 to 1 lies in a picture. Box and crop enclose its top 5 %."""
    if view not in VIEWS:
        raise PCXError(f"view must be one of {', '.join(VIEWS)}, not {view!r}.")
    if view == "heatmap":
        return 0.5 * picture + 0.5 * colormaps["inferno"](heat)[..., :3]
    rows, columns = top_box(heat)
    if view == "crop":
        return picture[rows, columns]
    line = max(1, round(len(picture) / 75))
    boxed = picture.copy()
    inner = np.s_[rows.start + line : rows.stop - line, columns.start + line : columns.stop - line]
    boxed[rows, columns] = 1.0, 0.85, 0.0
    boxed[inner] = picture[inner]
    return boxed


class Column(NamedTuple):
    pictures: Sequence[np.ndarray | None]  # one for each row
    caption: str


def plot_columns(title: str, rows: Sequence[str], columns: Sequence[Column]) -> Figure:
    """Draw pictures in labelled rows, with a caption below each column."""
    lines = max((column.caption.count("\n") + 1 for column in columns), default=1)
    left = style.label_room(rows)
    below = 0.16 * lines + 0.1
    right = _STEP * max(len(columns), min(6, len(title) // 12), 4)
    figure = plt.figure(
        figsize=(left + right, 0.45 + _STEP * len(rows) + below), FigureClass=style.SignedFigure
    )
    ax = figure.add_axes((0, 0, 1, 1))  # in inches. An axes for each picture takes thrice as long
    for place, (pictures, caption) in enumerate(columns):
        x = _STEP * (place + 0.5)
        for row, picture in enumerate(pictures):
            if picture is not None:
                style.draw_at(ax, picture, x, -_STEP * (row + 0.5), 0.95 * _STEP)
        ax.text(
            x, -_STEP * len(rows) - 0.02, style.plain(caption), ha="center", va="top", fontsize=8.5
        )
    for row, label in enumerate(rows):
        text = style.plain(style.wrap(label, style.LABEL_WIDTH))
        ax.text(-0.05, -_STEP * (row + 0.5), text, ha="right", va="center", fontsize=9)
    ax.set(xlim=(-left, right), ylim=(-_STEP * len(rows) - below, 0.45))
    ax.axis("off")
    style.heading(figure, title)
    return figure
