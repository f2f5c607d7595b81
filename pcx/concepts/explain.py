"""One prediction beside a prototype."""

import html
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from pcx.concepts.explorer import Explorer, Target
from pcx.concepts.factors.comparison import FactorComparison, compare
from pcx.concepts.factors.wording import MACHINE_NAMES, leading, listed
from pcx.concepts.framing import Frame
from pcx.data.batches import Inputs
from pcx.data.classes import NO_CLASS
from pcx.data.rows import Rows
from pcx.data.tokens import Passage
from pcx.errors import DataError
from pcx.model.focus import Focus
from pcx.model.loading import class_names_in
from pcx.model.tasks import Regression
from pcx.prototypes.matching import NO_PROTOTYPE, compress
from pcx.run.members import Members
from pcx.run.verdict import judge
from pcx.run.wording import words_for

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pcx.views.explanation import EvidenceRow

USUAL, OVER, UNDER, OPPOSING = "as usual", "over-used", "under-used", "opposing"
_UNUSUAL_DEVIATIONS = 2.0
_SHOWN = {USUAL: 2, OVER: 2, UNDER: 1, OPPOSING: 1}
_LEADS = {USUAL: "Used as usual", OVER: "Over-used", UNDER: "Under-used", OPPOSING: "Against it"}


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What one prediction rests on, and how that differs from a prototype.

    Attributes
    ----------
    label, class_name, prototype
        What the input is compared with. A class without prototypes has the prototype -1.
    predicted : str
        The name of the class that the model predicts.
    p_value, is_outlier, reason, outside_output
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
    reason: str
    outside_output: int
    distance: float
    single_concept: float
    combination: float
    concepts: pd.DataFrame
    _members: Members | None = field(kw_only=True)
    _row: Rows = field(kw_only=True)
    _focus: Focus = field(kw_only=True)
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
        """The main concepts of each usage."""
        return [c for usage, count in _SHOWN.items() for c in self._with_usage(usage)[:count]]

    @cached_property
    def heatmaps(self) -> dict[int | None, np.ndarray]:
        """The heatmap of each concept shown, and under None that of the whole class."""
        maps = self._explorer.heatmaps(self._inputs, [{}, *self.shown], self._focus)
        return dict(zip([None, *self.shown], maps, strict=True))

    @property
    def typical(self) -> np.ndarray:
        """The data set indices of the prototype's most typical training samples."""
        return self._explorer.store.indices[self._typical_rows(6)]

    def _typical_rows(self, count: int) -> np.ndarray:
        members = self._members
        return np.zeros(0, int) if members is None else members.typical(self.prototype, count)

    @cached_property
    def _comparison(self) -> FactorComparison | None:
        factors = self._explorer.factors
        if self._members is None or not factors.are_at_hand(self.label):
            return None
        return compare(factors, self._inputs, self._focus, self._members, self.prototype)

    @property
    def factors(self) -> pd.DataFrame:
        """A row for each factor: its `share` here, its `usual` one, and so its `usage`."""
        self._explorer.factors.of(self.label)  # says what is missing, if it cannot be fitted
        assert self._comparison is not None
        return self._comparison.table

    @cached_property
    def factor_maps(self) -> np.ndarray:
        """Where each factor counts, as (factors, *positions of the input)."""
        if self._comparison is not None and self._comparison.maps is not None:
            return self._comparison.maps
        return self._explorer.factors.maps(self._inputs, self._focus)

    def sentences(self) -> list[str]:
        """Put the comparison into words.

        Returns
        -------
        list of str
            What the prediction rests on, the verdict, and what counts more or less than usual.
            They speak of concepts only if the run has no factors, and cannot fit them.
        """
        comparison, headline = self._comparison, self._opening()
        if comparison is None:
            return [f"{headline}.", self._verdict(), *self._concept_sentences()]
        if not (grounds := comparison.grounds()):
            headline += f", and no factor speaks for {self.class_name}"
        elif self.class_name == self.predicted:
            headline += f", mainly from {grounds}"
        else:
            headline += f". What speaks for {self.class_name} is mainly {grounds}"
        lines = [f"{headline}.{self._main_parts()}", self._verdict(), *comparison.sentences()]
        if any(name.is_guess for name in comparison.names):
            lines.append(MACHINE_NAMES)
        return lines

    def _main_parts(self) -> str:
        """The words of a text, or the columns of a table, that count most."""
        training = self._explorer.training
        picture = training.picture(self._inputs) if training.can_draw(self._inputs) else None
        columns = self._explorer.store.description.get("columns")
        if isinstance(picture, Passage):
            parts = picture.with_heatmap(self.factor_maps.sum(0)).words()
        elif columns and self._explorer.has_heatmaps_of(self._inputs):
            parts = list(zip(columns, self.factor_maps.sum(0).tolist(), strict=True))
        else:
            return ""
        weights = {f"'{part.strip()}'": x for part, x in sorted(parts, key=lambda each: each[1])}
        main = leading(weights, 3)
        return f" That comes most from {listed(main)}." if main else ""

    def _opening(self) -> str:
        if self._explorer.store.task_name != "classification":
            return self._what_is_found()
        if self.outside_output < 0:
            return f"The model predicts {self.predicted}"
        names, output = class_names_in(self._explorer.model.module), self.outside_output
        best = f"{names[output]} ({output})" if names and output < len(names) else output
        return (
            f"The model's best output is {best}, which is none of the run's classes. Among those "
            f"it prefers {self.predicted}"
        )

    def _what_is_found(self) -> str:
        task, row = self._explorer.store.task_name, self._row
        sureness = f"({expit(row.column('log_odds')[0]):.0%} sure)"
        if row.value is not None:
            regression = self._explorer.model.task
            assert isinstance(regression, Regression) and regression.references is not None
            reference = regression.references[self.label // regression.ranges]
            side = "above" if regression.sides[self.label] > 0 else "below"
            return f"The model predicts {row.value[0]:.4g}, {side} the reference {reference:.4g}"
        if self.predicted == NO_CLASS:
            return "The model predicts no label"
        return {
            "multilabel": f"The model predicts the label {self.predicted} {sureness}",
            "embedding": f"The embedding lies nearest to {self.predicted}",
            "detection": f"The model takes this box for {self.predicted} {sureness}",
            "segmentation": f"The model takes this region for {self.predicted} {sureness}",
        }.get(task, f"The target is {self.predicted}")

    def _verdict(self) -> str:
        verdict = "is unusual" if self.is_outlier else "is ordinary"
        verdict += f" (p={self.p_value:.2g}){self.reason and ': '}{self.reason}"
        it = "input" if self._row.box is None else words_for(self._explorer.store).one
        if self._members is None:
            return f"{self.class_name} has no prototypes. By the other tests, this {it} {verdict}."
        target = self._explorer.fit.notes.prototype(self.label, self.prototype)
        share = self._members.shares[self.prototype]
        return (
            f"Compared with {target} of {self.class_name} ({share:.0%} of that class), this {it} "
            f"{verdict}."
        )

    def _concept_sentences(self) -> list[str]:
        notes, lines = self._explorer.fit.notes, []
        for usage, lead in _LEADS.items():
            rows = self.concepts.loc[self._with_usage(usage)[: _SHOWN[usage]]]
            parts = [
                f"{notes.concept(c)} ({row.relevance:.1%} here, {row.prototype:.1%} usually)"
                for c, row in rows.iterrows()
            ]
            if parts:
                lines.append(f"{lead}: {' and '.join(parts)}.")
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(html.escape, self.sentences()))}</p>"

    def plot(self, references: int = 5, of: Literal["factors", "concepts"] = "factors") -> "Figure":
        """Draw the input, the prototype, and where each main factor lies, with its examples.

        Parameters
        ----------
        references : int, default 5
            The number of training samples in each row.
        of : {"factors", "concepts"}, default "factors"
            With "concepts", the rows show the single channels that drive the verdict.

        Returns
        -------
        Figure
        """
        from pcx.views.explanation import plot_explanation

        if of not in ("factors", "concepts"):
            raise DataError(f"of must be 'factors' or 'concepts', not {of!r}.")
        training, notes = self._explorer.training, self._explorer.fit.notes
        frame, count = training.frame(self._inputs, self._row), references * training.has_pictures
        close = frame.close()
        typical = training.close_ups(self._typical_rows(count))
        if of == "factors" and self._comparison is not None:
            kind, lines, whole = "factor", self.sentences(), self.factor_maps.sum(0)
            rows = self._factor_rows(self._comparison, close, count)
        else:
            kind, lines, whole = "concept", [self._verdict()], self.heatmaps[None]
            lines = [f"{self._opening()}.", *lines] if self._members is None else lines
            rows = self._concept_rows(close, count)
        name = notes.prototype(self.label, self.prototype)
        return plot_explanation(lines, frame.picture, frame.cut(whole), name, typical, rows, kind)

    def _factor_rows(
        self, comparison: FactorComparison, frame: Frame, count: int
    ) -> list["EvidenceRow"]:
        from pcx.views.explanation import EvidenceRow

        shown = comparison.shown()
        examples = self._explorer.factors.examples(self.label, shown, count)
        return [
            EvidenceRow(
                comparison.names[k].caption(),
                row.usage,
                row.share,
                row.usual,
                frame.picture,
                frame.cut(self.factor_maps[k]),
                examples[k],
            )
            for k, row in comparison.table.loc[shown].iterrows()
        ]

    def _concept_rows(self, frame: Frame, count: int) -> list["EvidenceRow"]:
        from pcx.views.explanation import EvidenceRow

        crops = self._explorer.crops(self.shown, count=count) if count else {}
        return [
            EvidenceRow(
                self._explorer.fit.notes.concept(concept),
                row.usage,
                row.relevance,
                row.prototype,
                frame.picture,
                frame.cut(self.heatmaps[concept]),
                crops.get(concept, []),
            )
            for concept, row in self.concepts.loc[self.shown].iterrows()
        ]


