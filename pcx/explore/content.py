"""The parts of a run that the front end asks for by name, as plain values."""

import base64
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pcx.audit.findings import Audit, rows_of_finding
from pcx.concepts.explorer import Explorer
from pcx.concepts.factors.wording import HOW_TO_NAME, MACHINE_NAMES
from pcx.data.labels import NO_LABEL
from pcx.errors import DataError
from pcx.explore.classes import ClassPages
from pcx.explore.space import Space
from pcx.model.stored import can_explain
from pcx.run.summary import Summary
from pcx.run.wording import words_for
from pcx.views.pictures import Tile, spotlight, tile

Json = dict[str, Any]
_NO_PICTURES = (
    "There are no pictures, since the training samples were not given or cannot be drawn."
)


class Content:
    """Pictures are left out without the training samples. Rows are positions in the store."""

    def __init__(self, explorer: Explorer, summary: Summary, audit: Audit, model_name: str) -> None:
        self.explorer, self.training = explorer, explorer.training
        self.store, self.fit = explorer.store, explorer.fit
        self._summary, self._audit, self._model_name = summary, audit, model_name
        self.has_pictures = self.training.has_pictures
        self.is_text = self.has_pictures and self.training.are_texts
        self.classes = ClassPages(explorer, self.has_pictures)
        self.space = Space(self.store.rows(self.fit.layers))
        self.findings = list(audit.findings.itertuples())
        self.finding_rows = [rows_of_finding(self.store, each) for each in self.findings]

    def part(self, name: str) -> Any:
        kind, _, number = name.partition("/")
        single = {"overview": self.overview, "columns": self.columns, "map": lambda: self.map}
        if name in single:
            return single[name]()
        place = int(number) if number.isdecimal() else -1
        if kind == "finding" and 0 < place <= len(self.findings):
            return self.finding(place - 1)
        if kind in ("class", "card") and 0 <= place < len(self.store.classes):
            return self.classes.page(place) if kind == "class" else self.classes.card(place)
        raise DataError("There is no such page.")

    def overview(self) -> Json:
        description = self.store.description
        root = description["root"] or ""
        data = (
            f"the images in {root.rstrip('/').rpartition('/')[2]}" if root else "its training data"
        )
        has_model = self.explorer.model.model is not None
        words = words_for(self.store)
        notes = [words.caveat, "" if self.has_pictures else _NO_PICTURES]
        return {
            "title": f"What {self._model_name} has learned from {data}",
            "lines": [*self._summary.lines, *filter(None, notes)],
            "words": words._asdict(),
            "rowsAreSamples": self.store.task_name in ("classification", "embedding"),
            "findings": [self._listed(place, x) for place, x in enumerate(self.findings, 1)],
            "scope": self._audit.scope(),
            "classes": self._class_list(),
            "names": self._note_on_names(),
            "namedFactors": self.classes.named_factors(),
            "notes": self._notes(),
            "root": f"{root}/" if root else "",
            "hasPictures": self.has_pictures,
            "isText": self.is_text,
            "hasModel": has_model,
            "takesFiles": has_model and len(description["input_shape"]) == 3,
            "canSearch": bool(self.fit.naming),
        }

    def _listed(self, number: int, finding: Any) -> Json:
        return {
            "number": number,
            "kind": finding.kind,
            "label": int(finding.label),
            "other": None if pd.isna(finding.other_label) else int(finding.other_label),
            "size": int(finding.size),
            "sentence": finding.sentence,
            "effect": None if np.isnan(finding.effect) else finding.effect,
            "p": None if np.isnan(finding.p_value) else finding.p_value,
            "prototypes": finding.prototypes,
        }

    def _class_list(self) -> list[Json]:
        store, names = self.store, self.store.classes.names
        sizes = np.bincount(store.targets, minlength=len(names))
        is_known = store.labels != NO_LABEL
        known = np.bincount(store.targets, is_known, len(names))
        right = np.bincount(store.targets, store.is_correct & is_known, len(names))
        has_labels = store.fingerprint["target"] == "label" and (store.labels >= 0).any()
        findings = np.bincount([int(x.label) for x in self.findings], minlength=len(names))
        prototypes = self._summary.classes.set_index("label")["prototypes"].to_dict()
        folders = store.description.get("folders") or []
        ids = folders if len(folders) == len(names) and has_labels else names
        return [
            {
                "label": label,
                "name": name,
                "id": "" if ids[label] == name else ids[label],
                "samples": int(sizes[label]),
                "accuracy": right[label] / known[label] if has_labels and known[label] else None,
                "findings": int(findings[label]),
                "prototypes": int(prototypes.get(label, 0)),
                "isMinor": self.classes.is_minor(label),
                "hasCard": bool(prototypes.get(label)) and self.classes.may_have_factors(label),
            }
            for label, name in enumerate(names)
        ]

    def _note_on_names(self) -> str:
        """Whose the names are, or how to get some."""
        if self.fit.naming:
            return f"{MACHINE_NAMES} They come from {self.fit.naming['encoder']}."
        if self.is_text:
            return "A factor is called by the words on which it is strongest."
        return HOW_TO_NAME if len(self.store.description["input_shape"]) > 2 else ""

    def _notes(self) -> list[Json]:
        notes, indices = self.fit.notes, self.store.indices
        tables = {"mark": notes.sample_marks, "name": notes.sample_names, "label": notes.new_labels}
        rows = np.flatnonzero(np.isin(indices, [key for x in tables.values() for key in x]))
        return [
            {"row": row, **{name: x.get(int(indices[row]), "") for name, x in tables.items()}}
            for row in rows.tolist()
        ]

    def columns(self) -> Json:
        store, judged = self.store, self._audit.samples
        arrays = {
            "index": store.indices,
            "label": store.targets,
            "predicted": store.predictions,
            "prototype": self.fit.prototype,
            "p_value": self.fit.training_p_values(),
            "p_label_error": judged["p_label_error"].to_numpy(float),
            "suggested": judged["suggested"].where(judged["is_label_error"], -1).to_numpy(int),
        }
        if store.fingerprint.get("task"):
            arrays |= {"target": store.numbers, "given": store.labels}
        if (values := store.rows().value) is not None:
            arrays["value"] = values
        files = None if store.files is None else store.files.tolist()
        return {"arrays": {name: _packed(x) for name, x in arrays.items()}, "files": files}

    @cached_property
    def map(self) -> Json:
        x, y = self.space.map(len(np.unique(self.store.targets))).T
        return {"x": _packed(x), "y": _packed(y)}

    def finding(self, place: int) -> Json:
        finding, rows = self.findings[place], self.finding_rows[place]
        places = self.fit.search.places_of(finding.samples) if self.fit.search else []
        if self.has_pictures and self.store.has("samples/box"):
            frames = self.training.frames(rows[: len(places)])
            places = [frame.cut(x) for frame, x in zip(frames, places, strict=False)]
        factors = self.classes.factors_of(finding.label, rows, finding.factor)
        return {"rows": rows.tolist(), "heats": list(map(spotlight, places)), "factors": factors}

    def findings_with(self, row: int) -> list[int]:
        return self._findings_by_row.get(row, [])

    @cached_property
    def _findings_by_row(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for number, rows in enumerate(self.finding_rows, 1):
            for row in rows.tolist():
                found.setdefault(row, []).append(number)
        return found

    def tiles(self, rows: list[int]) -> list[Tile | None]:
        if not self.has_pictures:
            return [None] * len(rows)
        return [tile(picture) for picture in self.training.close_ups(rows)]

    @cached_property
    def can_explain(self) -> bool:
        return self.has_pictures and can_explain(self.explorer.model)


def _packed(values: np.ndarray) -> Json:
    kind = "float32" if values.dtype.kind == "f" else "int32"
    content = values.astype(np.dtype(kind).newbyteorder("<")).tobytes()
    return {"type": kind, "bytes": base64.b64encode(content).decode()}
