"""Writing the report: one file, or for many classes a page that loads each on demand."""

import json
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pcx.analysis.audit import Audit
from pcx.errors import StoreError
from pcx.explanation.explorer import Explorer
from pcx.progress import progress_bar
from pcx.report.content import Content
from pcx.store.files import replacing
from pcx.summary import Summary

CLASSES_IN_ONE_FILE = 30
_FINDINGS_SHOWN = 30


def write_report(path: Path, explorer: Explorer, summary: Summary, audit: Audit) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        if path.suffix and not path.is_dir():
            raise StoreError(f"A report is an .html file or a folder, not {path}.")
        path = path / "index.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    templates = Environment(
        loader=PackageLoader("pcx.report"), autoescape=True, undefined=StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    templates.filters["percent"] = lambda share, digits=0: f"{share:.{digits}%}"
    content, labels = Content(explorer), list(explorer.fit.bank.mixtures)
    findings = [content.finding(row) for row in audit.findings.head(_FINDINGS_SHOWN).itertuples()]
    folder = path.with_name(f"{path.stem}_classes") if len(labels) > CLASSES_IN_ONE_FILE else None
    pages = {}
    for label in progress_bar("Writing the report", explorer.progress, labels):
        own = audit.findings[audit.findings["label"] == label].itertuples()
        page = templates.get_template("class.html").render(
            content.class_page(label), findings=list(own)
        )
        if folder is None:
            pages[label] = Markup(page)
        else:  # a script, since browsers do not let a page on disk fetch other files
            folder.mkdir(exist_ok=True)
            _write(folder / f"{label}.js", f"showClass({label}, {json.dumps(page)});")
    counts = audit.findings["label"].value_counts()
    classes = [
        {**row, "findings": counts.get(row["label"], 0)}
        for row in summary.classes.to_dict("records")
    ]
    page = templates.get_template("report.html").render(
        summary=summary.lines, findings=findings, total=len(audit), classes=classes, pages=pages,
        folder=quote(folder.name) if folder else "", has_pictures=content.has_pictures,
    )  # fmt: skip
    _write(path, page)
    return path


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "replace"))
