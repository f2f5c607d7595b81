"""The front end as one script, and as a page that opens from disk."""

import html
import json
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from pcx.errors import StoreError
from pcx.support.outputs import Kind, head_of, output, require_replaceable

BLOCK = 128  # the rows whose pictures, or details, make one part
_SCRIPTS = ("elements", "samples", "grid", "map", "overview", "classes", "sample", "app", "hosts")
_GENERATOR = '<meta name="generator" content="pcx report'
REPORT = Kind("a report", lambda path: _GENERATOR.encode() in head_of(path)[:1024])
_PART = Kind(  # format 1 has the second
    "a part of a report", lambda path: head_of(path).startswith((b"pcxPart(", b"showClass("))
)
_PART_FILES = "*-[0-9]*.js", "[0-9]*.js", "columns.js", "map.js"


@cache
def front_end() -> str:
    """A module that has `run`, `render` and the hosts, and fetches nothing."""
    folder = files("pcx.views") / "front"
    scripts = [(folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS]
    style = json.dumps((folder / "style.css").read_text("utf-8"))
    return "\n".join([f"const STYLE = {style};", *scripts])


def as_json(content: Any) -> str:
    """JSON that cannot end the script that it stands in."""
    text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c")


def page(title: str, host: str, data: Any = None) -> str:
    """A whole page. `host` is the JavaScript that makes its host, perhaps from `data`."""
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
{_GENERATOR}, format 2">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{html.escape(title)}</title>
</head>
<body style="margin: 0; height: 100dvh">
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="data">{as_json(data)}</script>
<script type="module">{front_end()}
const data = JSON.parse(document.getElementById("data").textContent);
run(document.body, {host});
</script>
</body>
</html>
"""


def page_path(path: Path) -> Path:
    """Return the path of the page for a file or folder name, if a report may be written there."""
    if path.suffix.lower() not in (".html", ".htm"):
        if path.suffix and not path.is_dir():
            raise StoreError(f"A report is an .html file or a folder, not {path}.")
        path = path / "index.html"
    require_replaceable(path, REPORT)
    for part in [_folder_of(path) / "map.js", *_parts_beside(path)]:
        require_replaceable(part, _PART)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _folder_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}_classes")


def _parts_beside(path: Path) -> set[Path]:
    return {part for pattern in _PART_FILES for part in _folder_of(path).glob(pattern)}


def write_report(
    path: Path, overview: dict[str, Any], parts: Iterable[tuple[str, Any]], in_one_file: bool
) -> Path:
    """Write the page. Its other parts go into it, or into a folder beside it."""
    path = page_path(path)
    folder, inside, outdated = _folder_of(path), {"overview": overview}, _parts_beside(path)
    for name, content in parts:
        if in_one_file:
            inside[name] = content
        else:
            folder.mkdir(exist_ok=True)
            file = folder / f"{name.replace('/', '-')}.js"
            _write(file, f"pcxPart({as_json(name)},{as_json(content)});", _PART)
            outdated.discard(file)
    data = {"parts": inside, "folder": "" if in_one_file else folder.name, "block": BLOCK}
    _write(path, page(overview["title"], "fileHost(data)", data), REPORT)
    for file in outdated:  # they would pass on pictures of another run
        file.unlink()
    return path


def _write(path: Path, text: str, kind: Kind) -> None:
    with output(path, kind) as file:
        file.write(text.encode("utf-8", "replace"))
