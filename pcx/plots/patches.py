"""An image with a place marked in it, and figures made of such pictures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from pcx.data.maps import top_box
from pcx.errors import PCXError
from pcx.plots import style

VIEWS = ("box", "crop", "heatmap")


def marked(picture: np.ndarray, heat: np.ndarray, view: str) -> np.ndarray:
    """`heat` lies in 0 to 1. The box and the crop enclose its top 5 %."""
    if view not in VIEWS:
        raise PCXError(f"view must be one of {', '.join(VIEWS)}, not {view!r}.")
    if view == "heatmap":
        return 0.5 * picture + 0.5 * colormaps["inferno"](heat)[..., :3]
    rows, columns = top_box(heat)
    if view == "crop":
        return picture[rows, columns]
    line, boxed = max(1, round(len(picture) / 75)), picture.copy()
    inner = np.s_[rows.start + line : rows.stop - line, columns.start + line : columns.stop - line]
    boxed[rows, columns] = 1.0, 0.85, 0.0
    boxed[inner] = picture[inner]
    return boxed


class Column(NamedTuple):
    pictures: Sequence[np.ndarray | None]  # one for each row
    caption: str


def plot_columns(title: str, rows: Sequence[str], columns: Sequence[Column]) -> Figure:
    """Pictures in labelled rows, with a caption below each column."""
    lines = max((column.caption.count("\n") + 1 for column in columns), default=1)
    widths, heights = (
        [1.25] * max(len(columns), min(6, len(title) // 12), 4),
        [1.25] * len(rows) + [0.16 * lines + 0.05],
    )
    figure, spec = style.grid(widths, heights, (style.label_room(rows), 0.45))
    for place, (pictures, caption) in enumerate(columns):
        for row, picture in enumerate(pictures):
            ax = style.draw_row(figure, spec, row, place, [] if picture is None else [picture])
            if place == 0:
                style.label_row(ax, rows[row])
        ax.set_xlabel(style.plain(caption), fontsize=8.5, labelpad=3)
    style.heading(figure, title)
    return figure
