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
from pcx.views.pictures import tile

CLASSES_IN_ONE_FILE = 30
_FINDINGS_SHOWN, _CLASSES_WITH_PICTURES = 30, 200


def write_report(path: Path, explorer: Explorer, summary: Summary, audit: Audit) -> Path:
    path = page_path(path)
    content, labels = Content(explorer), list(explorer.fit.prototypes.mixtures_)
    findings = [content.finding(row) for row in audit.findings.head(_FINDINGS_SHOWN).itertuples()]
    folder = path.with_name(f"{path.stem}_classes") if len(labels) > CLASSES_IN_ONE_FILE else None
    note_on_names = content.note_on_names()
    pages, main_factors = {}, {}
    for label in progress_bar("Writing the report", explorer.model.progress, labels):
        of_class = audit.findings[audit.findings["label"] == label].itertuples()
        values = content.class_page(label)
        page = render("class.html", **values, findings=list(of_class), names=note_on_names)
        main_factors[label] = content.main_factors(label, values)
        if len(labels) > _CLASSES_WITH_PICTURES:
            main_factors[label] = [
                tile(None) | {"caption": x["caption"]} for x in main_factors[label]
            ]
        if folder is None:
            pages[label] = Markup(page)
        else:  # a script, since browsers do not let a page on disk fetch other files
            folder.mkdir(exist_ok=True)
            write_page(folder / f"{label}.js", f"showClass({label}, {json.dumps(page)});")
    counts = audit.findings["label"].value_counts().to_dict()
    classes = [
        {
            **row,
            "findings": counts.get(row["label"], 0),
            "factors": main_factors.get(row["label"], []),
        }
        for row in summary.classes.to_dict("records")
    ]
    page = render(
        "report.html",
        summary=summary.lines,
        findings=findings,
        total=len(audit),
        classes=classes,
        names=note_on_names,
        pages=pages,
        folder=quote(folder.name) if folder else "",
        has_pictures=content.has_pictures,
    )
    write_page(path, page)
    return path
