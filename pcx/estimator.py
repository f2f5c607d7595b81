"""`PCX`, the front of the library."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import nn
from zennit.core import Composite

from pcx import pipeline
from pcx.audit.findings import MIN_SCORE, Audit, audit
from pcx.audit.samples import sample_table
from pcx.binding import REFIT, Binding
from pcx.concepts.explain import Explanation, explain
from pcx.concepts.explorer import Explorer
from pcx.concepts.strategies import Strategies
from pcx.data.classes import Classes
from pcx.errors import DataError, NotFittedError
from pcx.prototypes.bank import POWER
from pcx.prototypes.calibration import Calibration
from pcx.prototypes.fitting import Fit, usable
from pcx.prototypes.selection import prototype_counts
from pcx.results import Prediction
from pcx.run.summary import Summary, summarise
from pcx.store.files import require_match
from pcx.store.runs import read_run, write_run
from pcx.support.files import side_file
from pcx.validation import judge, predicted_rows

if TYPE_CHECKING:
    from pcx.concepts.figures import Figures

_SAVED = ("covariance_type", "reg_covar", "power", "false_alarm_rate", "random_state", "unlabelled")


class PCX(BaseEstimator):
    """Prototypes of a classifier's strategies, and a verdict on each new prediction.

    Parameters
    ----------
    model
        Any PyTorch classifier. It is copied and never changed.
    layer
        A name from `named_modules()`. None picks the last feature map.
    composite
        The concept score: a name such as "epsilon_plus_flat", or any zennit `Composite`.
    n_prototypes
        For each class: a number, a mapping from labels or names to numbers, or "auto".
    classes
        `classes[label]` is the model output for a label. Folder names work as keys too.
    false_alarm_rate
        The share of ordinary samples to flag.
    store
        An HDF5 file for the concept vectors, from which an interrupted fit resumes.
    device, precision
        Where to run (by default where the model is), and "float32" or "bfloat16".
    covariance_type, reg_covar
        See `PrototypeMixture`. The paper has "full" and a number such as 1e-6.
    power
        Mixtures are fitted on `sign(v) * abs(v) ** power`. The paper has 1.
    class_names
        A name for each label, or a file of them. By default those of the data set or the model.
    unlabelled
        Ignore any labels, and fit by predicted class.
    preprocessing
        Turns a PIL image into a tensor, for data given as files. By default the model's own.
    concept_axis, output
        The layer's axis of concepts, and the model output that holds the logits, where pcx
        cannot tell.
    concept
        A zennit-crp `Concept` that defines the concepts, in place of channels.
    heatmap_composite
        The composite for heatmaps; see `CRP` for the default.
    overwrite
        Replace a `store` that was made with other settings, instead of refusing it.
    backend, address
        "ray" shares extraction and fitting among the workers of the Ray cluster at `address`, or
        of a new one on this machine.

    Attributes
    ----------
    layer_, store_, class_names_, mixtures_ (by label), calibration_
    """

    def __init__(
        self,
        model: nn.Module | None,
        layer: str | None = None,
        *,
        composite: str | Composite = "epsilon",
        n_prototypes: int | Mapping[Any, int] | Literal["auto"] = "auto",
        classes: Classes = None,
        false_alarm_rate: float = 0.05,
        store: str | Path | None = None,
        device: str | torch.device | None = None,
        precision: str = "float32",
        random_state: int | None = 0,
        covariance_type: str = "tied",
        reg_covar: float | str = "auto",
        power: float = POWER,
        class_names: Sequence[str] | str | Path | None = None,
        unlabelled: bool = False,
        preprocessing: Callable[..., Any] | None = None,
        concept_axis: int | None = None,
        concept: Any = None,
        output: int | str | None = None,
        heatmap_composite: str | Composite | None = None,
        overwrite: bool = False,
        backend: Literal["local", "ray"] = "local",
        address: str | None = None,
        progress: bool = True,
    ) -> None:
        self.model = model
        self.layer = layer
        self.composite = composite
        self.n_prototypes = n_prototypes
        self.classes = classes
        self.false_alarm_rate = false_alarm_rate
        self.store = store
        self.device = device
        self.precision = precision
        self.random_state = random_state
        self.covariance_type = covariance_type
        self.reg_covar = reg_covar
        self.power = power
        self.class_names = class_names
        self.unlabelled = unlabelled
        self.preprocessing = preprocessing
        self.concept_axis = concept_axis
        self.concept = concept
        self.output = output
        self.heatmap_composite = heatmap_composite
        self.overwrite = overwrite
        self.backend = backend
        self.address = address
        self.progress = progress

    def fit(self, data: Any) -> Self:
        """Fit on a DataLoader, a Dataset, `(inputs, labels)`, a folder, a label list or a store."""
        self._adopt(*pipeline.fit(self, data))
        return self

    def update(self, data: Any, classes: Classes = None) -> Self:
        """Fit on data that has grown, and extract only the samples that are new or changed.

        `data` is all of it: a folder, or a data set with the new samples at its end. `classes`
        is needed if there are new ones, unless they are WordNet ids. The calibration starts anew.
        """
        self._require_fitted()
        self.binding_.checked_model()
        source, grown = self.binding_.open(data), copy.copy(self).set_params(layer=self.layer_)
        grown.classes = pipeline.classes_after_growth(self, source) if classes is None else classes
        binding, fit = pipeline.fit(grown, source, self.store_)
        fit.adopt_notes(self.fit_, self.store_.classes.labels_in(binding.store.classes))
        self.classes = grown.classes
        self._adopt(binding, fit)
        return self

    def calibrate(self, data: Any) -> Self:
        """Reset the p-values from ordinary samples that neither model nor prototypes have seen.

        A new sample like them is then flagged with probability at most `false_alarm_rate`.
        """
        result = self.predict(data)
        if self.binding_.are_stored(result.index, result.relevance):
            warnings.warn(
                "These are training samples, so too many new ones will be flagged. Calibrate on "
                "samples that were held out.",
                stacklevel=2,
            )
        calibration = Calibration("held-out", result.outlier_score)
        if not calibration.can_flag(self.false_alarm_rate):
            raise DataError(
                f"{len(calibration.scores)} samples are too few to flag anything at a false-alarm "
                f"rate of {self.false_alarm_rate}. Give at least "
                f"{int(np.ceil(1 / self.false_alarm_rate)) - 1}, and better several hundred."
            )
        self.fit_.calibration = calibration
        return self

    def predict(self, data: Any) -> Prediction:
        """Validate one input, a batch, a Dataset, a DataLoader, image files or a store."""
        self._require_fitted()
        pipeline.check_rate(self.false_alarm_rate)
        rows = predicted_rows(self.binding_, data, self.progress)
        return judge(rows, self.fit_, self.class_names_, self.false_alarm_rate)

    def transform(self, data: Any) -> np.ndarray:
        """Concept vectors `(samples, concepts)` for the predicted classes."""
        self._require_fitted()
        return predicted_rows(self.binding_, data, self.progress).vectors

    def score_samples(self, data: Any) -> np.ndarray:
        """Log-likelihoods under the predicted classes; higher is more normal."""
        return self.predict(data).log_likelihood

    def summary(self) -> Summary:
        """A few lines on the fit; `.classes` is a table with a row for each class."""
        self._require_fitted()
        asked = prototype_counts(self.n_prototypes, self.store_.classes)
        return summarise(self.store_, self.fit_, self.false_alarm_rate, asked)

    def explain(
        self, x: Any, label: int | str | None = None, prototype: int | None = None
    ) -> Explanation:
        """How one input differs from its nearest prototype, concept by concept.

        Give `label`, `prototype` or both to compare with another: why not that one?
        """
        return explain(self.concepts, x, label, prototype, self.false_alarm_rate)

    def heatmaps(
        self, x: Any, concepts: Sequence[Any], label: int | str | None = None
    ) -> np.ndarray:
        """For one input, a heatmap for each entry of `concepts`; by default for its prediction.

        An entry is a concept, a list of them, or a zennit-crp condition dictionary.
        """
        return self.concepts.heatmaps(x, concepts, label)

    def audit(self, min_score: float = MIN_SCORE) -> Audit:
        """Shortcuts, bad labels, clusters of outliers and shared strategies, the gravest first."""
        self._require_fitted()
        return audit(self.store_, self.fit_, min_score, self.progress)

    def report(self, path: str | Path = "report.html") -> Path:
        """Write an HTML report that opens from disk, and return the page's path."""
        from pcx.report.builder import write_report

        return write_report(Path(path), self.concepts, self.summary(), self.audit())

    def sample_table(self, findings: Audit | None = None) -> pd.DataFrame:
        """Every training sample with its prototype, its p-value and its part in the findings."""
        findings = self.audit() if findings is None else findings
        return sample_table(self.store_, self.fit_, findings, self.false_alarm_rate)

    def mark(
        self, label: int | str, prototype: int, mark: str | None = None, name: str | None = None
    ) -> Self:
        """Mark a prototype "valid", "spurious" or "mislabelled", or name it. "" removes either.

        `save` keeps both, and `predict` reports them for each sample.
        """
        members = self.concepts.members(label)
        self.fit_.notes.set_prototype(
            (members.label, members.require_prototype(prototype)), mark, name
        )
        return self

    def marked_samples(self, mark: str = "spurious") -> np.ndarray:
        """The data set indices of the training samples behind the prototypes with this mark."""
        self._require_fitted()
        marks = self.fit_.notes.of_samples(self.store_.predictions, self.fit_.prototype)[1]
        return self.store_.indices[(marks == mark) & usable(self.store_, self.layer_)]

    def name_concept(self, concept: int, name: str) -> Self:
        self.fit_.notes.set_concept(self.concepts.ids([concept])[0], name)
        return self

    @property
    def strategies(self) -> Strategies:
        """Comparisons of prototypes, classes and data sets, and SpRAy."""
        return Strategies(self.concepts, self.false_alarm_rate)

    @property
    def concepts(self) -> Explorer:
        """Reference samples and inverse search."""
        self._require_fitted()
        return self._explorer

    @property
    def plot(self) -> "Figures":
        """The figures, as in `run.plot.prototypes("shirt")`."""
        from pcx.concepts.figures import Figures  # matplotlib is slow to import

        return Figures(self.concepts)

    def save(self, path: str | Path) -> None:
        """Write vectors, prototypes and calibration to one HDF5 file. It holds no code."""
        self._require_fitted()
        settings = {name: getattr(self, name) for name in _SAVED}
        counts = self.n_prototypes
        settings["n_prototypes"] = list(counts.items()) if isinstance(counts, Mapping) else counts
        settings["model_name"] = self.model_name_
        with self.mixtures_.moving_to(path := Path(path)):
            write_run(path, self.store_, {**self.fit_.state(), "settings": settings})
        if self.store_.path == side_file(path):
            self.store_.path = path.absolute()
            side_file(path).unlink()

    @classmethod
    def load(
        cls, path: str | Path, model: nn.Module | None = None, data: Any = None, **options: Any
    ) -> Self:
        """Open a saved run. Without `model`, all works that needs only the stored vectors.

        `data` is the training data, for figures; an image folder is remembered. `options` are
        constructor arguments, such as `device`, or `composite` if it was an object.
        """
        store, state = read_run(Path(path))
        fit, settings = Fit.from_state(state), state["settings"]
        model_name = settings.pop("model_name")
        if isinstance(settings["n_prototypes"], list):
            settings["n_prototypes"] = dict(settings["n_prototypes"])
        stored = {key: store.fingerprint[key] for key in ("composite", "precision", "classes")}
        run = cls(model, **{"layer": fit.layer, **settings, **stored, **options})
        require_match({"layer": fit.layer}, {"layer": store.layer_name(run.layer)}, path, REFIT)
        run._adopt(pipeline.bind(run, store, fit.layer, data), fit)
        run.model_name_ = model_name
        if data is not None:
            _ = run.binding_.training  # refuses other data now, not in the middle of a figure
        return run

    @property
    def calibration_(self) -> str:
        return self.fit_.calibration.kind

    def _adopt(self, binding: Binding, fit: Fit) -> None:
        self.binding_, self.fit_ = binding, fit
        self.store_, self.layer_ = binding.store, fit.layer
        self.class_names_, self.mixtures_ = binding.store.classes.names, fit.bank.mixtures
        self._explorer = Explorer(binding, fit, self.heatmap_composite, self.progress)
        self.model_name_: str | None = getattr(self.model, "hub_name", None)

    def _require_fitted(self) -> None:
        if not hasattr(self, "fit_"):
            raise NotFittedError("This PCX is not fitted yet. Call fit(data) or PCX.load(path).")

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        if hasattr(self, "fit_"):
            return repr(self.summary())
        return f"PCX({type(self.model).__name__}, layer={self.layer!r}), not fitted"

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_() if hasattr(self, "fit_") else None

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {}  # scikit-learn's diagram would hide the summary
