"""Filling templates, and writing pages."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pcx.errors import StoreError
from pcx.support.files import replacing


def page_path(path: Path) -> Path:
    """Return the path of the page for a file or folder name, and make its folder."""
    if path.suffix.lower() not in (".html", ".htm"):
        if path.suffix and not path.is_dir():
            raise StoreError(f"A report is an .html file or a folder, not {path}.")
        path = path / "index.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("pcx.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = lambda share, digits=0: f"{share:.{digits}%}"
    return templates


def render(template: str, /, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def write_page(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "replace"))
