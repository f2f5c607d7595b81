"""`ClassPrototypes`: the method on plain arrays."""

import secrets
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from pcx import errors
from pcx.errors import DataError, PCXError
from pcx.prototypes.calibration import Calibration, Scale, fit_scale, measures_of, outlier_scores
from pcx.prototypes.crossfit import MixtureSettings
from pcx.prototypes.fitting import ClassFiles, TrainingSet, fit_classes
from pcx.prototypes.matching import POWER, Match, by_class, compress
from pcx.prototypes.mixture import PrototypeMixture
from pcx.prototypes.mixtures import Mixtures
from pcx.prototypes.selection import prototype_count
from pcx.support.pool import Pool


class NotFittedError(errors.NotFittedError, exceptions.NotFittedError):
    """Both pcx's and scikit-learn's, which `pcx.errors` is too light to import."""


class ClassPrototypes(BaseEstimator):
    """A Gaussian mixture for each class, and p-values that say how well a vector fits its class.

    This is PCX's method on plain arrays, with no model and no file. The vectors may be concept
    relevances, embeddings or any other features.

    Parameters
    ----------
    n_prototypes : int, dict or "auto", default "auto"
        The number of components of each class, or a mapping from classes to that.
    covariance_type : {"tied", "full", "diag", "spherical"}, default "tied"
    reg_covar : float or "auto", default "auto"
        As for `PrototypeMixture`.
    power : float, default 0.5
        The mixtures are fitted on `sign(X) * abs(X) ** power`.
    random_state : int or None, default 0

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    mixtures_ : mapping
        A `PrototypeMixture` for each position in `classes_`.
    held_out_scores_ : ndarray of shape (samples,)
        Each training sample's outlier score, from a mixture that was fitted without it.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = np.arange(200) % 2
    >>> X = rng.normal(size=(200, 5)) + 8 * y[:, None]
    >>> prototypes = ClassPrototypes().fit(X, y)
    >>> prototypes.p_values([[8] * 5, [8] * 5], [1, 0]) <= 0.05
    array([False,  True])
    """

    def __init__(
        self,
        n_prototypes: int | Mapping[Any, Any] | Literal["auto"] = "auto",
        *,
        covariance_type: str = "tied",
        reg_covar: float | str = "auto",
        power: float = POWER,
        random_state: int | None = 0,
    ) -> None:
        self.n_prototypes = n_prototypes
        self.covariance_type = covariance_type
        self.reg_covar = reg_covar
        self.power = power
        self.random_state = random_state

    def fit(self, X: Any, y: Any, evidence: Any = None, *, groups: Any = None) -> Self:
        """Fit each class's mixture, and calibrate the p-values by cross-fitting.

        Parameters
        ----------
        X : array of shape (samples, features)
        y : array of shape (samples,)
            Each sample's class: numbers or strings.
        evidence : array of shape (samples,), optional
            How strongly each sample supports its class, such as its logit. Little is strange. If
            it is given here, it must be given for new samples too.
        groups : array of shape (samples,), optional
            Samples of one group, such as one patient's, are held out together.

        Returns
        -------
        self
        """
        X = validate_data(self, X)
        classes, labels = np.unique(_one_each(y, "y", len(X)), return_inverse=True)
        training = TrainingSet(
            read=X.__getitem__,
            labels=labels,
            evidence=_evidence(evidence, len(X)),
            usable=np.ones(len(X), bool),
            groups=np.arange(len(X)) if groups is None else _one_each(groups, "groups", len(X)),
            classes=classes,
        )
        self.fit_by_class(training)
        self._needs_evidence = evidence is not None
        return self

    def predict(self, X: Any, y: Any) -> np.ndarray:
        """Find each sample's nearest prototype within its class.

        Parameters
        ----------
        X : array of shape (samples, features)
        y : array of shape (samples,)
            The class to compare each sample with.

        Returns
        -------
        ndarray of shape (samples,)
            0 is the class's most common prototype, and -1 means that the class is unknown.
        """
        X, labels = self._checked(X, y)
        return self.match(labels, X).prototype

    def score_samples(self, X: Any, y: Any, evidence: Any = None) -> np.ndarray:
        """Say how ordinary each sample is for its class.

        Parameters
        ----------
        X, y
            As for `predict`.
        evidence : array of shape (samples,), optional
            As for `fit`.

        Returns
        -------
        ndarray of shape (samples,)
            Minus the outlier score: higher is more normal. Classes are comparable.
        """
        X, labels = self._checked(X, y)
        if self._needs_evidence != (evidence is not None):
            raise DataError("Give evidence both in fit and here, or in neither.")
        distances = self.match(labels, X).distance
        return -self.scores_at(labels, distances, _evidence(evidence, len(X)))

    def p_values(self, X: Any, y: Any, evidence: Any = None) -> np.ndarray:
        """Give the share of ordinary samples that are at least as strange as each of these.

        Parameters
        ----------
        X, y, evidence
            As for `score_samples`.

        Returns
        -------
        ndarray of shape (samples,)
            Between 0 and 1. It is 0 for a class that was not fitted.
        """
        scores = -self.score_samples(X, y, evidence)
        return self.calibration_.p_values(scores)

    def check_parameters(self) -> None:
        """Raise a `PCXError` for any parameter that `fit` would refuse."""
        if not isinstance(self.random_state, Integral | None):
            raise PCXError(f"random_state must be a whole number or None, not {self.random_state}.")
        if not (isinstance(self.power, Real) and 0 < self.power <= 1):
            raise PCXError(f"power must be above 0 and at most 1, not {self.power!r}.")
        asked = self.n_prototypes
        for count in asked.values() if isinstance(asked, Mapping) else [asked]:
            prototype_count(count)
        PrototypeMixture(
            1, self.covariance_type, self.reg_covar, self.random_state
        ).check_parameters()

    def fit_by_class(
        self,
        training: TrainingSet,
        files: ClassFiles | None = None,
        pool: Pool | None = None,
        progress: bool = False,
    ) -> Self:
        """Fit on vectors that are read class by class. With `files`, the mixtures go there."""
        self.check_parameters()
        settings = self._mixture_settings(training.classes.tolist())
        fitted = fit_classes(training, settings, self.power, files, pool or Pool(), progress)
        measures = measures_of(fitted.held_out.distance, training.evidence)
        measures[fitted.prototype < 0] = np.nan
        self.scale_, standardised = fit_scale(training.labels, measures, len(training.classes))
        self.classes_, self.mixtures_ = training.classes, Mixtures(fitted.states)
        self.assignments_ = fitted.prototype
        self.held_out_likelihoods_ = fitted.held_out.log_likelihood
        self.held_out_scores_ = outlier_scores(standardised)
        self.calibration_ = Calibration("cross-fitted", self.held_out_scores_)
        self._needs_evidence = True
        return self

    def _mixture_settings(self, classes: list[Any]) -> list[MixtureSettings]:
        asked = self.n_prototypes
        if not isinstance(asked, Mapping):
            asked = dict.fromkeys(classes, asked)
        if unknown := asked.keys() - set(classes):
            raise PCXError(f"n_prototypes names {unknown.pop()!r}, which is not a class in y.")
        seed = secrets.randbits(31) if self.random_state is None else self.random_state
        counts = (prototype_count(asked.get(name, "auto")) for name in classes)
        return [MixtureSettings(n, self.covariance_type, self.reg_covar, seed) for n in counts]

    def _checked(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """The vectors, and each one's position in `classes_`, or -1."""
        if not hasattr(self, "mixtures_"):
            raise NotFittedError("This ClassPrototypes is not fitted yet. Call fit(X, y).")
        X = validate_data(self, X, reset=False)
        positions = {name: position for position, name in enumerate(self.classes_.tolist())}
        return X, np.array([positions.get(name, -1) for name in _one_each(y, "y", len(X)).tolist()])

    def match(self, labels: np.ndarray, vectors: np.ndarray) -> Match:
        """Match vectors with their prototypes. `labels` are positions in `classes_`."""
        match = Match.none(len(labels))
        for label, rows in by_class(labels):
            if label in self.mixtures_:
                match.fill(rows, self.mixtures_[label], compress(vectors[rows], self.power))
        return match

    def scores_at(
        self, labels: np.ndarray, distances: np.ndarray, evidence: np.ndarray
    ) -> np.ndarray:
        """Give the outlier scores for squared distances from `match`."""
        return outlier_scores(self.scale_.standardise(labels, measures_of(distances, evidence)))

    def state(self) -> dict[str, Any]:
        """Give what was fitted, as plain values and arrays."""
        return {
            "classes": self.mixtures_.states,
            "scale": self.scale_._asdict(),
            "power": self.power,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the mixtures and their scale from `state`."""
        prototypes = cls(power=state["power"])
        prototypes.mixtures_, prototypes.scale_ = (
            Mixtures(state["classes"]),
            Scale(**state["scale"]),
        )
        prototypes.classes_ = np.arange(len(prototypes.scale_.centre))
        prototypes._needs_evidence = True
        return prototypes


def _one_each(values: Any, name: str, samples: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (samples,):
        raise DataError(f"{name} needs one value for each of {samples} samples, not {array.shape}.")
    return array


def _evidence(values: Any, samples: int) -> np.ndarray:
    if values is None:
        return np.zeros(samples)
    evidence = _one_each(values, "evidence", samples).astype(float)
    if not np.isfinite(evidence).all():
        raise DataError("evidence holds NaN or infinite values. Remove those samples.")
    return evidence
