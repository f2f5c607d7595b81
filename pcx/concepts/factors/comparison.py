"""One input's factors beside those of a prototype."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pcx.concepts.factors import wording
from pcx.concepts.factors.factors import Factors
from pcx.concepts.factors.wording import FactorName
from pcx.data.batches import Inputs
from pcx.model.focus import Focus
from pcx.run.members import Members

USUAL, MORE, LESS = "as usual", "more than usual", "less than usual"
_UNUSUAL_DEVIATIONS, _LEAST_GAP = 2.0, 0.04
_PLAIN_GAP = 0.25  # is never called usual, however much a factor varies
_LARGE_REMAINDER = 0.2
_MAIN, _UNUSUAL = 3, 2  # how many of each are shown


class FactorComparison(NamedTuple):
    """`table` has a row for each factor: its `share` here, its `usual` one, and so its `usage`."""

    table: pd.DataFrame
    names: list[FactorName]
    remainder: float
    maps: np.ndarray | None

    def unusual(self) -> list[int]:
        """The factors that count more or less than usual, the largest gap first."""
        gaps = self.table.loc[self.table["usage"] != USUAL, "difference"].abs()
        return gaps.sort_values(ascending=False, kind="stable").index[:_UNUSUAL].tolist()

    def shown(self) -> list[int]:
        """The largest factors, the largest of the context, and the unusual ones."""
        table = self.table.sort_values("share", key=abs, ascending=False, kind="stable")
        context = table.index[table["is_context"].fillna(False) & (table["share"] >= 0.03)]
        main = table.index[table["share"].abs() >= min(0.01, table["share"].abs().max())]
        return list(dict.fromkeys([*main[:_MAIN], *context[:1], *self.unusual()]))

    def grounds(self) -> str:
        """What the evidence mainly rests on."""
        shares = self.table["share"].to_numpy()
        return wording.listed(wording.main_factors(self.names, shares, _MAIN).values())

    def sentences(self) -> list[str]:
        """What is unusual in it."""
        lines = []
        for factor, row in self.table.loc[self.unusual()].iterrows():
            name = self.names[factor]
            title = f"Factor {factor}" + (f", {name}," if name.name else "")
            usage = "speaks against the class" if row.share < min(row.usual, -0.02) else ""
            lines.append(
                f"{title} {usage or f'counts {row.usage}'}: {wording.percent(row.share)} here, "
                f"{wording.percent(row.usual)} usually."
            )
        if abs(self.remainder) >= _LARGE_REMAINDER:
            lines.insert(0, f"{abs(self.remainder):.0%} of its relevance fits no factor.")
        return lines or ["No factor counts clearly more or less than usual."]


def compare(
    factors: Factors, inputs: Inputs, focus: Focus, members: Members, prototype: int
) -> FactorComparison:
    found, use = factors.of(members.label), factors.on_input(inputs, focus)
    means, names = found.by_prototype(members)[:, :-1], factors.names(members.label)
    residuals = found.shares[:, :-1] - means[members.prototype[found.sample]]
    difference = use.shares[:-1] - means[prototype]
    limit = np.clip(_UNUSUAL_DEVIATIONS * residuals.std(0), _LEAST_GAP, _PLAIN_GAP)
    table = pd.DataFrame(
        {
            "name": [each.name for each in names],
            "is_context": pd.array([each.is_context for each in names], "boolean"),
            "share": use.shares[:-1],
            "usual": means[prototype],
            "difference": difference,
            "usage": np.select([difference > limit, difference < -limit], [MORE, LESS], USUAL),
        }
    )
    return FactorComparison(table.rename_axis("factor"), names, float(use.shares[-1]), use.maps)
