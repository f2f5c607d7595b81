"""`PCX`, the front of the library."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import nn
from zennit.core import Composite

from pcx import binding
from pcx.data.batches import Inputs
from pcx.data.classes import Classes, ClassMap, label_problem, map_classes
from pcx.data.sources import Indexed, Source, open_source
from pcx.errors import DataError, MismatchError, ModelError, NotFittedError, PCXError
from pcx.extraction.extract import fill_store
from pcx.extraction.extractor import Extractor
from pcx.memorisation import fit_with_views
from pcx.progress import progress_bar
from pcx.prototypes.bank import NO_PROTOTYPE
from pcx.prototypes.calibration import Calibration
from pcx.prototypes.crossfit import Recipe
from pcx.prototypes.fitting import Fit, fit_prototypes
from pcx.prototypes.mixture import PrototypeMixture
from pcx.relevance.composites import describe
from pcx.relevance.engine import Engine
from pcx.relevance.private import edit_marks, weights_digest
from pcx.results import Prediction
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore
from pcx.store.runs import read_run, write_run
from pcx.summary import Summary, summarise

_SAVED = ("covariance_type", "reg_covar", "false_alarm_rate", "random_state", "unlabelled")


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
    unlabelled
        Ignore any labels, and fit by predicted class.
    preprocessing
        Turns a PIL image into a tensor, for data given as files. By default the model's own.
    concept_axis, output
        The layer's axis of concepts, and the model output that holds the logits, where pcx
        cannot tell.
    overwrite
        Replace a `store` that was made with other settings, instead of refusing it.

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
        unlabelled: bool = False,
        preprocessing: Callable[..., Any] | None = None,
        concept_axis: int | None = None,
        output: int | str | None = None,
        overwrite: bool = False,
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
        self.unlabelled = unlabelled
        self.preprocessing = preprocessing
        self.concept_axis = concept_axis
        self.output = output
        self.overwrite = overwrite
        self.progress = progress

    def fit(self, data: Any) -> Self:
        """Fit on a DataLoader, a Dataset, `(inputs, labels)`, a folder or a `RelevanceStore`."""
        self._check_settings()
        source = extractor = None
        if isinstance(data, RelevanceStore):
            store, layer = data, data.layer_name(self.layer)
            self._require_origin(store)
            if store.fingerprint["target"] == "label" and (
                problem := label_problem(store.labels, store.predictions)
            ):
                raise DataError(problem)
        else:
            source = open_source(data, self.model, self.preprocessing)
            extractor = self._new_extractor(source)
            self._asked(extractor.classes)  # a mistake in it should not cost a pass over the data
            target: Any = "prediction" if self.unlabelled else "label"
            store = fill_store(
                extractor, source, self.store, target, self.overwrite, True, self.progress
            )
            layer = store.layers[0]
        seed = int(np.random.default_rng(self.random_state).integers(2**31))
        recipes = [
            Recipe(count, self.covariance_type, self.reg_covar, seed)
            for count in self._asked(store.classes)
        ]
        fit = partial(fit_prototypes, store, layer, recipes, progress=self.progress)
        result = fit_with_views(fit, store, source, extractor, seed, self.progress)
        self._adopt(store, result, source, extractor)
        return self

    def calibrate(self, data: Any) -> Self:
        """Reset the p-values from ordinary samples that neither model nor prototypes have seen.

        A new sample like them is then flagged with probability at most `false_alarm_rate`.
        """
        calibration = Calibration("held-out", self.predict(data).outlier_score)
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
        self._check_rate()
        if isinstance(data, RelevanceStore):
            keys = ("weights", "composite", "classes")
            own = {key: self.store_.fingerprint[key] for key in keys}
            require_match(data.fingerprint, own, data.path, binding.REFIT)
            vectors, totals = data.as_predicted(self.layer_, np.arange(len(data)))
            return self._judge(
                data.indices, data.files, np.array(data.predictions), vectors, totals
            )
        source = binding.open_new_data(self.store_, data, self._transform())
        extractor = self._extractor_for(source.example())
        binding.warn_of_other_size(self.store_, source.example())
        parts = []
        show = self.progress and source.size != 1
        with progress_bar("Predicting", show, total=source.size) as bar:
            for batch in source.batches(extractor.engine.device):
                parts.append((batch.indices, *extractor.predicted(batch)))
                bar.update(len(batch.indices))
        indices, labels, vectors, totals = map(np.concatenate, zip(*parts, strict=True))
        files = np.array(source.files, object)[indices] if source.files else None
        return self._judge(indices, files, labels, vectors, totals)

    def transform(self, data: Any) -> np.ndarray:
        """Concept vectors `(samples, concepts)` for the predicted classes."""
        return self.predict(data).relevance

    def score_samples(self, data: Any) -> np.ndarray:
        """Log-likelihoods under the predicted classes; higher is more normal."""
        return self.predict(data).log_likelihood

    def summary(self) -> Summary:
        """A few lines on the fit; `.classes` is a table with a row for each class."""
        self._require_fitted()
        asked = self._asked(self.store_.classes)
        return summarise(self.store_, self.fit_, self.false_alarm_rate, asked)

    def save(self, path: str | Path) -> None:
        """Write vectors, prototypes and calibration to one HDF5 file. It holds no code."""
        self._require_fitted()
        settings = {name: getattr(self, name) for name in _SAVED}
        counts = self.n_prototypes
        settings["n_prototypes"] = list(counts.items()) if isinstance(counts, Mapping) else counts
        settings["model_name"] = self.model_name_
        write_run(Path(path), self.store_, {**self.fit_.state(), "settings": settings})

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
        run = cls(model, fit.layer, **{**settings, **stored, **options})
        run._require_origin(store)
        run._adopt(store, fit, data, None)
        run.model_name_ = model_name
        if data is not None:
            run._training_data()
        return run

    @property
    def calibration_(self) -> str:
        return self.fit_.calibration.kind

    def _adopt(
        self, store: RelevanceStore, fit: Fit, data: Any, extractor: Extractor | None
    ) -> None:
        self.store_, self.fit_, self.layer_ = store, fit, fit.layer
        self.class_names_ = store.classes.names
        self.mixtures_: dict[int, PrototypeMixture] = fit.bank.mixtures
        self.model_name_: str | None = getattr(self.model, "hub_name", None)
        self._data, self._extractor = data, extractor
        self._marks = edit_marks(self.model) if extractor and self.model else None

    def _judge(
        self, indices: np.ndarray, files: Any, labels: np.ndarray, vectors: Any, totals: Any
    ) -> Prediction:
        match = self.fit_.bank.match(labels, vectors)
        scores = self.fit_.bank.scores(labels, match.distance, totals)
        p_values = self.fit_.calibration.p_values(scores)
        flagged = p_values <= self.false_alarm_rate
        reasons = np.select(
            [match.prototype == NO_PROTOTYPE, flagged],
            ["the predicted class has no prototypes", "unlike the prototypes of its class"],
            "",
        )
        return Prediction(
            index=indices,
            file=np.full(len(labels), None) if files is None else files,
            label=labels,
            class_name=np.array([self.class_names_[label] for label in labels], object),
            prototype=match.prototype,
            log_likelihood=match.log_likelihood,
            outlier_score=scores,
            p_value=p_values,
            is_outlier=flagged,
            reason=reasons.astype(object),
            relevance=vectors,
            calibration=self.calibration_,
        )

    def _model(self) -> nn.Module:
        if self.model is None:
            raise ModelError("This needs the model. Pass it, as in PCX.load(path, model).")
        return self.model

    def _engine(self, example: Inputs, output: int | str | None) -> Engine:
        return Engine(
            self._model(), example, self.composite,
            device=self.device, precision=self.precision, output=output,
        )  # fmt: skip

    def _new_extractor(self, source: Source) -> Extractor:
        engine = self._engine(source.example(), self.output)
        classes = map_classes(self.classes, source.class_names, engine.n_outputs)
        weights = weights_digest(self._model())
        return Extractor(engine, [self.layer], classes, weights, self.concept_axis)

    def _extractor_for(self, example: Inputs) -> Extractor:
        """The extractor that made the stored vectors, rebuilt if need be."""
        store, marks = self.store_, edit_marks(self._model())
        if marks != self._marks:  # the model may have been trained since
            self._require_origin(store)
            self._marks = marks
        if self._extractor is None:
            made = store.fingerprint
            axis = made["concept_axes"][store.layers.index(self.layer_)]
            engine = self._engine(example, made["output"])
            self._extractor = Extractor(engine, [self.layer_], store.classes, made["weights"], axis)
        return self._extractor

    def _require_origin(self, store: RelevanceStore) -> None:
        """Refuse vectors that this model and these settings would not give."""
        if self.model is None:
            return
        if isinstance(self.composite, str) and "#" in self.composite:
            raise MismatchError(
                f"{store.path} was made with the customised composite {self.composite}, which a "
                "file cannot hold. Pass it again: PCX.load(path, model, composite=...)."
            )
        now: dict[str, Any] = {
            "weights": weights_digest(self.model),
            "composite": describe(self.composite),
        }
        if self.classes is not None and not isinstance(self.classes, Mapping):
            now["classes"] = np.asarray(self.classes).tolist()
        require_match(store.fingerprint, now, store.path, binding.REFIT)

    def _transform(self) -> Callable[..., Any] | None:
        """How image files become inputs: as they did in training."""
        fitted_on = self._data if isinstance(self._data, Source) else None
        own = fitted_on.transform if fitted_on and not fitted_on.is_random else None
        return self.preprocessing or binding.stored_preprocessing(self.store_) or own

    def _training_data(self) -> Indexed:
        if not isinstance(self._data, Indexed):
            self._data = binding.training_data(
                self.store_, self._data, self._transform(), self.model
            )
        return self._data

    def _asked(self, classes: ClassMap) -> list[int | None]:
        """The number of prototypes for each label; None lets pcx choose."""
        counts: list[Any] = [self.n_prototypes] * len(classes)
        if isinstance(self.n_prototypes, Mapping):
            given = {classes.label(key): count for key, count in self.n_prototypes.items()}
            counts = [given.get(label, "auto") for label in range(len(classes))]
        if not all(
            count == "auto" or (isinstance(count, Integral) and count > 0) for count in counts
        ):
            raise PCXError(
                "n_prototypes must be a positive whole number, 'auto', or a mapping from classes "
                f"to those, not {self.n_prototypes!r}."
            )
        return [None if count == "auto" else int(count) for count in counts]

    def _check_settings(self) -> None:
        self._check_rate()
        PrototypeMixture(
            1, self.covariance_type, self.reg_covar, self.random_state
        )._validate_params()

    def _check_rate(self) -> None:
        rate = self.false_alarm_rate
        if not (isinstance(rate, Real) and 0 < rate < 1):
            raise PCXError(
                f"false_alarm_rate must lie between 0 and 1, such as 0.05, not {rate!r}."
            )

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
