"""One prediction beside a prototype."""

import html
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pcx.concepts.explorer import Explorer
from pcx.data.batches import Inputs, main_input
from pcx.prototypes.matching import compress
from pcx.run.members import Members
from pcx.run.verdict import judge

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL, OVER, UNDER, OPPOSING = "as usual", "over-used", "under-used", "opposing"
_UNUSUAL_DEVIATIONS = 2.0
_SHOWN = {USUAL: 2, OVER: 2, UNDER: 1, OPPOSING: 1}
_LEADS = {USUAL: "Used as usual", OVER: "Over-used", UNDER: "Under-used", OPPOSING: "Against it"}


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """How one input's concept vector differs from a prototype.

    Attributes
    ----------
    label, class_name, prototype
        What the input is compared with.
    predicted : str
        The name of the class that the model predicts.
    p_value, is_outlier
        As from `predict`. For another class or prototype, how well the input fits that one.
    distance : float
        The squared Mahalanobis distance, which is `single_concept + combination`.
    concepts : DataFrame
        A row for every concept: its `relevance` here, that of the `prototype`, their
        `difference`, its `usage`, its `single_concept` term and its whole part of the `distance`.
    """

    label: int
    class_name: str
    predicted: str
    prototype: int
    p_value: float
    is_outlier: bool
    distance: float
    single_concept: float
    combination: float
    concepts: pd.DataFrame
    _members: Members = field(kw_only=True)
    _inputs: Inputs = field(kw_only=True)
    _explorer: Explorer = field(kw_only=True)

    def _with_usage(self, usage: str) -> list[int]:
        concepts = self.concepts[self.concepts["usage"] == usage]
        if usage == USUAL:
            size = concepts[["relevance", "prototype"]].min(axis=1)
        else:
            size = concepts["difference"].abs()
        if usage == OVER:  # a concept that merely opposes less than usual is of little interest
            size = size[concepts["relevance"] > 0]
        return size[size > 0].sort_values(ascending=False, kind="stable").index.tolist()

    @property
    def as_usual(self) -> list[int]:
        """Concepts that support the class here as they do in the prototype, largest first."""
        return self._with_usage(USUAL)

    @property
    def over_used(self) -> list[int]:
        """Concepts over two of their usual deviations above the prototype, largest gap first."""
        return self._with_usage(OVER)

    @property
    def under_used(self) -> list[int]:
        """Concepts over two of their usual deviations below the prototype, largest gap first."""
        return self._with_usage(UNDER)

    @property
    def opposing(self) -> list[int]:
        """Concepts that speak against the class unusually strongly."""
        return self._with_usage(OPPOSING)

    @cached_property
    def shown(self) -> list[int]:
        """The concepts that the text and the figure name."""
        return [c for usage, count in _SHOWN.items() for c in self._with_usage(usage)[:count]]

    @cached_property
    def heatmaps(self) -> dict[int | None, np.ndarray]:
        """The heatmap of each concept shown, and under None that of the whole class."""
        maps = self._explorer.heatmaps(self._inputs, [{}, *self.shown], self.label)
        return dict(zip([None, *self.shown], maps, strict=True))

    @property
    def typical(self) -> np.ndarray:
        """The data set indices of the prototype's most typical training samples."""
        return self._explorer.store.indices[self._members.typical(self.prototype, 6)]

    def sentences(self) -> list[str]:
        """Put the comparison into words.

        Returns
        -------
        list of str
            The verdict, the main concepts of each usage, and the distance.
        """
        notes = self._explorer.fit.notes
        target = notes.prototype(self.label, self.prototype)
        share = self._members.shares[self.prototype]
        verdict = "is unusual" if self.is_outlier else "is ordinary"
        is_classification = not self._explorer.store.fingerprint.get("task")
        opening = "The model predicts" if is_classification else "The target is"
        lines = [
            f"{opening} {self.predicted}. Compared with {target} of {self.class_name} "
            f"({share:.0%} of that class), this input {verdict} (p={self.p_value:.2g})."
        ]
        for usage, lead in _LEADS.items():
            rows = self.concepts.loc[self._with_usage(usage)[: _SHOWN[usage]]]
            parts = [
                f"{notes.concept(c)} ({row.relevance:.1%} here, {row.prototype:.1%} usually)"
                for c, row in rows.iterrows()
            ]
            if parts:
                lines.append(f"{lead}: {' and '.join(parts)}.")
        mix = "unusual combinations add" if self.combination >= 0 else "usual combinations take off"
        lines.append(
            f"The squared distance is {self.distance:,.0f}: single concepts make "
            f"{self.single_concept:,.0f}, and {mix} {abs(self.combination):,.0f}."
        )
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(html.escape, self.sentences()))}</p>"

    def plot(self, references: int = 5) -> "Figure":
        """Draw the input, the prototype, and each concept's heatmap and reference samples.

        Parameters
        ----------
        references : int, default 5
            The number of training samples in each row.

        Returns
        -------
        Figure
        """
        from pcx.views.explanation import ConceptRow, plot_explanation

        explorer, training = self._explorer, self._explorer.training
        picture = training.display(main_input(self._inputs)[0])
        typical, crops = [], {}
        if training.has_pictures and references > 0:
            typical = training.pictures(self._members.typical(self.prototype, references))
            crops = explorer.crops(self.shown, count=references)
        rows = [
            ConceptRow(
                explorer.fit.notes.concept(concept),
                row.usage,
                row.relevance,
                row.prototype,
                self.heatmaps[concept],
                crops.get(concept, []),
            )
            for concept, row in self.concepts.loc[self.shown].iterrows()
        ]
        lines, name = self.sentences(), explorer.fit.notes.prototype(self.label, self.prototype)
        return plot_explanation(
            [lines[0], lines[-1]], picture, self.heatmaps[None], name, typical, rows
        )


