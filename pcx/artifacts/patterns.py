"""Patterns that part of one class has, and that other samples lack. Arrays in, arrays out.

A view is (samples, channels, *cells). Whitened, it is (samples, places, channels).
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.stats import hypergeom

from pcx.artifacts.gaps import FEWEST, widest_gap

SEEDS = 5  # the patterns that are followed up in one view of one class
_TRIED_VECTORS, _MOST_SALIENT, _SALIENT = 300, 8, 40
_FOLDS, _ROUNDS = 5, 4
_CLEAR_GAP, _FEW_WITHOUT = 1e-3, 20
_WINSORISED_SPREAD = 0.82  # of a Gaussian whose outer tenths are drawn in


class Whitening(NamedTuple):
    """Makes usual vectors alike in all directions, so that rare ones stand out."""

    centre: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, view: np.ndarray) -> Self:
        points = _by_place(view[:: max(1, view[:, 0].size // 20_000)]).reshape(-1, view.shape[1])
        centre, spread = points.mean(0), points.std(0)
        spread = spread + 0.1 * spread.mean() + 1e-12
        standard = (points - centre) / spread
        variances, axes = np.linalg.eigh((standard.T @ standard).astype(float) / len(points))
        ridge = 0.01 + 0.3 * points.shape[1] / len(points)
        matrix = (axes / np.sqrt(variances.clip(0) + ridge) / spread[:, None]).astype(np.float32)
        usual = np.median(np.linalg.norm((points[:2_000] - centre) @ matrix, axis=1))
        return cls(centre, matrix / np.float32(usual or 1))

    def __call__(self, view: np.ndarray) -> np.ndarray:
        """Long vectors keep little more than their direction, so that contrast counts little."""
        centred = _by_place(view) - self.centre
        white = (centred.reshape(-1, len(self.centre)) @ self.matrix).reshape(centred.shape)
        white /= np.sqrt(np.einsum("spc,spc->sp", white, white) + 1)[..., None]
        return white

    def salient(self, view: np.ndarray) -> np.ndarray:
        """Only each sample's most unusual places, from the most unusual on."""
        white = self(view)
        places = np.argsort(-np.einsum("spc,spc->sp", white, white), axis=1)[:, :_SALIENT]
        return white[np.arange(len(white))[:, None], places]


def _by_place(view: np.ndarray) -> np.ndarray:
    return view.reshape(*view.shape[:2], -1).transpose(0, 2, 1).astype(np.float32, copy=False)


class Pattern(NamedTuple):
    direction: np.ndarray
    threshold: float
    scores: np.ndarray  # of the class's samples, each by a direction that was found without it
    others: np.ndarray  # the scores of the other classes' samples
    p_gap: float

    @property
    def members(self) -> np.ndarray:
        return self.scores > self.threshold

    @property
    def separation(self) -> float:
        return separation(self.scores, self.members)

    @property
    def p_class(self) -> float:
        """The chance that shuffled labels would put so many of its samples in the class."""
        inside, outside = self.members.sum(), (self.others > self.threshold).sum()
        total = len(self.scores) + len(self.others)
        return float(hypergeom.sf(inside - 1, total, inside + outside, len(self.scores)))


def separation(scores: np.ndarray, members: np.ndarray) -> float:
    """The distance between the two groups' means, in their typical standard deviation."""
    inside, outside = scores[members], scores[~members]
    spread = np.sqrt((inside.var() + outside.var()) / 2 + 1e-12)
    return float((inside.mean() - outside.mean()) / spread)


