"""Rows of captioned samples, for a notebook or a figure."""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pcx.data.display import Picture
from pcx.errors import DataError
from pcx.views.pictures import SMALL, spotlight, tile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILLING = "position:absolute;inset:0;width:100%;height:100%;margin:0;object-fit:contain"
_IN_A_ROW = 8


class Shown(NamedTuple):
    """One sample. Its picture is None if the samples are not at hand."""

    picture: Picture | None
    caption: str
    place: np.ndarray | None = None  # a mask of what to light up


@dataclass(frozen=True, repr=False, eq=False)
class Sheet:
    """Pictures of samples, or their texts. A notebook shows it; elsewhere, use `plot`.

    Attributes
    ----------
    sections : list of tuple
        Each is a sentence, and its samples with their `picture` and `caption`.
    """

    sections: list[tuple[str, list[Shown]]]

    def __repr__(self) -> str:
        lines = ([text, *(f"  {x.caption}" for x in shown)] for text, shown in self.sections)
        return "\n".join(line for section in lines for line in section)

    def _repr_html_(self) -> str:
        row = '<p>{}</p><div style="display:flex;flex-wrap:wrap;gap:8px">{}</div>'
        return "".join(
            row.format(escape(text), "".join(map(_figure, shown))) for text, shown in self.sections
        )

    def plot(self) -> "Figure":
        """Draw the samples in rows.

        Returns
        -------
        matplotlib Figure
        """
        from pcx.views.gallery import plot_captioned

        rows = [
            (text if not start else "", drawn[start : start + _IN_A_ROW])
            for text, shown in self.sections
            for drawn in [[(x.picture, x.caption) for x in shown if x.picture is not None]]
            for start in range(0, len(drawn), _IN_A_ROW)
        ]
        if not rows:
            raise DataError("There is nothing to draw. Load the run with its training samples.")
        return plot_captioned(rows)


def _figure(shown: Shown) -> str:
    drawn = {} if shown.picture is None else tile(shown.picture)
    if shown.picture is not None and shown.place is not None:
        drawn |= spotlight(shown.place)
    width, content = SMALL, ""
    if "words" in drawn:
        mark = '<mark style="background:{};color:#000">{}</mark>'
        words = (mark.format(c, escape(word)) if c else escape(word) for word, c in drawn["words"])
        width, content = (
            2 * SMALL,
            f'<div style="border:1px solid #8886;padding:4px">{"".join(words)}</div>',
        )
    elif drawn:
        layers = [_lines(drawn["lines"])] if "lines" in drawn else []
        layers += [
            f'<img alt="" src="{drawn[x]}" style="{_FILLING}">'
            for x in ("src", "veil")
            if x in drawn
        ]
        content = f'<div style="position:relative;height:{SMALL}px">{"".join(layers)}</div>'
    style = f"width:{width}px;font-size:12px;line-height:1.3;overflow-wrap:anywhere"
    return f'<div style="{style}">{content}{escape(shown.caption)}</div>'


def _lines(lines: list[list[int]]) -> str:
    paths = (" ".join(f"{x},{100 - y}" for x, y in enumerate(line)) for line in lines)
    look = 'fill="none" stroke="currentColor" vector-effect="non-scaling-stroke"'
    box = f'viewBox="0 -5 {len(lines[0])} 110" preserveAspectRatio="none" style="{_FILLING}"'
    return f"<svg {box}>{''.join(f'<polyline points="{path}" {look}/>' for path in paths)}</svg>"