def explain(
    explorer: Explorer, x: Any, class_: int | str | None, prototype: int | None, rate: float
) -> Explanation:
    """Compare one input with a prototype; by default with the nearest of its predicted class."""
    inputs, classes = explorer.model.one_input(x), explorer.store.classes
    prototypes = explorer.fit.prototypes
    target = explorer.target(inputs, None if class_ is None else classes.label(class_))
    members = explorer.members(target.label)
    labels, mixture = np.array([members.label]), prototypes.mixtures_[members.label]
    nearest = int(prototypes.match(labels, target.vector[None]).prototype[0])
    prototype = members.require_prototype(nearest if prototype is None else prototype)

    delta = compress(target.vector, prototypes.power) - mixture.means_[prototype]
    precision = mixture.precision_of(prototype)
    parts, single = delta * precision.times(delta), delta**2 * precision.own_terms()
    predicted = int(target.row.prediction[0])
    if (members.label, prototype) == (predicted, nearest):
        p_value = judge(target.row, None, explorer.fit, classes.names, rate).p_value[0]
    else:
        distance = np.array([max(parts.sum(), 0)])
        score = prototypes.scores_at(labels, distance, np.array([target.evidence]))
        p_value = prototypes.calibration_.p_values(score)[0]

    residuals = compress(members.vectors, prototypes.power) - mixture.means_[members.prototype]
    unusual = np.abs(delta) > _UNUSUAL_DEVIATIONS * np.sqrt(np.square(residuals).mean(0))
    difference = target.vector - members.means[prototype]
    opposing = -target.vector > members.means[prototype]  # "under-used" would mislead
    usage = np.select([~unusual, difference > 0, opposing], [USUAL, OVER, OPPOSING], UNDER)
    concepts = pd.DataFrame(
        {
            "relevance": target.vector,
            "prototype": members.means[prototype],
            "difference": difference,
            "usage": usage,
            "single_concept": single,
            "distance": parts,
        }
    )
    return Explanation(
        label=members.label,
        class_name=members.name,
        predicted=classes.names[predicted],
        prototype=prototype,
        p_value=float(p_value),
        is_outlier=bool(p_value <= rate),
        distance=float(parts.sum()),
        single_concept=float(single.sum()),
        combination=float(parts.sum() - single.sum()),
        concepts=concepts.rename_axis("concept"),
        _members=members,
        _inputs=inputs,
        _explorer=explorer,
    )