def responses(white: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Project every place on one direction, or on each column of several."""
    flat = white.reshape(-1, white.shape[2]) @ directions
    return flat.reshape(*white.shape[:2], *directions.shape[1:])


def find_patterns(own: np.ndarray, others: np.ndarray) -> list[Pattern]:
    """Both are the salient places of a view: in the class, and in the other classes."""
    metric = _metric(others[:, 0]) if others.shape[1] == 1 else None  # with one place it is fixed
    found = (_refined(own, others, *seed, metric) for seed in _seeds(own, others))
    distinct = {each.members.tobytes(): each for each in found if each is not None}
    return list(distinct.values())


def pattern_of(own: np.ndarray, others: np.ndarray, members: np.ndarray) -> Pattern | None:
    """Follow up a group that another view has shown."""
    direction = own[members].mean((0, 1)) - others.mean((0, 1))
    return _refined(own, others, _unit(direction), members)


def _seeds(own: np.ndarray, others: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Find unusual vectors that recur in the class more closely than anywhere else."""
    own, others = own[:, :_MOST_SALIENT], others[:, :_MOST_SALIENT]
    tried = _unit(own.transpose(1, 0, 2).reshape(-1, own.shape[2])[:_TRIED_VECTORS])
    alike, origins = responses(own, tried.T), np.arange(len(tried)) % len(own)
    alike[origins, :, np.arange(len(tried))] = -1
    usual = np.quantile(responses(others, tried.T).max(1), 0.97, axis=0)
    excess = (alike.max(1) - usual).clip(0)
    merits = np.square(excess).sum(0)
    # A faint pattern on much of a class stands out in no one sample, but in their mean.
    shift = _unit(own.mean((0, 1)) - others.mean((0, 1)))
    along = responses(own, shift).max(1)
    seeds = [(shift, along > np.median(along))]
    for _ in range(SEEDS - 1):
        best = merits.argmax()
        if merits[best] <= 0:
            break
        members = excess[:, best] > 0.3 * np.sort(excess[:, best])[-2]
        direction = _unit(own[np.arange(len(own)), alike[:, :, best].argmax(1)][members].mean(0))
        members[origins[best]] = True
        seeds.append((direction, members))
        merits *= tried @ direction < 0.5 * tried[best] @ direction  # the next is another pattern
    return seeds


def _refined(
    own: np.ndarray,
    others: np.ndarray,
    direction: np.ndarray,
    members: np.ndarray,
    metric: np.ndarray | None = None,
) -> Pattern | None:
    """In turn, tell the members' best places from the rest's, and choose the members anew."""
    places, elsewhere = responses(own, direction).argmax(1), responses(others, direction)
    pattern = None
    for _ in range(_ROUNDS):
        if not FEWEST <= members.sum() <= len(own) - FEWEST:
            return None
        outside = others[np.arange(len(others)), elsewhere.argmax(1)]
        maps, direction = _cross_fitted(own, places, members, outside, metric)
        scores, places, elsewhere = maps.max(1), maps.argmax(1), responses(others, direction)
        # Where nearly all of a class has the pattern, the other classes show its absence.
        stand_ins = elsewhere.max(1)[: max(0, _FEW_WITHOUT - int((~members).sum())) * 2]
        threshold, p_gap = widest_gap(np.r_[scores, stand_ins])
        if p_gap > _CLEAR_GAP:
            middle = (np.median(scores[members]) + np.median(scores[~members])) / 2
            threshold = max(middle, np.quantile(elsewhere.max(1), 0.97))
        pattern = Pattern(direction, float(threshold), scores, elsewhere.max(1), p_gap)
        is_settled, members = (pattern.members == members).all(), pattern.members
        if is_settled:
            break
    return pattern if FEWEST <= members.sum() <= len(own) - FEWEST else None


def _cross_fitted(
    white: np.ndarray,
    places: np.ndarray,
    members: np.ndarray,
    outside: np.ndarray,
    metric: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's responses to Fisher's direction as found without it, and the direction."""
    rows = np.arange(len(white))
    folds = np.where(members, members.cumsum(), (~members).cumsum()) % _FOLDS
    kept, peaks = folds != np.arange(_FOLDS)[:, None], white[rows, places]
    marked, clean = (kept & members).astype(np.float32), (kept & ~members).astype(np.float32)
    usual, prior = outside.mean(0), 10  # a few clean samples tell little about their class
    of_clean = (clean @ peaks + prior * usual) / (clean.sum(1, keepdims=True) + prior)
    differences = marked @ peaks / marked.sum(1, keepdims=True) - (of_clean + usual) / 2
    directions = _unit(differences @ (_metric(outside) if metric is None else metric))
    return responses(white, directions.T)[rows, :, folds], _unit(directions.mean(0))


def _metric(outside: np.ndarray) -> np.ndarray:
    """The inverse of the covariance, shrunk, of what the direction must tell the pattern from."""
    deviations = outside - outside.mean(0)
    covariance = deviations.T @ deviations / len(outside)
    ridge = np.float32(0.5 * covariance.trace() / len(covariance) + 1e-9)
    return np.linalg.inv(covariance + ridge * np.eye(len(covariance), dtype=np.float32))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


class Detector(NamedTuple):
    """Tells samples that are known to have a pattern from those without, in one view."""

    whiten: Whitening
    direction: np.ndarray
    maps: np.ndarray  # of the marked samples, then of the clean ones: (samples, places)
    members: np.ndarray

    @classmethod
    def between(cls, marked: np.ndarray, clean: np.ndarray) -> Self:
        whiten = Whitening.of(clean)
        white = whiten(np.concatenate([marked, clean]))
        members, rows = np.arange(len(white)) < len(marked), np.arange(len(white))
        direction = white[members].mean((0, 1)) - white[~members].mean((0, 1))
        maps = responses(white, direction)
        for _ in range(_ROUNDS if white.shape[1] > 1 else 1):
            places = maps.argmax(1)
            maps, direction = _cross_fitted(white, places, members, white[rows, places][~members])
        return cls(whiten, direction, maps, members)

    @property
    def separation(self) -> float:
        """A few samples may be in the wrong group, so each group's extremes are drawn in."""
        scores = self.maps.max(1)
        for group in (self.members, ~self.members):
            scores[group] = scores[group].clip(*np.quantile(scores[group], [0.1, 0.9]))
        return _WINSORISED_SPREAD * separation(scores, self.members)

    def recognition(self, view: np.ndarray) -> float:
        """How far changed samples have gone from the clean ones to the marked, from 0 to 1."""
        scores = self.maps.max(1)
        low, high = np.median(scores[~self.members]), np.median(scores[self.members])
        found = np.median(responses(self.whiten(view), self.direction).max(1))
        return float(np.clip((found - low) / max(high - low, 1e-9), 0, 1))
