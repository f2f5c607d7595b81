"""Telling artifacts from the features that a class has by nature.

Those are rare in other classes too. But they come in all strengths, and with other differences.
An artifact is either there or not, and adding it to an ordinary sample makes a marked one.
"""

from collections.abc import Mapping

import numpy as np

from pcx.artifacts.patterns import Pattern, find_patterns

SMALLEST_CLASS = 12
FIDELITY_IF_UNTESTED = 0.65
_WORTH_A_TEST = 0.01  # for the p-values of the gap, and of the class
_TIMES_AS_COMMON = 4  # in the class as elsewhere
_LEAST_SEPARATION = 4.0  # cutting a one-peaked distribution in two gives 2.7 to 4
_EVIDENCE = 16.0


def candidates(views: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> list[tuple[str, Pattern]]:
    """The distinct groups of a class that are worth a test, each with the view that shows it best.

    Each view holds the salient places of the class's samples, and of the other classes'.
    """
    found = [(name, pattern) for name, pair in views.items() for pattern in find_patterns(*pair)]
    chosen: list[tuple[str, Pattern]] = []
    for name, pattern in sorted(found, key=lambda each: -each[1].separation):
        if _stands_out(pattern) and not any(_overlap(pattern, x) for _, x in chosen):
            chosen.append((name, pattern))
    return chosen


def _stands_out(pattern: Pattern) -> bool:
    elsewhere = np.mean(pattern.others > pattern.threshold)
    return bool(
        max(pattern.p_gap, pattern.p_class) <= _WORTH_A_TEST
        and pattern.members.mean() >= _TIMES_AS_COMMON * elsewhere
        and may_be_artifact(pattern.separation)
    )


def _overlap(first: Pattern, second: Pattern) -> bool:
    """Whether one is mostly a part of the other, beyond what their sizes force."""
    a, b = first.members, second.members
    most, by_chance = min(a.mean(), b.mean()), a.mean() * b.mean()
    return bool((a & b).mean() - by_chance > 0.5 * (most - by_chance))


def may_be_artifact(separation: float) -> bool:
    return separation >= _LEAST_SEPARATION


def is_artifact(separation: float, fidelity: float) -> bool:
    """The more of the group's difference a transplant leaves unexplained, the wider its gap."""
    return separation >= _EVIDENCE * (1.1 - fidelity)
