"""Writing the report: one file, or for many classes a page that loads each on demand."""

import json
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from pcx.audit.findings import Audit
from pcx.concepts.explorer import Explorer
from pcx.report.content import Content
from pcx.run.summary import Summary
from pcx.support.progress import progress_bar
from pcx.views.pages import page_path, render, write_page

CLASSES_IN_ONE_FILE = 30
_FINDINGS_SHOWN = 30


def write_report(path: Path, explorer: Explorer, summary: Summary, audit: Audit) -> Path:
    path = page_path(path)
    content, labels = Content(explorer), list(explorer.fit.prototypes.mixtures_)
    findings = [content.finding(row) for row in audit.findings.head(_FINDINGS_SHOWN).itertuples()]
    folder = path.with_name(f"{path.stem}_classes") if len(labels) > CLASSES_IN_ONE_FILE else None
    pages = {}
    for label in progress_bar("Writing the report", explorer.model.progress, labels):
        of_class = audit.findings[audit.findings["label"] == label].itertuples()
        page = render("class.html", **content.class_page(label), findings=list(of_class))
        if folder is None:
            pages[label] = Markup(page)
        else:  # a script, since browsers do not let a page on disk fetch other files
            folder.mkdir(exist_ok=True)
            write_page(folder / f"{label}.js", f"showClass({label}, {json.dumps(page)});")
    counts = audit.findings["label"].value_counts()
    classes = [
        {**row, "findings": counts.get(row["label"], 0)}
        for row in summary.classes.to_dict("records")
    ]
    page = render(
        "report.html",
        summary=summary.lines,
        findings=findings,
        total=len(audit),
        classes=classes,
        pages=pages,
        folder=quote(folder.name) if folder else "",
        has_pictures=content.has_pictures,
    )
    write_page(path, page)
    return path
