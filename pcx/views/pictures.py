"""Pictures as text that a page can hold."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pcx.data.display import Picture
from pcx.data.tokens import Passage
from pcx.views import style
from pcx.views.passages import coloured_words

_SIDE, _CHARACTERS = 160, 200


def tile(
    picture: Picture | None, heatmap: np.ndarray | None = None, name: str = ""
) -> dict[str, Any]:
    """What a page shows of a sample: an image, highlighted words, or only its name."""
    if isinstance(picture, Passage):
        passage = picture if heatmap is None else picture.with_heatmap(heatmap)
        return {"name": name, "uri": None, "words": coloured_words(passage, _CHARACTERS)}
    return {"name": name, "uri": None if picture is None else picture_uri(picture, heatmap)}


def picture_uri(picture: np.ndarray, heatmap: np.ndarray | None = None) -> str:
    if picture.ndim == 2:  # a signal
        figure = Figure((1.6, 1.6))
        ax = figure.add_axes((0, 0, 1, 1))
        if heatmap is None:
            style.draw_sample(ax, picture)
        else:
            style.draw_heatmap(ax, picture, heatmap)
        return figure_uri(figure, 100)
    pixels = picture if heatmap is None else style.overlay(picture, heatmap)
    image = Image.fromarray((pixels * 255).round().astype(np.uint8))
    image.thumbnail((_SIDE, _SIDE))
    kind = "png" if max(picture.shape) <= 48 else "jpeg"
    file = io.BytesIO()
    image.save(file, kind, quality=82)
    return _uri(kind, file)


def figure_uri(figure: Figure, dpi: int) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi)
    return _uri("png", file)


def _uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
