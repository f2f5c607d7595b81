"""Text with highlighted words, where a picture would be."""

from itertools import accumulate

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.patches import Rectangle

from pcx.data.tokens import Passage

_FONT_SIZE = 8
_CHARACTER, _LINE = 0.602 * _FONT_SIZE / 72, 1.45 * _FONT_SIZE / 72  # inches, in the fixed font


def coloured_words(passage: Passage, room: int) -> list[tuple[str, str]]:
    """The words that fit in `room` characters around the strongest, each with its background."""
    words = passage.words() or [("", 0.0)]
    weights = np.array([weight for _, weight in words])
    ends = np.array(list(accumulate(len(word) for word, _ in words)))
    start = np.clip(ends[np.abs(weights).argmax()] - room // 2, 0, max(int(ends[-1]) - room, 0))
    first, last = ends.searchsorted([start, start + room], side="right")
    strengths = weights / (np.abs(weights).max() or 1)
    colours = [to_hex(colormaps["RdBu_r"](0.5 + 0.27 * each)) for each in strengths]
    shown = [
        (words[i][0], colours[i] if abs(strengths[i]) > 0.1 else "") for i in range(first, last)
    ]
    return [("…", "")] * int(first > 0) + shown + [(" …", "")] * int(last < len(words))


def draw_passage(ax: Axes, passage: Passage) -> None:
    box = ax.get_window_extent().transformed(ax.figure.dpi_scale_trans.inverted())
    width, height = max(8, int(box.width / _CHARACTER) - 1), max(1, int(box.height / _LINE))
    row = column = 0
    style = {"family": "DejaVu Sans Mono", "fontsize": _FONT_SIZE, "parse_math": False}
    for spaced, colour in coloured_words(passage, int(0.8 * width * height)):
        word = spaced.strip()[:width]
        column += spaced[:1].isspace() and column > 0
        if column + len(word) > width and len(word) > 1:
            row, column = row + 1, 0
        if row >= height:
            break
        if colour:
            ax.add_patch(Rectangle((column - 0.2, row), len(word) + 0.4, 1, color=colour, lw=0))
        ax.text(column + len(word) / 2, row + 0.75, word, style, ha="center", clip_on=True)
        column += len(word)
    ax.set(xlim=(-0.5, box.width / _CHARACTER - 0.5), ylim=(box.height / _LINE - 0.1, -0.1))
