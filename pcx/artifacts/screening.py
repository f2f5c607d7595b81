"""Telling artifacts from the features that a class has by nature.

Those are rare in other classes too. But they come in all strengths, and with other differences.
An artifact is either there or not, and adding it to an ordinary sample makes a marked one.
"""

from collections.abc import Callable, Mapping

import numpy as np

from pcx.artifacts.patterns import Pattern, find_patterns, pattern_of

SMALLEST_CLASS = 12
TOO_FEW = f"That needs {SMALLEST_CLASS} samples of a class, and as many of others."
FIDELITY_IF_UNTESTED = 0.7
_WORTH_A_TEST = 0.001  # for the p-values of the gap, and of the class
_TIMES_AS_COMMON = 4  # in the class as elsewhere
_LEAST_SEPARATION = 4.0  # cutting a one-peaked distribution in two gives 2.7 to 4
_EVIDENCE = 18.0
_MOST_FAILURES = 3


def accepted[T](
    views: Mapping[str, tuple[np.ndarray, np.ndarray]], test: Callable[[str, Pattern], T | None]
) -> list[T]:
    """Put the groups of a class to a `test`, the likeliest first, and give what it makes of them.

    Each view holds the salient places of the class's samples, and of the other classes'.
    """
    found = [(name, pattern) for name, pair in views.items() for pattern in find_patterns(*pair)]
    # One view may catch a mark only in some positions or sizes, and another in all.
    parts = [x.members for _, x in found if _stands_out(x) and is_sharply_divided(x)]
    if parts:
        wider = ((name, pattern_of(*pair, np.any(parts, 0))) for name, pair in views.items())
        found += [(name, pattern) for name, pattern in wider if pattern is not None]
    found = [(name, pattern) for name, pattern in found if _stands_out(pattern)]
    passed: dict[int, T] = {}
    failed: list[Pattern] = []
    found.sort(key=lambda each: np.log(each[1].p_gap + 1e-12) + np.log(each[1].p_class + 1e-99))
    for place, (name, pattern) in enumerate(found):
        is_tried = any(
            np.mean(pattern.members != x.members) < 0.1 * x.members.mean() for x in failed
        )
        if (
            is_tried
            or len(failed) >= _MOST_FAILURES
            or any(_overlap(pattern, found[x][1]) for x in passed)
        ):
            continue
        if (result := test(name, pattern)) is None:
            failed.append(pattern)
        else:
            passed[place] = result
    return list(passed.values())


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
    return separation >= max(_LEAST_SEPARATION, _EVIDENCE * (1.1 - fidelity))


def is_sharply_divided(pattern: Pattern) -> bool:
    """Enough for a small mark, which changes too little for its fidelity to be measured."""
    return pattern.p_gap <= _WORTH_A_TEST**2 and pattern.separation >= 1.5 * _LEAST_SEPARATION


def is_worth_a_look(pattern: Pattern) -> bool:
    """Whether a group is so distinct that it is listed even if nothing imitates it."""
    return pattern.p_gap <= 0.01 * _WORTH_A_TEST and pattern.separation >= 1.2 * _LEAST_SEPARATION
