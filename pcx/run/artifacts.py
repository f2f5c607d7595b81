"""What a run keeps of the search for artifacts, which needs the model and the samples."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Artifact:
    """Something that was added to some samples of a class, or a factor of its context."""

    label: int
    samples: np.ndarray  # data set indices
    what: str
    p_value: float  # of its being no more common in this class than in others
    # What it does to samples of other classes; NaN if it could not be transplanted.
    flips: float = np.nan
    shift: float = np.nan
    p_effect: float = np.nan
    places: np.ndarray | None = None  # (the first samples, *positions); None if it is everywhere
    factor: int | None = None
    is_doubtful: bool = False  # then it may be a natural kind, and `what` is the view that shows it


@dataclass(frozen=True, eq=False)
class Search:
    """The artifacts that one search has found, out of so many `hypotheses`."""

    artifacts: list[Artifact]
    hypotheses: int
    scope: str  # what was searched, in words; without any hypothesis, why nothing was
    residuals: np.ndarray | None = None  # of a regression: each row's label less its prediction

    def places_of(self, samples: np.ndarray) -> list[np.ndarray]:
        """Where the artifact of these samples lies in the first of them, if that is known."""
        found = (x.places for x in self.artifacts if np.array_equal(x.samples, samples))
        return [each for places in found if places is not None for each in places]

    def state(self) -> dict[str, Any]:
        found = {str(place): vars(each) for place, each in enumerate(self.artifacts)}
        return vars(self) | {"artifacts": found}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        found = [Artifact(**state["artifacts"][key]) for key in sorted(state["artifacts"], key=int)]
        return cls(found, state["hypotheses"], state["scope"], state.get("residuals"))
