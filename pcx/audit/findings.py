"""The results of an audit."""

import html
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcx.store.reader import RelevanceStore
from pcx.support.illustrated import Table

SHORTCUT, UNUSED, CONTEXT = "shortcut", "unused artifact", "context"
MISLABELLED, DUPLICATES, LEAK = "mislabelled", "duplicates", "test leak"
OUTLIERS, WEAK, SHARED = "outliers", "weak slice", "shared strategy"
DISTINCT, MISSING = "distinct group", "missing labels"
_SHOWN = 10


class Finding(NamedTuple):
    """One row of `Audit.findings`."""

    kind: str
    label: int
    class_name: str
    score: float
    size: int
    samples: np.ndarray
    concepts: list[int]
    prototypes: list[int]
    other_label: int | None
    sentence: str
    name: str
    p_value: float
    effect: float
    factor: int | None
    rows: np.ndarray


class Lead(NamedTuple):
    """A finding as a check states it, before it is ranked and tied to concepts."""

    kind: str
    label: int
    rows: np.ndarray  # in the store, the clearest first
    predicate: str  # what is said of the samples, as in "look like tench."
    p_value: float
    at_stake: float  # how many samples it can harm
    other_label: int | None = None
    effect: float = np.nan
    factor: int | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The findings of an audit, and what it has checked. `audit[0]` is the first finding.

    Attributes
    ----------
    findings : DataFrame
        A row for each, the most harmful first.

        - `kind`: "shortcut", "unused artifact", "distinct group", "context", "mislabelled",
          "missing labels", "duplicates", "test leak", "outliers", "weak slice" or "shared
          strategy".
        - `label`, `class_name`, `size`, and `samples`: data set indices, the clearest first.
        - `rows`: positions in the store, which say which of a sample's targets are meant.
        - `score`: the percentage of all samples that it can harm.
        - `p_value`: adjusted for all that was searched for findings of its kind.
        - `effect`: for what was transplanted, the share of other classes' samples that it turns
          into this class.
        - `other_label`: the likely right class, or the other one that is involved.
        - `concepts`, `prototypes`, `factor`: those that go with the samples.
        - `sentence`, and after `PCX.describe` a machine's `name` for what the samples show.
    checks : DataFrame
        A row for each `check`: whether it was `done`, and a `note` on how far, or why not.
    samples : DataFrame
        For each stored row: `p_label_error`, `is_label_error`, the `suggested` label, and the
        index that it is a `duplicate_of`.
    """

    findings: pd.DataFrame
    checks: pd.DataFrame = field(default_factory=pd.DataFrame)
    samples: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, place: int) -> pd.Series:
        return self.findings.iloc[place]

    def scope(self) -> list[str]:
        """Say in sentences what was checked, and what was not."""
        done = [f"{x.check} {x.note}".strip() for x in self.checks.itertuples() if x.done]
        lines = [f"Checked: {'; '.join(done)}."] if done else []
        left = (x for x in self.checks.itertuples() if not x.done)
        return lines + [f"Not checked: {x.check}. {x.note}" for x in left]

    def closing_lines(self) -> list[str]:
        """Give what follows the first ten findings when an audit is shown."""
        more = [f"... and {len(self) - _SHOWN:,} more in .findings"] if len(self) > _SHOWN else []
        return (more if len(self) else ["No findings in what was checked."]) + self.scope()

    def _lines(self) -> list[str]:
        top = enumerate(self.findings.head(_SHOWN).itertuples(), 1)
        return [
            f"{place}. [{row.kind}] {row.sentence}" for place, row in top
        ] + self.closing_lines()

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _repr_html_(self) -> str:
        pictures = self.findings.illustrator(self) if isinstance(self.findings, Table) else ""
        return pictures or "".join(f"<p>{html.escape(line)}</p>" for line in self._lines())


def rows_of_finding(store: RelevanceStore, finding: Any) -> np.ndarray:
    """The stored rows of a finding, the clearest first. Of an artifact, one for each sample."""
    if store.fingerprint.get("task") and hasattr(finding, "rows"):
        return np.asarray(finding.rows)
    is_candidate = store.targets == finding.label
    if store.task_name == "regression":  # an artifact may lie in several ranges of an output
        ranges = len(store.classes) // len(store.classes.outputs)
        is_candidate = store.numbers == finding.label // ranges
    candidates = np.flatnonzero(is_candidate)
    return candidates[store.indices[candidates].searchsorted(finding.samples)]
