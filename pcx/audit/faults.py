"""What may be wrong in one class. Each kind of fault leaves its own trace.

All scores are in standard deviations, discounted for small groups, so that they share one ranking.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pcx.audit import groups
from pcx.prototypes.selection import principal_scores

MISLABELLED = "mislabelled"
SHORTCUT = "shortcut"
OUTLIERS = "outliers"
SHARED = "shared strategy"
_SMALLEST_CLASS = 8  # in which groups are sought
_DIRECTIONS = 64  # the principal components in which they are sought


class Samples(NamedTuple):
    """All samples with one label, misclassified ones included. Scores are cross-fitted."""

    label: int
    vectors: np.ndarray  # for the label, in the space of the mixtures
    activations: np.ndarray  # likewise normalised and compressed
    predictions: np.ndarray
    strangeness: np.ndarray  # the outlier score as the labelled class
    as_predicted: np.ndarray  # the outlier score as the predicted class
    evidence: np.ndarray  # standardised within the class


class Fault(NamedTuple):
    kind: str
    score: float
    members: np.ndarray  # a mask over the samples
    other: int | None = None


def find_faults(samples: Samples, min_score: float) -> list[Fault]:
    """Find a class's faults, the gravest first. Of two that share many samples, one is kept."""
    found = list(_better_as_another_class(samples))
    if len(samples.vectors) >= _SMALLEST_CLASS:
        found += [*_foreign_groups(samples), *_shortcuts(samples)]
    faults: list[Fault] = []
    taken = np.zeros(len(samples.vectors), bool)
    for fault in sorted(found, key=lambda fault: -fault.score):
        already_taken = (fault.members & taken).sum()
        contains_graver = any(
            (fault.members & other.members).sum() > 0.5 * other.members.sum() for other in faults
        )
        if (
            fault.score >= min_score
            and already_taken < 0.3 * fault.members.sum()
            and not contains_graver
        ):
            faults.append(fault)
            taken |= fault.members
    return faults


def _main_directions(values: np.ndarray) -> np.ndarray:
    return principal_scores(values, min(_DIRECTIONS, len(values) - 1), seed=0)


def _discount(members: np.ndarray, chance: float) -> float:
    """Compute a factor that lowers the score of small groups, and is near one for large ones.

    `chance` is the size of groups that arise by accident.
    """
    return members.sum() / (members.sum() + chance + 0.01 * len(members))


def _better_as_another_class(samples: Samples) -> Iterator[Fault]:
    """Find samples that are ordinary for their predicted class, and strange for their label."""
    ordinary = samples.as_predicted < 3
    gain = np.where(ordinary, samples.strangeness - samples.as_predicted, 0).clip(max=8)
    for other in np.unique(samples.predictions[samples.predictions != samples.label]):
        members = (samples.predictions == other) & (gain > 1)
        if members.sum() >= 2:
            members &= gain > 0.3 * np.median(gain[members])
            score = 1.7 * gain[members].mean() * _discount(members, 1.5)
            yield Fault(MISLABELLED, float(score), members, int(other))


def _foreign_groups(samples: Samples) -> Iterator[Fault]:
    """Find groups that lie apart, and whose members are each strange for the class."""
    strangeness = samples.strangeness.clip(-2, 6)
    wrong = samples.predictions != samples.label
    points = _main_directions(samples.vectors)
    starts = [wrong, strangeness > 3, *groups.branches(points, 24)]
    starts += [samples.predictions == other for other in np.unique(samples.predictions[wrong])]
    strangest = np.argsort(-strangeness)[: max(_SMALLEST_CLASS, len(points) // 5)]
    for branch in groups.branches(points[strangest], 12):
        starts.append(np.isin(np.arange(len(points)), strangest[branch]))
    whitened = groups.whitened(points, ridge=0.15)
    for members, distance, gap in groups.splits(whitened, starts, pull=0.25 * strangeness):
        if 3 <= members.sum() <= max(6, 0.1 * len(members)):
            separation = max(distance + gap, 0) / 1.5
            mean_strangeness = max(strangeness[members].mean(), 0)
            score = np.sqrt(separation * mean_strangeness) * _discount(members, chance=3)
            yield Fault(OUTLIERS, float(score), members)


def _shortcuts(samples: Samples) -> Iterator[Fault]:
    """Find groups that the model is sure of, and that lie where the rest never goes."""
    points = _main_directions(samples.activations)
    evidence = samples.evidence
    whitened = groups.whitened(points, ridge=0.01)
    starts = [evidence > 1, *groups.branches(points, 24), *groups.branches(whitened, 12)]
    for members, _, gap in groups.splits(whitened, starts):
        extra_evidence = evidence[members].mean() - evidence[~members].mean()
        size = members.sum()
        if size >= 5 and extra_evidence > -0.25:
            score = 0.65 * gap * (1 + np.clip(extra_evidence, 0, 2.5)) * size / (size + 10)
            yield Fault(SHORTCUT, float(score), members)
