"""Factors of boxes and regions that draw on what lies around them."""

from collections.abc import Iterator

import numpy as np

from pcx.audit.findings import CONTEXT, Lead
from pcx.run.fit import Fit
from pcx.run.members import members_of
from pcx.store.reader import RelevanceStore

# A context share comes from a few targets, so only a plain case is listed.
_LARGE, _MOSTLY = 0.1, 0.75


def measured_classes(fit: Fit) -> list[int]:
    return [c for c in fit.factors.labels() if fit.factors[c].context_shares is not None]


def context_of(store: RelevanceStore, fit: Fit, label: int) -> Iterator[Lead]:
    factors, members = fit.factors[label], members_of(store, fit, label)
    assert factors.context_shares is not None
    shares = factors.of_class(members)[: len(factors)]
    for factor in np.flatnonzero((shares >= _LARGE) & (factors.context_shares >= _MOSTLY)).tolist():
        strengths = factors.strengths()[:, factor]
        clearest = np.argsort(-strengths)[: np.sum(strengths >= strengths.max() / 2)]
        predicate = (
            f"clearly show factor {factor}, which has {shares[factor]:.0%} of the class's "
            f"relevance. It loses {factors.context_shares[factor]:.0%} of that when all around "
            "them is blanked."
        )
        rows = members.rows[factors.sample[clearest]]
        yield Lead(CONTEXT, label, rows, predicate, np.nan, len(rows) / 4, factor=factor)
