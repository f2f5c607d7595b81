"""Scores by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sklearn.base import DensityMixin, OutlierMixin

from pcx.errors import PCXError
from pcx.prototypes.scores import baselines, relevance
from pcx.prototypes.scores.combined import CombinedScore
from pcx.prototypes.scores.external import ExternalScore
from pcx.prototypes.scores.protocol import Score

DEFAULT = "pcx"
BUILT_IN: dict[str, Callable[[], Score]] = {
    DEFAULT: CombinedScore,
    "PCX-E": partial(relevance.PublishedScore, relevance.euclidean_distance),
    "PCX-MD": partial(relevance.PublishedScore, relevance.mahalanobis_distance),
    "PCX-GMM": partial(relevance.PublishedScore, relevance.negative_log_likelihood),
    "MSP": baselines.MaxSoftmax,
    "Energy": baselines.Energy,
    "Mahalanobis": baselines.Mahalanobis,
    "Mahalanobis++": partial(baselines.Mahalanobis, normalised=True),
    "RMDS++": partial(baselines.Mahalanobis, normalised=True, relative=True),
    "SCALE": baselines.Scale,
}


def score_of(given: Any) -> Score:
    """The score for a name, a pair of a pytorch-ood name and its arguments, or a `Score`."""
    if isinstance(given, str):
        makers = {name.lower(): make for name, make in BUILT_IN.items()}
        return makers[given.lower()]() if given.lower() in makers else ExternalScore(given, {})
    if isinstance(given, tuple) and len(given) == 2:
        return ExternalScore(*given)
    if isinstance(given, DensityMixin | OutlierMixin):
        raise PCXError(
            f"{type(given).__name__} takes arrays, but a score takes pcx.Rows. Wrap it in a class "
            "whose fit(rows) and score(rows) pass on rows.relevance or rows.activations."
        )
    if isinstance(given, type) or not isinstance(given, Score):
        raise PCXError(
            f"{given!r:.80} is not a score. Give one of {', '.join(BUILT_IN)}, the name of a "
            "pytorch-ood detector, or an object with the methods fit(rows) and score(rows). Of a "
            "class, pass an instance."
        )
    return given


def default_names(has_dense_head: bool) -> list[str]:
    """The built-in scores that suit a model."""
    return [name for name in BUILT_IN if has_dense_head or name != "SCALE"]


def is_default(given: Any) -> bool:
    """Whether this names the default score."""
    return isinstance(given, str) and given.lower() == DEFAULT


def title_of(given: Any) -> str:
    """What to call a score in a table."""
    if isinstance(given, tuple):
        name, options = given
        return f"{name}({', '.join(f'{key}={value}' for key, value in options.items())})"
    return given if isinstance(given, str) else type(given).__name__
