"""One verdict on whether many new samples are, as a whole, like the ordinary ones."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from pcx.data.classes import ClassMap
from pcx.errors import DataError, MismatchError
from pcx.prototypes.matching import NO_PROTOTYPE
from pcx.prototypes.scores.combined import CombinedScore
from pcx.results import Prediction
from pcx.run.fit import Fit
from pcx.run.held_out import Reference

FEWEST_SAMPLES = 10
_LEVEL = 0.05
# Cross-fitted training samples stand in for new ones only roughly, so changes up to these are not
# counted: a shift of ranks by a quarter of a deviation, and a share times 1.25. What cannot be
# trusted is given more room.
_RANK_TOLERANCE, _SHARE_TOLERANCE = 0.07, 0.25
_TAIL = 0.05


@dataclass(frozen=True, repr=False, eq=False)
class Drift:
    """Whether a batch of predictions differs from ordinary data, and in what.

    Attributes
    ----------
    p_value : float
        How often ordinary data would differ at least this much, in anything that is tested.
    has_drifted : bool
        Whether that is at most 0.05.
    table : DataFrame
        A row for each thing that is tested, the clearest change first: its `kind` ("test",
        "outliers", "class" or "prototype") and `name`, its value in the `reference` and `now`, its
        `p_value`, corrected for the number of rows, and whether it `has_moved`. Tests have their
        median, in standard deviations of the training samples, and all else has a share.
    """

    p_value: float
    has_drifted: bool
    table: pd.DataFrame

    def _headline(self) -> str:
        verdict = "The data has drifted" if self.has_drifted else "No drift is found"
        return f"{verdict} (p={self.p_value:.2g})."

    def _moved(self) -> pd.DataFrame:
        return self.table[self.table["has_moved"]].drop(columns="has_moved").head(12).round(3)

    def __repr__(self) -> str:
        table = [self._moved().to_string(index=False)] if self.has_drifted else []
        return "\n".join([self._headline(), *table])

    def _repr_html_(self) -> str:
        table = self._moved().to_html(index=False) if self.has_drifted else ""
        return f"<p>{html.escape(self._headline())}</p>{table}"


def drift(results: Sequence[Prediction], fit: Fit, classes: ClassMap) -> Drift:
    """Compare predictions with the fit's reference."""
    names, known = classes.names, pd.Index(classes.in_data_labels(np.arange(len(classes))))
    labels = known.get_indexer(np.concatenate([np.atleast_1d(each.label) for each in results]))
    if len(labels) < FEWEST_SAMPLES:
        raise DataError(f"Drift is judged on {FEWEST_SAMPLES} samples or more, not {len(labels)}.")
    if any(result.test_names != tuple(fit.tests.names) for result in results):
        raise MismatchError("These predictions are those of another run. Pass this run's own.")
    new = Reference(
        labels,
        np.concatenate([np.atleast_1d(result.prototype) for result in results]),
        np.vstack([result.tests for result in results]),
    )
    reference = fit.reference
    is_exact = reference.tests is not fit.training_tests
    doubt = np.zeros_like(fit.tests.trust) if is_exact else 1 - fit.tests.trust
    share_tolerance = 0.0 if is_exact else _SHARE_TOLERANCE + 2 * doubt[0]
    families = [
        _moved_tests(reference, new, fit.tests.names, None if is_exact else doubt),
        _more_outliers(reference, new, fit.tests, is_exact),
        _moved_classes(reference, new, names, share_tolerance),
        _moved_prototypes(reference, new, names, 2 * share_tolerance),
    ]
    families = [family for family in families if len(family)]
    for family in families:  # Bonferroni's correction, with an equal part for each kind
        family["p_value"] = (family["p_value"] * len(family) * len(families)).clip(upper=1)
    table = pd.concat(families).sort_values("p_value", kind="stable", ignore_index=True)
    table["has_moved"] = table["p_value"] <= _LEVEL
    return Drift(float(table["p_value"].iloc[0]), bool(table["has_moved"].iloc[0]), table)


