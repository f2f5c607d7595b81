"""A Gaussian mixture that is exact, fast and small when features outnumber samples."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from pcx.prototypes import precision
from pcx.prototypes.precision import Precision

DEFAULT_RANK = 336  # 3 MB at 2,048 features
_NEGLIGIBLE = 1e-30  # a responsibility that no sum can notice


class PrototypeMixture(DensityMixin, BaseEstimator):
    """Like scikit-learn's `GaussianMixture`, with covariances held as low-rank factors.

    With a number for `reg_covar` and the same `random_state`, the likelihoods are the same.

    Parameters
    ----------
    n_components, covariance_type, tol, max_iter, n_init, random_state
        As in scikit-learn. Every start is made by k-means.
    weights_init, means_init, precisions_init
        As in scikit-learn.
    reg_covar : float or "auto"
        Added to each covariance's diagonal. "auto" is the mean variance within the components,
        and fades as samples come to outnumber features.
    max_rank : int, None or "auto"
        The most directions that all covariances together keep; the variance of the others is
        spread evenly. "auto" is 336, in single precision, if `reg_covar` is "auto" too, and
        otherwise no limit.

    Attributes
    ----------
    weights_ : (n_components,)
    means_ : (n_components, n_features)
    precision_factors_ : one `Precision` for each component, or a single one if tied
    """

    precision_factors_: list[Precision]
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "covariance_type": [StrOptions({"full", "tied", "diag", "spherical"})],
        "reg_covar": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "max_rank": [Interval(Integral, 1, None, closed="left"), StrOptions({"auto"}), None],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "n_init": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
        "weights_init": ["array-like", None],
        "means_init": ["array-like", None],
        "precisions_init": ["array-like", None],
    }

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "full",
        reg_covar: float | str = "auto",
        random_state: Any = None,
        *,
        max_rank: int | str | None = "auto",
        tol: float = 1e-3,
        max_iter: int = 100,
        n_init: int = 1,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.reg_covar = reg_covar
        self.random_state = random_state
        self.max_rank = max_rank
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init

    def fit(self, X: Any, y: Any = None, start: np.ndarray | None = None) -> Self:
        """Fit by EM. `start` gives each sample's first component, in place of k-means."""
        if not get_config()["skip_parameter_validation"]:
            self._validate_params()
        X = validate_data(self, X, dtype=np.float64)
        if len(X) < self.n_components:
            raise ValueError(
                f"n_samples={len(X)} is too few for n_components={self.n_components}. "
                "Use fewer components."
            )
        random, fits = check_random_state(self.random_state), []
        for _ in range(self.n_init):
            groups = start if start is not None else np.zeros(len(X), int)
            if start is None and self.n_components > 1:
                groups = KMeans(self.n_components, n_init=1, random_state=random).fit(X).labels_
            try:
                self._run_em(X, np.eye(self.n_components)[groups])
            except np.linalg.LinAlgError as error:
                raise ValueError(
                    "A covariance is singular. Raise reg_covar, or set it to 'auto'."
                ) from error
            fits.append(dict(vars(self)))
        self.__dict__.update(max(fits, key=lambda fit: fit["lower_bound_"]))
        if self.max_rank == self.reg_covar == "auto":
            self.precision_factors_ = [
                p._replace(factor=p.factor.astype(np.float32))
                if len(p.diagonal) > DEFAULT_RANK
                else p
                for p in self.precision_factors_
            ]
        if not self.converged_ and self.max_iter:
            message = "EM did not converge. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _run_em(self, X: np.ndarray, shares: np.ndarray) -> None:
        ridge = self._ridge(X, shares)
        self._maximise(X, shares, ridge)
        self._apply_given_start(X.shape[1])
        self.lower_bound_, self.converged_, self.n_iter_ = -np.inf, False, 0
        given = any(
            v is not None for v in (self.weights_init, self.means_init, self.precisions_init)
        )
        while self.n_iter_ < self.max_iter and not self.converged_:
            self.n_iter_ += 1
            likelihoods, updated = self._expect(X)
            change, self.lower_bound_ = likelihoods.mean() - self.lower_bound_, likelihoods.mean()
            # With few samples, EM usually starts at a fixed point; another step changes nothing.
            settled = not given and np.abs(updated - shares).max() < 1e-14
            self.converged_ = bool(settled or abs(change) < self.tol)
            if not settled:
                self._maximise(X, updated, ridge)
            shares, given = updated, False

    def _ridge(self, X: np.ndarray, shares: np.ndarray) -> np.ndarray:
        count, features = X.shape
        if self.reg_covar != "auto":
            return np.full(features, float(self.reg_covar))
        means = shares.T @ X / shares.sum(0).clip(1)[:, None]
        variance, size = np.square(X - shares @ means).mean(), np.square(X).mean()
        if variance <= 1e-20 * size:  # one sample, or copies of it, in each component
            variance = X.var(0).mean() + 0.01 * size or 1.0
        return np.full(features, variance * features / (count + features))

    def _apply_given_start(self, features: int) -> None:
        if self.weights_init is not None:
            self.weights_ = np.asarray(self.weights_init, float).reshape(self.n_components)
        if self.means_init is not None:
            self.means_ = np.asarray(self.means_init, float).reshape(self.n_components, features)
        if self.precisions_init is None:
            return
        given = np.asarray(self.precisions_init, float)
        if self.covariance_type in ("full", "tied"):
            covariances = np.linalg.inv(given.reshape(-1, features, features))
            self.precision_factors_ = [precision.from_covariance(c) for c in covariances]
        else:
            self.precision_factors_ = [
                precision.from_variances(np.ones(features) / p) for p in given
            ]

    def _maximise(self, X: np.ndarray, shares: np.ndarray, ridge: np.ndarray) -> None:
        sizes = shares.sum(0) + 10 * np.finfo(float).eps
        self.weights_, self.means_ = sizes / sizes.sum(), shares.T @ X / sizes[:, None]
        rank, single = self.max_rank, self.max_rank == self.reg_covar == "auto"
        if rank == "auto":
            rank = DEFAULT_RANK if self.reg_covar == "auto" else None
        assert not isinstance(rank, str)
        if self.covariance_type == "tied":
            # Scatter around each sample's blend of means, plus that of the blend's parts.
            blend = np.diag(shares.sum(0)) - shares.T @ shares
            values, vectors = np.linalg.eigh(blend)
            soft = values > 1e-12
            parts = (vectors[:, soft] * np.sqrt(values[soft])).T @ self.means_
            rows = np.vstack([X - shares @ self.means_, parts]) / np.sqrt(len(X))
            self.precision_factors_ = [precision.from_deviations(rows, ridge, rank, single)]
            return
        self.precision_factors_ = []
        for share, size, mean in zip(shares.T, sizes, self.means_, strict=True):
            members = share > _NEGLIGIBLE * size
            rows = X[members]
            rows -= mean
            rows *= np.sqrt(share[members] / size)[:, None]
            if self.covariance_type == "full":
                bounded = rank is not None and self.n_components * X.shape[1] > rank
                own = max(1, int(rank * size / len(X))) if rank and bounded else None
                self.precision_factors_.append(precision.from_deviations(rows, ridge, own, single))
            else:
                variances = np.einsum("ij,ij->j", rows, rows) + ridge
                if self.covariance_type == "spherical":
                    variances[:] = variances.mean()
                self.precision_factors_.append(precision.from_variances(variances))

    def _expect(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's log-likelihood, and the components' responsibilities for it."""
        return self.combine(self.measure(X)[1])

    def measure(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Squared Mahalanobis distances and log-densities, each `(samples, components)`."""
        distances = precision.squared_distances(X, self.means_, self.precision_factors_)
        log_dets = np.array([p.log_det for p in self.precision_factors_])
        return distances, -0.5 * (distances + log_dets + X.shape[1] * np.log(2 * np.pi))

    def combine(self, log_densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mixture's log-likelihoods and responsibilities, from its components' densities."""
        weighted = log_densities + np.log(self.weights_)
        best = weighted.max(1, keepdims=True)
        shares = np.exp((weighted - best).clip(-300))  # denormal numbers are slow
        total = shares.sum(1, keepdims=True)
        return (best + np.log(total))[:, 0], shares / total

    def precision_of(self, component: int) -> Precision:
        return self.precision_factors_[0 if self.covariance_type == "tied" else component]

    def _checked(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each sample's log-likelihood."""
        return self._expect(self._checked(X))[0]

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean())

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._expect(self._checked(X))[1]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable component, mixture weights included, as in scikit-learn."""
        return self.predict_proba(X).argmax(1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def state(self) -> dict[str, Any]:
        """What was fitted, as plain values and arrays."""
        factors = {str(k): p._asdict() for k, p in enumerate(self.precision_factors_)}
        fitted = {"weights": self.weights_, "means": self.means_, "precisions": factors}
        return {"covariance_type": self.covariance_type, "reg_covar": self.reg_covar, **fitted}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        mixture = cls(len(state["weights"]), state["covariance_type"], state["reg_covar"])
        mixture.weights_, mixture.means_ = state["weights"], state["means"]
        factors = state["precisions"]
        mixture.precision_factors_ = [Precision(**factors[str(k)]) for k in range(len(factors))]
        mixture.n_features_in_ = mixture.means_.shape[1]
        return mixture
