"""Filling templates, and writing pages."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pcx.errors import StoreError
from pcx.support.outputs import Kind, head_of, output, require_replaceable

_GENERATOR = b'<meta name="generator" content="pcx report'
REPORT = Kind("a report", lambda path: _GENERATOR in head_of(path)[:1024])
_CLASS_PAGE = Kind("a page of a report", lambda path: head_of(path).startswith(b"showClass("))


def page_path(path: Path) -> Path:
    """Return the path of the page for a file or folder name, if a report may be written there."""
    if path.suffix.lower() not in (".html", ".htm"):
        if path.suffix and not path.is_dir():
            raise StoreError(f"A report is an .html file or a folder, not {path}.")
        path = path / "index.html"
    require_replaceable(path, REPORT)
    classes = path.with_name(f"{path.stem}_classes")
    for page in [classes / "0.js", *classes.glob("[0-9]*.js")]:
        require_replaceable(page, _CLASS_PAGE)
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
    templates.filters["percent"] = lambda share, digits=0: f"{share:z.{digits}%}"
    return templates


def render(template: str, /, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def write_page(path: Path, text: str) -> None:
    with output(path, _CLASS_PAGE if path.suffix == ".js" else REPORT) as file:
        file.write(text.encode("utf-8", "replace"))
