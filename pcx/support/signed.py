"""Figures and arrays with a signature inside, by which a later call knows them as pcx's."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcx.support.outputs import Kind, head_of, output, require_replaceable, tail_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike

_SIGNATURE = "Written by pcx-xai"
_MATPLOTLIB_PDF = b"%PDF-1.4\n%\xac\xdc \xab\xba"
_UNSIGNED_DPI = (150, 200)
FIGURE_FORMATS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": _SIGNATURE}},
    ".pdf": {"metadata": {"Creator": _SIGNATURE}},
    ".svg": {"metadata": {"Creator": _SIGNATURE}},
    ".jpg": {"pil_kwargs": {"comment": _SIGNATURE}},
    ".jpeg": {"pil_kwargs": {"comment": _SIGNATURE}},
}


def _is_figure(path: Path) -> bool:
    """Version 0.2.0 did not sign its figures, so those have only Matplotlib's tag."""
    head = head_of(path)
    if head.startswith(b"%PDF"):  # a paper that includes the figure also holds its signature
        tail = tail_of(path)
        is_signed = _SIGNATURE.encode() in tail
        is_plain_page = b"/Creator (Matplotlib" in tail and b"/Count 1 " in tail
        return head.startswith(_MATPLOTLIB_PDF) and (is_signed or is_plain_page)
    start = head[:1024]
    if _SIGNATURE.encode() in start:
        return True
    if head.startswith(b"\x89PNG"):  # `imsave` tags photos too, but gives them 100 dpi
        has_our_dpi = any(_png_resolution(dpi) in start for dpi in _UNSIGNED_DPI)
        return has_our_dpi and b"Software\0Matplotlib" in start
    return head.startswith(b"<?xml") and b"<dc:title>Matplotlib" in start


def _png_resolution(dpi: int) -> bytes:
    per_metre = round(dpi / 0.0254)
    return b"pHYs" + 2 * per_metre.to_bytes(4)


FIGURE = Kind("a figure", _is_figure)


def write_figure(figure: "Figure", path: Path, dpi: int = 150, kind: Kind = FIGURE) -> None:
    suffix = path.suffix.lower()
    with output(path, kind) as file:
        figure.savefig(file, format=suffix[1:], dpi=dpi, **FIGURE_FORMATS[suffix])


def require_figures(folder: Path, patterns: tuple[str, ...]) -> None:
    """Refuse a folder in which a foreign file has a name that a figure may get."""
    require_replaceable(folder / patterns[0], FIGURE)  # the folder itself may be a file
    for pattern in patterns:
        for path in folder.glob(pattern):
            require_replaceable(path, FIGURE)


def write_array(values: "ArrayLike", path: Path) -> None:
    """Write an .npy file. NumPy ignores the signature, which follows the values."""
    import numpy as np  # `pcx --help` does without it

    np.save(buffer := io.BytesIO(), values)
    content, signature = buffer.getvalue(), _SIGNATURE.encode()

    def is_ours(earlier: Path) -> bool:
        return tail_of(earlier).endswith(signature) or earlier.read_bytes() == content

    with output(path, Kind("an array", is_ours)) as file:
        file.write(content + signature)
