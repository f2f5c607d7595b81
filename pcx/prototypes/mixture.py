"""A Gaussian mixture that is exact, fast and small when features outnumber samples."""

import warnings
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pcx.errors import PCXError
from pcx.prototypes import precision
from pcx.prototypes.precision import Precision

DEFAULT_RANK = 336  # 3 MB at 2,048 features
_NEGLIGIBLE = 1e-30  # a responsibility that no sum can notice
_COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


class PrototypeMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture for data with more features than samples.

    It works like scikit-learn's `GaussianMixture`, but holds covariances as low-rank factors.
    With a number for `reg_covar` and the same `random_state`, the likelihoods are the same.

    Parameters
    ----------
    n_components : int, default=1
        The number of Gaussians. Their means are the prototypes.
    covariance_type : {"full", "tied", "diag", "spherical"}, default="full"
        Whether each component has a covariance matrix, all share one, or each has a diagonal
        matrix or a single variance.
    reg_covar : float or "auto", default="auto"
        Added to each covariance's diagonal. "auto" is the mean variance within the components,
        and fades as samples come to outnumber features.
    random_state : int, RandomState or None, default=None
        Seeds k-means, which makes every start.
    max_rank : int, None or "auto", default="auto"
        The most directions that all covariances together keep; the variance of the others is
        spread evenly. "auto" is 336, in single precision, if `reg_covar` is "auto" too, and
        otherwise no limit.
    tol : float, default=1e-3
        EM stops when the mean log-likelihood changes by less than this.
    max_iter : int, default=100
        The most steps of EM. With 0, the components are the clusters of k-means.
    n_init : int, default=1
        The number of starts. The fit with the highest likelihood is kept.
    weights_init : array-like of shape (n_components,), default=None
        The weights to start from.
    means_init : array-like of shape (n_components, n_features), default=None
        The means to start from.
    precisions_init : array-like, default=None
        The inverse covariances to start from, shaped as for `GaussianMixture`.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        Each component's share of the samples.
    means_ : ndarray of shape (n_components, n_features)
        Each component's mean.
    precision_factors_ : list of Precision
        Each component's inverse covariance, or a single one if they are tied.
    converged_ : bool
        Whether EM converged.
    n_iter_ : int
        The number of steps that EM took.
    lower_bound_ : float
        The mean log-likelihood of the training samples in the last step.

    Examples
    --------
    >>> import numpy as np
    >>> from pcx import PrototypeMixture
    >>> X = np.array([[0, 0], [0, 2], [10, 0], [10, 2]])
    >>> mixture = PrototypeMixture(n_components=2, random_state=0).fit(X)
    >>> sorted(mixture.means_.round(1).tolist())
    [[0.0, 1.0], [10.0, 1.0]]
    >>> near, far = mixture.score_samples([[0, 1], [5, 9]])
    >>> bool(near > far)
    True
    """

    precision_factors_: list[Precision]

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

    def check_parameters(self) -> None:
        """Check the parameters without fitting. `fit` calls this too.

        Raises
        ------
        PCXError
            If a parameter has a wrong type or value. The message names it.
        """

        def require(name: str, is_valid: bool, expected: str) -> None:
            if not is_valid:
                raise PCXError(f"{name} must be {expected}, not {getattr(self, name)!r}.")

        for name, least in (("n_components", 1), ("max_iter", 0), ("n_init", 1)):
            is_valid = _is_at_least(getattr(self, name), least, Integral)
            require(name, is_valid, f"a whole number of at least {least}")
        require(
            "covariance_type",
            _is_one_of(self.covariance_type, *_COVARIANCE_TYPES),
            f"one of {', '.join(map(repr, _COVARIANCE_TYPES))}",
        )
        require(
            "reg_covar",
            _is_one_of(self.reg_covar, "auto") or _is_at_least(self.reg_covar, 0, Real),
            "'auto' or a finite number of at least 0",
        )
        require(
            "max_rank",
            _is_one_of(self.max_rank, "auto", None) or _is_at_least(self.max_rank, 1, Integral),
            "'auto', None or a whole number of at least 1",
        )
        require("tol", _is_at_least(self.tol, 0, Real), "a finite number of at least 0")
        is_seed = _is_at_least(self.random_state, 0, Integral) and self.random_state < 2**32
        require(
            "random_state",
            is_seed or isinstance(self.random_state, np.random.RandomState | None),
            "None, a RandomState or a whole number from 0 to 2**32 - 1",
        )
        for name in ("weights_init", "means_init", "precisions_init"):
            value = getattr(self, name)
            require(name, value is None or _is_array_like(value), "None or an array")

    def fit(self, X: Any, y: Any = None, start: np.ndarray | None = None) -> Self:
        """Fit the mixture by expectation-maximisation (EM).

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : ignored
            Accepted for scikit-learn's pipelines.
        start : ndarray of shape (n_samples,), default=None
            Each sample's first component, in place of the clusters of k-means.

        Returns
        -------
        self : PrototypeMixture
            The fitted mixture.
        """
        if not get_config()["skip_parameter_validation"]:
            self.check_parameters()
        X = validate_data(self, X, dtype=np.float64)
        if len(X) < self.n_components:
            raise ValueError(
                f"n_samples={len(X)} is too few for n_components={self.n_components}. "
                "Use fewer components."
            )
        random = check_random_state(self.random_state)
        fits = []
        for _ in range(self.n_init):
            if start is not None:
                groups = start
            elif self.n_components == 1:
                groups = np.zeros(len(X), int)
            else:
                groups = KMeans(self.n_components, n_init=1, random_state=random).fit(X).labels_
            try:
                self._run_em(X, np.eye(self.n_components)[groups])
            except np.linalg.LinAlgError as error:
                raise ValueError(
                    "A covariance is singular. Raise reg_covar, or set it to 'auto'."
                ) from error
            fits.append(dict(vars(self)))
        self.__dict__.update(max(fits, key=lambda fit: fit["lower_bound_"]))
        if self._uses_single_precision() and X.shape[1] > DEFAULT_RANK:
            self.precision_factors_ = [
                inverse._replace(factor=inverse.factor.astype(np.float32))
                for inverse in self.precision_factors_
            ]
        if not self.converged_ and self.max_iter:
            message = "EM did not converge. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _uses_single_precision(self) -> bool:
        return self.max_rank == "auto" and self.reg_covar == "auto"

    def _rank_limit(self) -> int | None:
        if isinstance(self.max_rank, str):
            return DEFAULT_RANK if self.reg_covar == "auto" else None
        return self.max_rank

    def _run_em(self, X: np.ndarray, responsibilities: np.ndarray) -> None:
        ridge = self._ridge(X, responsibilities)
        self._maximise(X, responsibilities, ridge)
        self._apply_given_start(X.shape[1])
        self.lower_bound_ = -np.inf
        self.converged_ = False
        self.n_iter_ = 0
        initial = (self.weights_init, self.means_init, self.precisions_init)
        at_given_start = any(value is not None for value in initial)
        while self.n_iter_ < self.max_iter and not self.converged_:
            self.n_iter_ += 1
            likelihoods, updated = self._expect(X)
            mean_likelihood = likelihoods.mean()
            change = mean_likelihood - self.lower_bound_
            self.lower_bound_ = mean_likelihood
            # With few samples, EM usually starts at a fixed point; another step changes nothing.
            settled = not at_given_start and np.abs(updated - responsibilities).max() < 1e-14
            self.converged_ = bool(settled or abs(change) < self.tol)
            if not settled:
                self._maximise(X, updated, ridge)
            responsibilities = updated
            at_given_start = False

    def _ridge(self, X: np.ndarray, responsibilities: np.ndarray) -> np.ndarray:
        count, features = X.shape
        if self.reg_covar != "auto":
            return np.full(features, float(self.reg_covar))
        means = responsibilities.T @ X / responsibilities.sum(0).clip(1)[:, None]
        variance = np.square(X - responsibilities @ means).mean()
        mean_square = np.square(X).mean()
        if variance <= 1e-20 * mean_square:  # one sample, or copies of it, in each component
            variance = X.var(0).mean() + 0.01 * mean_square
            if variance == 0:
                variance = 1.0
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

    def _maximise(self, X: np.ndarray, responsibilities: np.ndarray, ridge: np.ndarray) -> None:
        sizes = responsibilities.sum(0) + 10 * np.finfo(float).eps
        self.weights_ = sizes / sizes.sum()
        self.means_ = responsibilities.T @ X / sizes[:, None]
        rank = self._rank_limit()
        single = self._uses_single_precision()
        if self.covariance_type == "tied":
            # Scatter around each sample's blend of means, plus that of the blend's parts.
            blend = np.diag(responsibilities.sum(0)) - responsibilities.T @ responsibilities
            values, vectors = np.linalg.eigh(blend)
            soft = values > 1e-12
            parts = (vectors[:, soft] * np.sqrt(values[soft])).T @ self.means_
            rows = np.vstack([X - responsibilities @ self.means_, parts]) / np.sqrt(len(X))
            self.precision_factors_ = [precision.from_deviations(rows, ridge, rank, single)]
            return
        self.precision_factors_ = []
        for share, size, mean in zip(responsibilities.T, sizes, self.means_, strict=True):
            members = share > _NEGLIGIBLE * size
            rows = X[members]
            rows -= mean
            rows *= np.sqrt(share[members] / size)[:, None]
            if self.covariance_type == "full":
                component_rank = None
                if rank and self.n_components * X.shape[1] > rank:
                    component_rank = max(1, int(rank * size / len(X)))
                inverse = precision.from_deviations(rows, ridge, component_rank, single)
                self.precision_factors_.append(inverse)
            else:
                variances = np.einsum("ij,ij->j", rows, rows) + ridge
                if self.covariance_type == "spherical":
                    variances[:] = variances.mean()
                self.precision_factors_.append(precision.from_variances(variances))

    def _expect(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute each sample's log-likelihood, and the components' responsibilities for it."""
        return self.combine(self.measure(X)[1])

    def measure(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compare each sample with each component. The samples are not validated.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        distances : ndarray of shape (n_samples, n_components)
            The squared Mahalanobis distances from the components' means.
        log_densities : ndarray of shape (n_samples, n_components)
            The log-densities under each component, without the mixture's weights.
        """
        distances = precision.squared_distances(X, self.means_, self.precision_factors_)
        log_dets = np.array([p.log_det for p in self.precision_factors_])
        return distances, -0.5 * (distances + log_dets + X.shape[1] * np.log(2 * np.pi))

    def combine(self, log_densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Combine the components' densities into the mixture's likelihood.

        Parameters
        ----------
        log_densities : ndarray of shape (n_samples, n_components)
            The second result of `measure`.

        Returns
        -------
        log_likelihoods : ndarray of shape (n_samples,)
            Each sample's log-likelihood under the mixture.
        responsibilities : ndarray of shape (n_samples, n_components)
            Each component's probability, given the sample.
        """
        weighted = log_densities + np.log(self.weights_)
        best = weighted.max(1, keepdims=True)
        relative = np.exp((weighted - best).clip(-300))  # denormal numbers are slow
        total = relative.sum(1, keepdims=True)
        return (best + np.log(total))[:, 0], relative / total

    def precision_of(self, component: int) -> Precision:
        """Return one component's inverse covariance.

        Parameters
        ----------
        component : int
            The component's index.

        Returns
        -------
        Precision
            The matrix in factored form. Its `matrix()` has the shape (n_features, n_features).
        """
        return self.precision_factors_[0 if self.covariance_type == "tied" else component]

    def _checked(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)

    def score_samples(self, X: Any) -> np.ndarray:
        """Compute the log-likelihood of each sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The log-likelihoods under the mixture. Lower is stranger.
        """
        return self._expect(self._checked(X))[0]

    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : ignored
            Accepted for scikit-learn's pipelines.

        Returns
        -------
        float
            The mean of `score_samples`.
        """
        return float(self.score_samples(X).mean())

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute each component's probability for each sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The posterior probabilities. Each row sums to one.
        """
        return self._expect(self._checked(X))[1]

    def predict(self, X: Any) -> np.ndarray:
        """Find each sample's most probable component, with the mixture's weights included.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The components' indices.
        """
        return self.predict_proba(X).argmax(1)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit the mixture, and find each training sample's most probable component.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training samples.
        y : ignored
            Accepted for scikit-learn's pipelines.

        Returns
        -------
        ndarray of shape (n_samples,)
            The components' indices.
        """
        return self.fit(X).predict(X)

    def state(self) -> dict[str, Any]:
        """Export what was fitted, so that it can be saved without pickling.

        Returns
        -------
        dict
            Plain values and arrays, as `from_state` takes them.
        """
        factors = {str(k): p._asdict() for k, p in enumerate(self.precision_factors_)}
        fitted = {"weights": self.weights_, "means": self.means_, "precisions": factors}
        return {"covariance_type": self.covariance_type, "reg_covar": self.reg_covar, **fitted}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a fitted mixture.

        Parameters
        ----------
        state : dict
            What `state` returned.

        Returns
        -------
        PrototypeMixture
            A mixture that gives the same likelihoods.
        """
        mixture = cls(len(state["weights"]), state["covariance_type"], state["reg_covar"])
        mixture.weights_ = state["weights"]
        mixture.means_ = state["means"]
        factors = state["precisions"]
        mixture.precision_factors_ = [Precision(**factors[str(k)]) for k in range(len(factors))]
        mixture.n_features_in_ = mixture.means_.shape[1]
        return mixture


def _is_at_least(value: Any, least: int, kind: type) -> bool:
    """Say whether `value` is a finite number of this kind that is not below `least`."""
    is_number = isinstance(value, kind)
    return is_number and least <= value < np.inf


def _is_one_of(value: object, *options: str | None) -> bool:
    # The type comes first, since an array would be compared element by element.
    return isinstance(value, str | None) and value in options


def _is_array_like(value: object) -> bool:
    has_items = hasattr(value, "__len__") or hasattr(value, "__array__")
    return has_items and not np.isscalar(value)