def explain(
    explorer: Explorer, inputs: Inputs, focus: Focus, prototype: int | None, rate: float
) -> Explanation:
    """Compare one input with a prototype; by default with the nearest of its predicted class."""
    classes, prototypes = explorer.store.classes, explorer.fit.prototypes
    target = explorer.target(inputs, focus)
    if not (target.label in prototypes.mixtures_ or explorer.fit.tests.needs_prototypes):
        return _without_prototype(explorer, inputs, target, rate)
    members = explorer.members(target.label)
    labels, mixture = np.array([members.label]), prototypes.mixtures_[members.label]
    nearest = int(prototypes.match(labels, target.vector[None]).prototype[0])
    prototype = members.require_prototype(nearest if prototype is None else prototype)

    delta = compress(target.vector, prototypes.power) - mixture.means_[prototype]
    precision = mixture.precision_of(prototype)
    parts, single = delta * precision.times(delta), delta**2 * precision.own_terms()
    predicted = int(target.row.prediction[0])
    if (members.label, prototype) == (predicted, nearest):
        verdict = judge(target.row, None, explorer.fit, classes.names, rate)
        p_value, reason = verdict.p_value[0], verdict.reason[0]
    else:
        distance = np.array([max(parts.sum(), 0)])
        score = prototypes.scores_at(labels, distance, np.array([target.evidence]))
        p_value, reason = prototypes.calibration_.p_values(score)[0], ""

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
        reason=reason,
        outside_output=int(target.row.column("outside_output")[0]),
        distance=float(parts.sum()),
        single_concept=float(single.sum()),
        combination=float(parts.sum() - single.sum()),
        concepts=concepts.rename_axis("concept"),
        _members=members,
        _row=target.row,
        _focus=target.focus,
        _inputs=inputs,
        _explorer=explorer,
    )


def _without_prototype(
    explorer: Explorer, inputs: Inputs, target: Target, rate: float
) -> Explanation:
    """A rare class of a detector, say, still has a verdict and a heatmap."""
    names = explorer.store.classes.names
    verdict = judge(target.row, None, explorer.fit, names, rate)
    columns = ["relevance", "prototype", "difference", "usage", "single_concept", "distance"]
    concepts = pd.DataFrame({"relevance": target.vector, "usage": ""}).reindex(columns=columns)
    return Explanation(
        label=target.label,
        class_name=names[target.label],
        predicted=names[target.label],
        prototype=NO_PROTOTYPE,
        p_value=float(verdict.p_value[0]),
        is_outlier=bool(verdict.is_outlier[0]),
        reason=verdict.reason[0],
        outside_output=-1,
        distance=np.nan,
        single_concept=np.nan,
        combination=np.nan,
        concepts=concepts.rename_axis("concept"),
        _members=None,
        _row=target.row,
        _focus=target.focus,
        _inputs=inputs,
        _explorer=explorer,
    )
