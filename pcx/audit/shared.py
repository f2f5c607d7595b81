"""Classes that the model recognises by the same concepts."""

from collections.abc import Iterator

import numpy as np
from sklearn.preprocessing import normalize

from pcx.audit.findings import SHARED, Lead
from pcx.data.classes import NO_CLASS
from pcx.prototypes.crossfit import FEW_SAMPLES
from pcx.prototypes.matching import compress
from pcx.run.fit import Fit
from pcx.run.members import members_of
from pcx.store.reader import RelevanceStore

_SHARED_FROM = 0.8  # the cosine of two prototypes


def shared_strategies(store: RelevanceStore, fit: Fit) -> Iterator[Lead]:
    """For each class, its prototype that is most like one of a later class, if very much so."""
    mixtures, names = fit.prototypes.mixtures_, store.classes.names
    sizes = np.bincount(store.targets[store.is_correct], minlength=len(names))
    each = {
        c: compress(mixtures.means(c), 1 / fit.prototypes.power).astype(np.float32)
        for c in mixtures
        if names[c] != NO_CLASS and sizes[c] >= FEW_SAMPLES
    }
    if not each:
        return
    owners = np.array([(c, k) for c, means in each.items() for k in range(len(means))])
    means = normalize(np.vstack(list(each.values())))
    for label in each:
        cosines = means[owners[:, 0] == label] @ means.T * (owners[:, 0] > label)
        prototype, place = np.unravel_index(cosines.argmax(), cosines.shape)
        if cosines.max() >= _SHARED_FROM:
            (other, theirs), members = owners[place].tolist(), members_of(store, fit, label)
            predicate = (
                f"form prototype {prototype}, which rests on the same concepts as prototype "
                f"{theirs} of {names[other]} (cosine {cosines.max():.2f})."
            )
            rows = members.typical(int(prototype), len(members.rows))
            yield Lead(SHARED, label, rows, predicate, np.nan, 0, other)
