"""What the report shows of a finding and of a class."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pcx.audit.findings import SHORTCUT, rows_of_finding
from pcx.concepts.explorer import Explorer
from pcx.concepts.factors.wording import HOW_TO_NAME, MACHINE_NAMES, main_factors
from pcx.concepts.figures import Figures
from pcx.data.display import Picture
from pcx.run.members import Members
from pcx.views.pictures import figure_uri, tile

_SAMPLES, _REFERENCES, _CONCEPTS, _MAIN = 8, 5, 6, 4


class Content:
    """Pictures are left out without the training samples, and heatmaps where there are none."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer, self.training = explorer, explorer.training
        self.store, self.fit, self.factors = explorer.store, explorer.fit, explorer.factors
        self._p_values = self.fit.training_p_values()
        self.has_pictures = self.training.has_pictures

    def finding(self, finding: Any) -> dict[str, Any]:
        rows = rows_of_finding(self.store, finding)[:_SAMPLES]
        heatmaps = []
        if finding.kind == SHORTCUT and self.has_pictures and self.explorer.has_heatmaps:
            for row, picture in zip(rows, self.training.pictures(rows), strict=True):
                inputs = self.training.inputs([row])
                heatmap = self.explorer.heatmaps(inputs, finding.concepts[:1], finding.label)[0]
                heatmaps.append(tile(picture, heatmap, self._name(row)))
        concept = self.fit.notes.concept(finding.concepts[0])
        extra = {"concept": concept, "has_page": finding.label in self.fit.prototypes.mixtures_}
        return {**finding._asdict(), "shown": self._samples(rows), "heatmaps": heatmaps, **extra}

    def class_page(self, label: int) -> dict[str, Any]:
        members, has_factors = self.explorer.members(label), self.factors.are_at_hand(label)
        predicted = np.flatnonzero(self.store.predictions == label)
        strangest = predicted[
            np.argsort(-self.fit.outlier_score[predicted], kind="stable")[:_SAMPLES]
        ]
        return {
            "name": members.name,
            "samples": len(members.rows),
            "sentence": self.factors.sentence(members) if has_factors else "",
            "prototypes": [self._prototype(members, k) for k in range(len(members.shares))],
            "evidence": self._factors(members) if has_factors else self._concepts(members),
            "map": self._map(label) if min(members.vectors.shape) > 1 else None,
            "outliers": [
                {**sample, "caption": f"p = {self._p_values[row]:.2g}"}
                for row, sample in zip(strangest, self._samples(strangest), strict=True)
            ],
        }

    def main_factors(self, label: int, page: dict[str, Any]) -> list[dict[str, Any]]:
        """For the front page: one picture of each of a class's main factors, with its caption."""
        if not page["sentence"]:
            return []
        shares = self.factors.of(label).of_class(self.explorer.members(label))[:-1]
        return [
            {**(page["evidence"][name.factor]["shown"] or [tile(None)])[0], "caption": caption}
            for name, caption in main_factors(self.factors.names(label), shares, _MAIN).items()
        ]

    def note_on_names(self) -> str:
        """Whose the names are, or how to get some."""
        if self.fit.naming:
            return f"{MACHINE_NAMES} They come from {self.fit.naming['encoder']}."
        if self.has_pictures and self.training.are_texts:
            return "A factor is called by the words on which it is strongest."
        return HOW_TO_NAME if len(self.store.description["input_shape"]) > 2 else ""

    def _prototype(self, members: Members, prototype: int) -> dict[str, Any]:
        if self.has_pictures:
            typical = self.factors.typical(members, prototype, _SAMPLES)
            shown = [tile(x.picture, None, self._name(x.row)) for x in typical]
            heatmaps = [tile(x.picture, x.heatmap) for x in typical if x.heatmap is not None]
        else:
            shown, heatmaps = self._samples(members.typical(prototype, _SAMPLES)), []
        return {
            "name": self.fit.notes.prototype(members.label, prototype),
            "share": members.shares[prototype],
            "description": self.factors.what_sets_apart(members, prototype),
            "shown": heatmaps if heatmaps and self.training.are_texts else shown,
            "heatmaps": [] if self.has_pictures and self.training.are_texts else heatmaps,
        }

    def _factors(self, members: Members) -> list[dict[str, Any]]:
        factors, names = self.factors.of(members.label), self.factors.names(members.label)
        count = _REFERENCES * self.has_pictures
        examples = self.factors.examples(members.label, list(range(len(names))), count)
        titles = [x.with_number() + " (context)" * bool(x.is_context) for x in names]
        shares = np.vstack([factors.of_class(members), factors.by_prototype(members)])[:, :-1]
        return _evidence(titles, list(examples.values()), shares)

    def _concepts(self, members: Members) -> list[dict[str, Any]]:
        """For a run that has no factors, and lacks the model or the samples to fit them."""
        concepts = members.top_concepts(-(-_CONCEPTS // len(members.means)))
        crops: dict[int, list[Picture]] = {concept: [] for concept in concepts}
        if self.has_pictures:
            crops = self.explorer.crops(concepts, label=members.label, count=_REFERENCES)
        shares = np.vstack([members.vectors.mean(0), members.means])[:, concepts]
        return _evidence(list(map(self.fit.notes.concept, concepts)), list(crops.values()), shares)

    def _map(self, label: int) -> str:
        figure = Figure((6.0, 3.4), layout="constrained")
        Figures(self.explorer).map(label, ax=figure.add_subplot()).set_title("")
        return figure_uri(figure, 120)

    def _name(self, row: int) -> str:
        files = self.store.files
        return f"sample {self.store.indices[row]}" if files is None else files[row]

    def _samples(self, rows: np.ndarray) -> list[dict[str, Any]]:
        pictures = self.training.pictures(rows) if self.has_pictures else [None] * len(rows)
        return [tile(x, None, self._name(row)) for row, x in zip(rows, pictures, strict=True)]


def _evidence(
    titles: list[str], examples: list[list[Picture]], shares: np.ndarray
) -> list[dict[str, Any]]:
    """The rows of a class's table. `shares` has a row for the class and for each prototype."""
    limit = np.abs(shares).max() or 1
    return [
        {"name": title, "shown": list(map(tile, shown)), "cells": [(x, x / limit) for x in cells]}
        for title, shown, cells in zip(titles, examples, shares.T, strict=True)
    ]