def _rows(kind: str, names: Sequence[str], *columns: np.ndarray) -> pd.DataFrame:
    values = dict(zip(("reference", "now", "p_value"), columns, strict=True))
    return pd.DataFrame({"kind": kind, "name": names, **values})


def _moved_tests(
    reference: Reference, new: Reference, names: list[str], doubt: np.ndarray | None
) -> pd.DataFrame:
    """Mann and Whitney's test of each column, beyond its tolerance."""
    old, now = reference.tests, new.tests
    tolerance = np.zeros(len(names))
    if doubt is not None:
        tolerance += _RANK_TOLERANCE / 2  # the input's statistics are not fitted
        tolerance[: len(doubt)] = _RANK_TOLERANCE + 0.5 * doubt
    ranks = stats.rankdata(np.vstack([now, old]), axis=0)[: len(now)]
    share_higher = (ranks.mean(0) - (len(now) + 1) / 2) / len(old)
    error = np.sqrt((len(old) + len(now) + 1) / (12 * len(old) * len(now)))
    p_values = 2 * stats.norm.sf((np.abs(share_higher - 0.5) - tolerance) / error)
    return _rows("test", names, np.median(old, 0), np.median(now, 0), p_values)


def _more_outliers(
    reference: Reference, new: Reference, score: CombinedScore, is_exact: bool
) -> pd.DataFrame:
    """A few very strange samples hardly move a median."""
    old, now = (score.combined(each.tests, is_exact) for each in (reference, new))
    threshold = np.quantile(old, 1 - _TAIL, method="lower")
    counts = [np.array([np.sum(scores > threshold)]) for scores in (old, now)]
    tolerance = 0.0 if is_exact else 0.8  # false alarms reach 9 % without held-out data
    p_value = _p_of_rise(counts[0], len(old), counts[1], len(now), tolerance)
    return _rows("outliers", ["the strangest"], counts[0] / len(old), counts[1] / len(now), p_value)


def _moved_classes(
    reference: Reference, new: Reference, names: list[str], tolerance: float
) -> pd.DataFrame:
    old, now = (np.bincount(x.label[x.label >= 0], minlength=len(names)) for x in (reference, new))
    seen = np.flatnonzero(old + now)
    sizes = len(reference.label), len(new.label)
    return _moved_shares("class", [names[c] for c in seen], old[seen], now[seen], sizes, tolerance)


def _moved_prototypes(
    reference: Reference, new: Reference, names: list[str], tolerance: float
) -> pd.DataFrame:
    """Each prototype's share of its class, for classes that have several."""
    old, now = (
        pd.DataFrame({"label": x.label, "prototype": x.prototype})[x.prototype != NO_PROTOTYPE]
        for x in (reference, new)
    )
    counts = pd.concat({"old": old.value_counts(), "now": now.value_counts()}, axis=1).fillna(0)
    totals = counts.groupby("label").transform("sum")
    has_several = counts.groupby("label")["old"].transform("size") > 1
    kept = has_several & (totals > 0).all(axis=1)
    titles = [f"prototype {k} of {names[label]}" for label, k in counts[kept].index]
    old_counts, new_counts = counts[kept].to_numpy().T
    return _moved_shares(
        "prototype", titles, old_counts, new_counts, tuple(totals[kept].to_numpy().T), tolerance
    )


def _moved_shares(
    kind: str, names: list[str], old: np.ndarray, now: np.ndarray, sizes: tuple, tolerance: float
) -> pd.DataFrame:
    old_size, new_size = sizes
    rise = _p_of_rise(old, old_size, now, new_size, tolerance)
    fall = _p_of_rise(now, new_size, old, old_size, tolerance)
    return _rows(kind, names, old / old_size, now / new_size, 2 * np.minimum(rise, fall))


def _p_of_rise(
    old: np.ndarray, old_size: float, now: np.ndarray, new_size: float, tolerance: float
) -> np.ndarray:
    """Given their sum, the chance of so many cases now, if their rate has risen by `tolerance`."""
    exposure = new_size * (1 + tolerance)
    return stats.binom.sf(now - 1, old + now, exposure / (exposure + old_size))
