"""Factors of a class's context, such as the grass under a golf ball, as artifacts to test."""

import numpy as np
import torch

from pcx.artifacts.groups import Groups
from pcx.artifacts.imitation import DONORS, Imitation
from pcx.artifacts.observer import Observer, at_size
from pcx.artifacts.pasting import Paste
from pcx.data.classes import NO_CLASS
from pcx.run.fit import Fit
from pcx.run.members import members_of
from pcx.store.reader import RelevanceStore

_CLEAR = 0.5  # of the clearest sample's presence


def context_factors(store: RelevanceStore, fit: Fit) -> list[tuple[int, int, float]]:
    """The label, number and share of each factor of context, the largest first."""
    found = []
    for label in fit.factors.labels():
        factors = fit.factors[label]
        if (
            store.classes.names[label] != NO_CLASS
            and factors.has_grid
            and any(factors.is_context or ())
        ):
            shares = factors.of_class(members_of(store, fit, label))
            found += [
                (label, k, float(shares[k])) for k, x in enumerate(factors.is_context or ()) if x
            ]
    return sorted(found, key=lambda each: -each[2])


def context_paste(
    observer: Observer, store: RelevanceStore, fit: Fit, label: int, factor: int
) -> tuple[np.ndarray, Imitation]:
    """The samples that show a factor clearly, and a transplant of the places where they do."""
    factors = fit.factors[label]
    strengths = factors.strengths()[:, factor]
    clearest: np.ndarray = np.argsort(-strengths)[
        : max(3, (strengths >= _CLEAR * strengths.max()).sum())
    ]
    rows = members_of(store, fit, label).rows.take(factors.sample)
    samples: np.ndarray = store.indices.take(rows.take(clearest))
    presence = torch.from_numpy(factors.presence[clearest[:DONORS], factor].astype(np.float32))
    presence = at_size(presence[:, None], observer.positions)
    peaks = presence.amax(list(range(1, presence.ndim)), keepdim=True)
    # Covering a recipient changes its prediction too, so the control pastes from other classes.
    lacks_it = Groups(store, observer.extractor.task).lack(label, store.sample_indices)
    others = np.random.default_rng(0).permutation(store.sample_indices[lacks_it])[:DONORS]
    masks = (presence > _CLEAR * peaks).float()
    paste = Paste(observer.load(samples[:DONORS]), masks, False, "context", observer.load(others))
    return samples, Imitation(observer, paste, 1.0)
