"""Factors in words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MACHINE_NAMES = "Names in quotation marks are a machine's guesses."
HOW_TO_NAME = (
    "For names, install pcx with its extra `names`, and call run.describe() or add --names to the "
    "command."
)


@dataclass(frozen=True)
class FactorName:
    """What one factor is called."""

    factor: int
    name: str = ""
    named_by: str = ""  # "user", "words", or the encoder
    is_context: bool | None = None

    @property
    def is_guess(self) -> bool:
        return self.named_by not in ("", "user")

    def __str__(self) -> str:
        if not self.name:
            return f"factor {self.factor}"
        return f"“{self.name}”" if self.is_guess else self.name

    def with_number(self) -> str:
        return f"factor {self.factor}" + (f", {self}" if self.name else "")

    def caption(self) -> str:
        """For a row of pictures: the number, the name, and whether it is context."""
        lines = [f"factor {self.factor}", str(self) if self.name else ""]
        return "\n".join(filter(None, [*lines, "(context)" if self.is_context else ""]))


def merged(names: Sequence[FactorName]) -> tuple[list[FactorName], np.ndarray]:
    """Join factors that are called alike. Shares times the matrix are those of the joint ones."""
    keys = [(name.name.casefold() or name.factor, name.is_context) for name in names]
    distinct = list(dict.fromkeys(keys))
    matrix = np.array([[key == each for each in distinct] for key in keys], float)
    groups = ([names[k] for k in np.flatnonzero(column).tolist()] for column in matrix.T)
    return [min(group, key=lambda name: name.is_guess) for group in groups], matrix


def percent(share: float) -> str:
    return f"{share:z.0%}"


def with_share(name: FactorName, share: float) -> str:
    return f"{name} ({share:.0%}{', context' if name.is_context else ''})"


def main_factors(
    names: Sequence[FactorName], shares: np.ndarray, count: int
) -> dict[FactorName, str]:
    """The `count` largest with their shares, and the largest of the context if it is further on."""
    names, matrix = merged(names)
    shares = shares @ matrix
    order = [k for k in np.argsort(-shares, kind="stable") if shares[k] >= 0.005]
    context = [k for k in order if names[k].is_context and shares[k] >= 0.03]
    return {names[k]: with_share(names[k], shares[k]) for k in order[:count] + context[:1]}


def leading(weights: Mapping[str, float], count: int) -> list[str]:
    """The heaviest words, without any that lie far behind the first."""
    words = sorted(weights, key=weights.__getitem__, reverse=True)[:count]
    return [word for word in words if weights[word] > max(0, weights[words[0]] / 4)]


def listed(things: Iterable[str]) -> str:
    parts = list(things)
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def what_sets_apart(names: Sequence[FactorName], inside: np.ndarray, outside: np.ndarray) -> str:
    """Say which factors a group uses more, and less, than other samples. Rows are their shares."""
    if min(len(inside), len(outside)) < 2:
        return ""
    joint, matrix = merged(names)
    titles = [name.with_number() for name in names]
    in_words = _differences(list(map(str, joint)), inside @ matrix, outside @ matrix)
    return in_words or _differences(titles, inside, outside)


def _differences(names: Sequence[str], inside: np.ndarray, outside: np.ndarray) -> str:
    difference = inside.mean(0) - outside.mean(0)
    error = np.sqrt(sum(each.var(0, ddof=1) / len(each) for each in (inside, outside)))
    is_clear = np.abs(difference) > np.maximum(2 * error, 0.02)
    order, parts = np.argsort(-np.abs(difference), kind="stable"), []
    for word, sign in (("more", 1), ("less", -1)):
        found = [
            f"{names[k]} ({percent(inside[:, k].mean())} against {percent(outside[:, k].mean())})"
            for k in order
            if is_clear[k] and sign * difference[k] > 0
        ]
        if found:
            parts.append(f"{word} {listed(found[:2])}")
    return "; ".join(parts)
