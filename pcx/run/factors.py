"""What a run keeps of each class's factors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from pcx.prototypes import mixtures

State = dict[str, Any]


class Grouped(Protocol):
    """The members of a class, each with its prototype."""

    @property
    def prototype(self) -> np.ndarray: ...

    @property
    def shares(self) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class ClassFactors:
    """One class's factors, and how a sample of the class uses them."""

    layer: str
    sample: np.ndarray  # places among the class's members
    shares: np.ndarray  # (sample, factors + 1) of each one's relevance, with the remainder last
    relevance: np.ndarray  # (sample, factors, *grid): where they count
    presence: np.ndarray  # likewise, from 0 to 1: where they show most clearly
    directions: np.ndarray | None = None  # with `emphasis`, a `Dictionary`
    emphasis: np.ndarray | None = None
    concepts: np.ndarray | None = None  # or else those of the user's basis
    baseline: np.ndarray | None = None  # (factors + 1,) the relevance at a regression's reference
    # What a machine has made of them.
    names: list[str] | None = None  # "" where it has abstained
    named_by: str = ""
    is_context: list[bool] | None = None
    context_shares: np.ndarray | None = None  # of each one's relevance, what lies off the object
    embeddings: np.ndarray | None = None  # (factors, the encoder's width)

    def __len__(self) -> int:
        return self.presence.shape[1]

    @property
    def has_grid(self) -> bool:
        """Whether the layer's positions are places in the input."""
        return self.presence.ndim > 2

    def strengths(self) -> np.ndarray:
        """How clearly each sample shows each factor, as (sample, factors)."""
        presence = self.presence.astype(np.float32).reshape(*self.presence.shape[:2], -1)
        return np.linalg.norm(presence, 16, axis=2)

    def best_examples(self, factor: int, count: int, members: Grouped) -> np.ndarray:
        """The clearest places in the sample, with one for each prototype that relies on it."""
        strengths = self.strengths()[:, factor]
        order = np.argsort(-strengths, kind="stable")[: np.count_nonzero(strengths)]
        prototypes, firsts = np.unique(members.prototype[self.sample][order], return_index=True)
        used = np.abs(self.by_prototype(members)[:, factor])
        reserved = np.sort(firsts[used[prototypes] >= 0.7 * used.max()])[: count // 2]
        ranks = list(dict.fromkeys([*reserved.tolist(), *range(len(order))]))[:count]
        return order[sorted(ranks)]

    def by_prototype(self, members: Grouped) -> np.ndarray:
        """Each prototype's mean shares, as (prototypes, factors + 1). The remainder is a size."""
        shares = np.column_stack([self.shares[:, :-1], np.abs(self.shares[:, -1])])
        is_in = members.prototype[self.sample] == np.arange(len(members.shares))[:, None]
        is_in[~is_in.any(1)] = True  # no sample is nearest to this one
        return is_in @ shares / is_in.sum(1, keepdims=True)

    def of_class(self, members: Grouped) -> np.ndarray:
        """The class's mean shares. Rare prototypes, which were drawn too often, count less."""
        return members.shares @ self.by_prototype(members)

    def largest_first(self, members: Grouped) -> Self:
        """Number the factors by their share, without those that no sample uses."""
        order = np.argsort(-self.of_class(members)[:-1], kind="stable")
        order = order[self.shares[:, order].any(0) | (order == order[0])]
        return replace(
            self,
            shares=self.shares[:, [*order, -1]],
            relevance=self.relevance[:, order],
            presence=self.presence[:, order],
            directions=None if self.directions is None else self.directions[order],
            concepts=None if self.concepts is None else self.concepts[order],
            baseline=None if self.baseline is None else self.baseline[[*order, -1]],
            is_context=None if self.is_context is None else [self.is_context[k] for k in order],
            context_shares=None if self.context_shares is None else self.context_shares[order],
        )

    def are_same_as(self, other: "ClassFactors") -> bool:
        """Whether both number the same factors alike."""
        ours, theirs = (x.concepts if x.directions is None else x.directions for x in (self, other))
        assert ours is not None and theirs is not None
        return ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-3)


class KeptFactors:
    """The classes whose factors have been fitted. Those of a large run stay in its file."""

    def __init__(self, saved: Mapping[str, State] | None = None) -> None:
        is_large = isinstance(saved, mixtures.LazyStates) and saved.size > mixtures.WHOLE_BYTES
        self._saved = saved if saved and is_large else dict(saved or {})
        self._new: dict[int, ClassFactors] = {}

    def labels(self) -> list[int]:
        return sorted({*self._new, *map(int, self._saved)})

    def __contains__(self, label: int) -> bool:
        return label in self._new or str(label) in self._saved

    def __getitem__(self, label: int) -> ClassFactors:
        return self._new[label] if label in self._new else ClassFactors(**self._saved[str(label)])

    def __setitem__(self, label: int, factors: ClassFactors) -> None:
        self._new[label] = factors

    def state(self) -> dict[str, State]:
        return {str(label): vars(self[label]) for label in self.labels()}
