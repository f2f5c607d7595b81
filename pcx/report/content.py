"""What the report shows of a finding and of a class."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pcx.audit.faults import SHORTCUT
from pcx.audit.findings import rows_of_finding
from pcx.concepts.explorer import Explorer
from pcx.concepts.figures import Figures
from pcx.views.pictures import figure_uri, picture_uri

_SAMPLES, _REFERENCES, _CONCEPTS = 8, 4, 6


class Content:
    """Pictures are left out without the training samples, and heatmaps where there are none."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer, self.training = explorer, explorer.training
        self.store, self.fit = explorer.store, explorer.fit
        self._p_values = self.fit.training_p_values()
        self.has_pictures = self.training.has_pictures

    def finding(self, finding: Any) -> dict[str, Any]:
        rows = rows_of_finding(self.store, finding)[:_SAMPLES]
        samples, heatmaps = self._samples(rows), []
        if finding.kind == SHORTCUT and self.has_pictures and self.explorer.has_heatmaps:
            for row, picture, sample in zip(
                rows, self.training.pictures(rows), samples, strict=True
            ):
                inputs = self.training.inputs([row])
                heatmap = self.explorer.heatmaps(inputs, finding.concepts[:1], finding.label)[0]
                heatmaps.append({**sample, "uri": picture_uri(picture, heatmap)})
        concept = self.fit.notes.concept(finding.concepts[0])
        extra = {"concept": concept, "has_page": finding.label in self.fit.prototypes.mixtures_}
        return {**finding._asdict(), "shown": samples, "heatmaps": heatmaps, **extra}

    def class_page(self, label: int) -> dict[str, Any]:
        members, notes = self.explorer.members(label), self.fit.notes
        concepts = members.top_concepts(-(-_CONCEPTS // len(members.means)))
        crops = (
            self.explorer.crops(concepts, label=label, count=_REFERENCES)
            if self.has_pictures
            else {}
        )
        predicted = np.flatnonzero(self.store.predictions == label)
        strangest = predicted[
            np.argsort(-self.fit.outlier_score[predicted], kind="stable")[:_SAMPLES]
        ]
        p_values = self._p_values[strangest]
        limit = np.abs(members.means[:, concepts]).max() or 1
        return {
            "name": members.name,
            "samples": len(members.rows),
            "prototypes": [
                {
                    "name": notes.prototype(label, k),
                    "share": share,
                    "shown": self._samples(members.typical(k, _SAMPLES)),
                }
                for k, share in enumerate(members.shares)
            ],
            "concepts": [
                {
                    "name": notes.concept(concept),
                    "shown": [
                        {"uri": picture_uri(crop), "name": ""} for crop in crops.get(concept, [])
                    ],
                    "cells": [(share, share / limit) for share in members.means[:, concept]],
                }
                for concept in concepts
            ],
            "map": self._map(label) if min(members.vectors.shape) > 1 else None,
            "outliers": [
                {**sample, "caption": f"p = {p_value:.2g}"}
                for sample, p_value in zip(self._samples(strangest), p_values, strict=True)
            ],
        }

    def _map(self, label: int) -> str:
        figure = Figure((6.0, 3.4), layout="constrained")
        Figures(self.explorer).map(label, ax=figure.add_subplot()).set_title("")
        return figure_uri(figure, 120)

    def _samples(self, rows: np.ndarray) -> list[dict[str, Any]]:
        files, indices = self.store.files, self.store.indices
        names = [f"sample {indices[row]}" if files is None else files[row] for row in rows]
        if not self.has_pictures:
            return [{"name": name, "uri": None} for name in names]
        uris = map(picture_uri, self.training.pictures(rows))
        return [{"name": name, "uri": uri} for name, uri in zip(names, uris, strict=True)]
