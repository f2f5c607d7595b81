"""What the front end shows of one class: its factors, prototypes and outliers."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import normalize

from pcx.concepts.explorer import Explorer
from pcx.concepts.factors.wording import FactorName, main_factors
from pcx.run.members import Members
from pcx.views.pictures import heat, tile

Json = dict[str, Any]
_SAMPLES, _EXAMPLES, _CONCEPTS, _MAIN, _SIMILAR = 8, 6, 8, 5, 6
_ALIKE = 0.4  # the cosine from which two classes are said to share a factor
_CLEARLY_MORE = 0.05


def title_of(name: FactorName) -> str:
    return name.with_number() + (" (context)" if name.is_context else "")


class ClassPages:
    def __init__(self, explorer: Explorer, has_pictures: bool) -> None:
        self._explorer, self._factors, self._has_pictures = explorer, explorer.factors, has_pictures
        self._store, self._fit = explorer.store, explorer.fit
        self._listed = set(self._factors.listed())

    def is_minor(self, label: int) -> bool:
        """Whether a class has too few boxes or regions for its factors to be fitted unasked."""
        is_listed = label in self._listed or label in self._fit.factors
        return self._store.has("samples/box") and not is_listed

    def may_have_factors(self, label: int) -> bool:
        can_fit = self._explorer.training.are_at_hand and self._explorer.model.model is not None
        return (can_fit and not self.is_minor(label)) or label in self._fit.factors

    def has_factors(self, label: int) -> bool:
        is_wanted = label in self._fit.prototypes.mixtures_ and not self.is_minor(label)
        return is_wanted and self._factors.are_at_hand(label)

    def card(self, label: int) -> list[Json]:
        """For the front page: one picture of each of the class's main factors."""
        if not self.has_factors(label):
            return []
        shares = self._factors.of(label).of_class(self._factors.members(label))[:-1]
        main = main_factors(self._factors.names(label), shares, _MAIN)
        examples = self._factors.examples(label, [x.factor for x in main], int(self._has_pictures))
        return [
            {
                "tile": next(map(tile, examples[name.factor]), None),
                "caption": caption,
                "address": f"/factor/{label}/{name.factor}",
            }
            for name, caption in main.items()
        ]

    def page(self, label: int) -> Json:
        predicted = np.flatnonzero(self._store.predictions == label)
        strangest = predicted[np.argsort(-self._fit.outlier_score[predicted])[:_SAMPLES]]
        page: Json = {"factors": [], "concepts": [], "prototypes": []}
        page |= {"outliers": strangest.tolist(), "outlierP": self._p_values[strangest].tolist()}
        if label not in self._fit.prototypes.mixtures_:
            return page
        members = self._factors.members(label)
        if self.has_factors(label):
            page["factors"] = self._factor_list(members)
        elif not self.is_minor(label):
            page["concepts"] = self._concept_list(members)
        page["prototypes"] = [self._prototype(members, k) for k in range(len(members.shares))]
        return page

    @cached_property
    def _p_values(self) -> np.ndarray:
        return self._fit.training_p_values()

    def _factor_list(self, members: Members) -> list[Json]:
        label, count = members.label, _EXAMPLES if self._has_pictures else 0
        factors, rows = self._factors.of(label), self._factors.rows(label)
        names = self._factors.names(label)
        crops = self._factors.examples(label, list(range(len(factors))), count)
        shares, by_prototype = factors.of_class(members), factors.by_prototype(members)
        return [
            {
                "factor": k,
                "title": title_of(name),
                "share": float(shares[k]),
                "context": self._factors.context_share(label, k),
                "byPrototype": by_prototype[:, k].tolist(),
                "examples": [
                    {"tile": tile(crop), "row": int(rows[place])}
                    for crop, place in zip(
                        crops[k], factors.best_examples(k, count, members), strict=True
                    )
                ],
                "rows": rows[np.argsort(-factors.shares[:, k])].tolist(),
                "similar": self._similar(label, k),
            }
            for k, name in enumerate(names)
        ]

    def _concept_list(self, members: Members) -> list[Json]:
        shares = members.vectors.mean(0)
        return [
            {"title": self._fit.notes.concept(concept), "share": float(shares[concept])}
            for concept in np.argsort(-np.abs(shares))[:_CONCEPTS].tolist()
        ]

    def _prototype(self, members: Members, prototype: int) -> Json:
        rows, heats = members.typical(prototype, _SAMPLES).tolist(), []
        has_factors = self.has_factors(members.label)
        if self._has_pictures and has_factors:
            typical = self._factors.typical(members, prototype, _SAMPLES)
            rows = [int(each.row) for each in typical]
            heats = [heat(x.heatmap, x.picture) for x in typical if x.heatmap is not None]
        return {
            "title": self._fit.notes.prototype(members.label, prototype),
            "share": float(members.shares[prototype]),
            "description": self._factors.what_sets_apart(members, prototype) if has_factors else "",
            "rows": rows,
            "heats": heats,
        }

    def _similar(self, label: int, factor: int) -> list[Json]:
        """In each other class, the factor that points most nearly the same way."""
        if label not in self._directions[0][:, 0]:  # an explanation has fitted it since
            del self._directions
        owners, directions = self._directions
        (own,) = np.flatnonzero((owners == (label, factor)).all(1))
        cosines = directions @ directions[own]
        found: dict[int, Json] = {}
        for place in np.argsort(-cosines)[: np.sum(cosines >= _ALIKE)]:
            other, theirs = owners[place].tolist()
            found.setdefault(
                other, {"label": other, "factor": theirs, "cosine": float(cosines[place])}
            )
        return [each for other, each in found.items() if other != label][:_SIMILAR]

    @cached_property
    def _directions(self) -> tuple[np.ndarray, np.ndarray]:
        labels = [c for c in self._fit.prototypes.mixtures_ if self.has_factors(c)]
        owners: list[tuple[int, int]] = []
        parts: list[Any] = []
        for label in labels:
            factors = self._factors.of(label)
            owners += [(label, k) for k in range(len(factors))]
            parts.append(factors.concepts if factors.directions is None else factors.directions)
        joined = np.concatenate(parts)
        if joined.ndim == 1:  # they are concepts of the user's basis, and alike only if the same
            joined = joined[:, None] == np.unique(joined)
        unit = normalize(joined.astype(np.float32))
        return np.array(owners), normalize(unit - unit.mean(0))  # all have much in common

    def named_factors(self) -> list[Json]:
        """Those that a search can find by their name."""
        named = {label for label, _ in self._fit.notes.factor_names}
        found = []
        for label in self._fit.factors.labels():
            if label in named or self._fit.factors[label].names:
                shares = self._factors.of(label).of_class(self._factors.members(label))
                found += [
                    {
                        "label": label,
                        "factor": k,
                        "title": title_of(name),
                        "share": float(shares[k]),
                    }
                    for k, name in enumerate(self._factors.names(label))
                    if name.name
                ]
        return sorted(found, key=lambda each: -each["share"])

    def factors_of(self, label: int, rows: np.ndarray, named: Any) -> list[Json]:
        """The factor that a finding names, or else those that its samples use more than others."""
        if not self.has_factors(label):
            return []
        shares = self._factors.of(label).shares[:, :-1]
        inside, chosen = np.isin(self._factors.rows(label), rows), []
        if not pd.isna(named):
            chosen = [int(named)]
        elif 1 < inside.sum() < len(inside):
            excess = shares[inside].mean(0) - shares[~inside].mean(0)
            chosen = [k for k in np.argsort(-excess)[:2].tolist() if excess[k] >= _CLEARLY_MORE]
        return [{"factor": k, "title": title_of(self._factors.names(label)[k])} for k in chosen]

    def kept_maps(self, label: int) -> dict[int, np.ndarray]:
        """The coarse heatmaps that the run has of a class's sample, by row."""
        if not (self.has_factors(label) and self._factors.of(label).has_grid):
            return {}
        maps = self._factors.of(label).relevance.sum(1, np.float32)
        return dict(zip(self._factors.rows(label).tolist(), maps, strict=True))
