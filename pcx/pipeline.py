"""The way from an estimator's settings and some data to a fit."""

import secrets
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pcx.binding import REFIT, Binding, require_model
from pcx.data.classes import Classes, class_names_of, is_wordnet, label_problem
from pcx.data.opening import open_source
from pcx.data.sources import Source
from pcx.errors import DataError, PCXError
from pcx.extraction.extract import fill_store
from pcx.extraction.extractor import Extractor, build_extractor
from pcx.memorisation import fit_with_views
from pcx.prototypes.crossfit import MixtureSettings
from pcx.prototypes.fitting import Fit, fit_prototypes
from pcx.prototypes.mixture import PrototypeMixture
from pcx.prototypes.selection import prototype_counts
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore
from pcx.support.cluster import open_pool
from pcx.support.files import side_file
from pcx.support.pool import Pool

if TYPE_CHECKING:
    from pcx.estimator import PCX


def fit(run: "PCX", data: Any, earlier: RelevanceStore | None = None) -> tuple[Binding, Fit]:
    """Samples that the store `earlier` holds are not extracted again."""
    _check_settings(run)
    with open_pool(run.backend, run.address) as pool:
        if isinstance(data, RelevanceStore):
            binding = bind(run, _as_asked(run, data), data.layer_name(run.layer))
        else:
            binding = _extract(run, open_source(data, run.model, run.preprocessing), pool, earlier)
        seed = secrets.randbits(31) if run.random_state is None else run.random_state
        settings = [
            MixtureSettings(count, run.covariance_type, run.reg_covar, seed)
            for count in prototype_counts(run.n_prototypes, binding.store.classes)
        ]
        where = binding.store, binding.layer
        fitting = partial(
            fit_prototypes, *where, settings, run.power, progress=run.progress, pool=pool
        )
        return binding, fit_with_views(fitting, binding, seed, run.progress)


def bind(
    run: "PCX", store: RelevanceStore, layer: str, data: Any = None, ready: Extractor | None = None
) -> Binding:
    if run.classes is not None and ready is None:
        outputs: Any = run.classes
        if isinstance(outputs, Mapping):
            outputs = [outputs[key] for key in sorted(outputs)]
        require_match(
            store.fingerprint, {"classes": np.asarray(outputs).tolist()}, store.path, REFIT
        )
    settings = run.composite, run.device, run.precision, run.preprocessing, run.concept
    return Binding(store, layer, run.model, *settings, data, ready)


def classes_after_growth(run: "PCX", source: Source) -> Classes:
    """The model outputs of data that has grown, if they follow from the earlier ones."""
    earlier, folders = run.store_, source.class_names or []
    if isinstance(run.classes, Mapping) and all(name in run.classes for name in folders or [""]):
        return run.classes
    if is_wordnet(folders) and not is_wordnet(earlier.classes.names):
        return None
    labels, rows = np.unique(earlier.labels, return_index=True)
    files = [""] * len(rows) if earlier.files is None else earlier.files[rows]
    had = {file.partition("/")[0]: label for file, label in zip(files, labels, strict=True)}
    shifted = any(had.get(name, label) != label for label, name in enumerate(folders))
    if not run.unlabelled and (shifted or len(folders) > len(earlier.classes)):
        raise DataError("The data has new classes. Pass classes= (--classes) for all of them.")
    return earlier.classes.outputs


def check_rate(rate: Any) -> None:
    if not (isinstance(rate, Real) and 0 < float(rate) < 1):
        raise PCXError(f"false_alarm_rate must lie between 0 and 1, such as 0.05, not {rate!r}.")


def _check_settings(run: "PCX") -> None:
    if not isinstance(run.random_state, Integral | None):
        raise PCXError(f"random_state must be a whole number or None, not {run.random_state}.")
    if not (isinstance(run.power, Real) and 0 < run.power <= 1):
        raise PCXError(f"power must be above 0 and at most 1, not {run.power!r}.")
    check_rate(run.false_alarm_rate)
    PrototypeMixture(1, run.covariance_type, run.reg_covar, run.random_state).check_parameters()


def _extract(run: "PCX", source: Source, pool: Pool, earlier: RelevanceStore | None) -> Binding:
    axis, output, names = run.concept_axis, run.output, class_names_of(run.class_names)
    overwrite: Any = run.overwrite
    path = run.store
    if earlier is not None:
        axis, output = earlier.concept_axis(run.layer), earlier.fingerprint["output"]
        overwrite, names, path = "if different", None, path and side_file(Path(path))
    extractor = build_extractor(
        require_model(run.model), source, [run.layer], composite=run.composite, classes=run.classes,
        class_names=names, labelled=not run.unlabelled, device=run.device, precision=run.precision,
        output=output, concept_axis=axis, concept=run.concept,
    )  # fmt: skip
    if earlier is not None:
        extractor.classes = extractor.classes.named_as(earlier.classes)
    prototype_counts(run.n_prototypes, extractor.classes)  # a mistake should not cost a pass
    target: Any = "prediction" if run.unlabelled else "label"
    store = fill_store(
        extractor, source, path, target, overwrite, True, run.progress, pool, earlier
    )
    _require_matching_labels(store)
    return bind(run, store, store.layers[0], source, extractor)


def _as_asked(run: "PCX", store: RelevanceStore) -> RelevanceStore:
    """A given store, with the estimator's class names. Other settings must be the store's."""
    _require_matching_labels(store)
    if run.unlabelled:
        require_match(store.fingerprint, {"target": "prediction"}, store.path, REFIT)
    names = class_names_of(run.class_names)
    return store if names is None else store.renamed(names)


def _require_matching_labels(store: RelevanceStore) -> None:
    by_label = store.fingerprint["target"] == "label"
    if by_label and (problem := label_problem(store.labels, store.predictions)):
        raise DataError(problem)
