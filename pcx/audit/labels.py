"""The probability that each label is wrong, from the stored features and with no retraining."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_predict

from pcx.audit.features import in_blocks, main_directions
from pcx.audit.neighbours import nearest
from pcx.audit.noise import Noise
from pcx.audit.probe import FOLDS, Probe
from pcx.data.rows import Rows

_RIVALS = 5  # the classes besides its label that are considered for a sample
_NEIGHBOURS, _DIRECTIONS = 20, 64
_FITS_ITS_LABELS, _HIDDEN_FROM = 0.9, 0.4
_LEAST_PROBABILITY = 0.25
_SMALLEST_KIND, _LARGEST_POOL = 2 * FOLDS, 1000


class LabelErrors(NamedTuple):
    p_error: np.ndarray
    suggested: np.ndarray  # the likeliest other class
    is_error: np.ndarray
    depth: str  # the deepest that was trusted


def label_errors(rows: Rows, groups: np.ndarray, classes: int, depths: list[str]) -> LabelErrors:
    """Judge labelled rows of two classes or more. A group is of one sample and its copies."""
    folds = np.random.default_rng(0).permutation(groups.max() + 1)[groups] % FOLDS
    probes = [Probe(rows, depth, folds, classes) for depth in depths]
    candidates, scores = _probed(rows, probes)

    def noise_by(count: int) -> Noise:
        """By the first `count` depths."""
        votes = _votes(rows, depths[count - 1], candidates, groups)
        sizes = np.bincount(rows.label, minlength=classes)[candidates]
        witnesses = np.dstack([scores[:, :, :count], np.log(votes + 0.5), np.log(sizes + 0.5)])
        return Noise.fitted(witnesses - witnesses[:, :1], candidates, classes)

    trusted = len(depths)
    found = noise_by(trusted)
    # Features that have memorised the labels hide the errors that the depth before still shows.
    if trusted > 1 and np.mean(found.probabilities.argmax(1) == 0) >= _FITS_ITS_LABELS:
        earlier = noise_by(trusted - 1)
        if found.rates.sum() < _HIDDEN_FROM * earlier.rates.sum() - 1 / len(rows):
            found, trusted = _with_ranks_of(earlier, found), trusted - 1
    after = found.given_the_label()
    suggested = candidates[np.arange(len(rows)), 1 + after[:, 1:].argmax(1)]
    p_error = after[:, 1:].sum(1)
    p_error *= 1 - _predictability(rows, depths[:trusted], p_error, suggested)
    return LabelErrors(p_error, suggested, best_flags(p_error), depths[trusted - 1])


def _probed(rows: Rows, probes: list[Probe]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's label and likeliest rivals, and their scores as (rows, candidates, probes)."""
    candidates, scores = [], []
    for part in in_blocks(rows):
        of_all = np.stack([probe.scores(part) for probe in probes], 2)
        deepest = of_all[:, :, -2:]
        merits = (deepest / (deepest.std((0, 1)) + 1e-12)).sum(2)
        merits[np.arange(len(merits)), rows[part].label] = np.inf
        candidates.append(np.argsort(-merits, axis=1)[:, : 1 + _RIVALS])
        scores.append(np.take_along_axis(of_all, candidates[-1][..., None], 1))
    return np.concatenate(candidates), np.concatenate(scores)


def _votes(rows: Rows, depth: str, candidates: np.ndarray, groups: np.ndarray) -> np.ndarray:
    neighbours, _ = nearest(main_directions(rows, depth, _DIRECTIONS), _NEIGHBOURS)
    is_no_copy = groups[neighbours] != groups[:, None]
    return ((rows.label[neighbours][:, None] == candidates[..., None]) & is_no_copy[:, None]).sum(2)


def _with_ranks_of(earlier: Noise, memorised: Noise) -> Noise:
    """A network learns wrong labels last, so those that it is least sure of stay suspect."""
    doubt = rankdata(memorised.probabilities[:, 1:].sum(1)) / len(memorised.probabilities)
    probabilities = earlier.probabilities.copy()
    probabilities[:, 1:] *= 4 * doubt[:, None] ** 3  # one on average
    return earlier._replace(probabilities=probabilities / probabilities.sum(1, keepdims=True))


def _predictability(
    rows: Rows, depths: list[str], p_error: np.ndarray, suggested: np.ndarray
) -> np.ndarray:
    """How surely each suspect can be told from the true samples of its suggested class.

    Wrong labels fall on ordinary samples of that class. Where the suspects are a kind of their
    own, such as negated sentences, it is the model that fails.
    """
    found, suspects = np.zeros(len(rows)), np.flatnonzero(p_error > _LEAST_PROBABILITY)
    pairs = pd.DataFrame({"label": rows.label[suspects], "other": suggested[suspects]})
    for (_, other), places in pairs.groupby(["label", "other"]).indices.items():
        if len(places) < _SMALLEST_KIND:
            continue
        ordinary = np.flatnonzero((rows.label == other) & (p_error < 0.1))[:_LARGEST_POOL]
        if len(ordinary) < _SMALLEST_KIND:
            continue
        pool = np.r_[suspects[places], ordinary]
        is_suspect = np.arange(len(pool)) < len(places)
        x = np.hstack([main_directions(rows[pool], depth, 16) for depth in depths])
        probe = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1)
        sureness = cross_val_predict(probe, x, is_suspect, cv=FOLDS, method="decision_function")
        # The share of pairs of a suspect and an ordinary sample that are told apart.
        area = np.mean(sureness[is_suspect, None] > sureness[~is_suspect])
        found[suspects[places]] = np.clip((area - 0.95) / 0.04, 0, 1)
    return found


def best_flags(p_error: np.ndarray) -> np.ndarray:
    """Flag as many as give the best expected F1."""
    ordered = -np.sort(-p_error)
    expected = 2 * ordered.cumsum() / (np.arange(1, len(ordered) + 1) + ordered.sum())
    return p_error >= max(ordered[expected.argmax()], _LEAST_PROBABILITY)
