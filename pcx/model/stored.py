"""The `ConceptModel` that a store was made with."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from pcx.data.classes import require_class_folders
from pcx.data.display import Display
from pcx.data.expectations import Expectations
from pcx.data.labels import as_python
from pcx.data.preprocessing import Preprocessing, require_normalisation
from pcx.data.rows import Rows, joined_rows
from pcx.data.sources import Source
from pcx.data.table import baseline_column
from pcx.errors import DataError, PCXError
from pcx.model.concept_model import ConceptModel
from pcx.model.origin import REFIT, Origin
from pcx.model.settling.columns import require_absent_labels, require_same_headings
from pcx.model.tasks import BuiltIn, Embedding, MultiLabel, Regression, task_of
from pcx.model.tasks.annotated import Annotated
from pcx.model.tasks.names import is_auto, restored_task, settings_of
from pcx.relevance.network import Network
from pcx.relevance.private import private_copy
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore


def model_of_store(model: Any, store: RelevanceStore, **settings: Any) -> ConceptModel:
    """`model` under the store's settings. It is refused now, and at each use, if it differs."""
    fingerprint = store.fingerprint
    bound = ConceptModel.of(model, **settings)
    if isinstance(model, nn.Module | str | None):  # these bring no settings of their own
        for name in ("composite", "precision"):
            if settings.get(name) is None:
                setattr(bound, name, fingerprint[name])
    layers = store.layer_names(bound.layers)
    asked = [bound.layers] if isinstance(bound.layers, str) else bound.layers or layers
    definitions = {store.layer_names(name)[0]: bound.definition(name) for name in asked}
    bound.layers = layers
    bound.output = fingerprint["output"]
    bound.concept_axis = {layer: store.concept_axis(layer) for layer in layers}
    bound.basis, bound.concept = None, definitions
    bound.classes, bound.class_map = store.classes.as_option, store.classes
    bound.expectations = _expectations(store)
    bound.origin, bound.depths = Origin.of(store), store.depths
    if (task := stored_task(store)) is not None:
        _require_same_task(bound.task, task, store)
        bound.task = task
    usual = {x: store.read(baseline_column(x)) for x in layers if store.has(baseline_column(x))}
    bound.baselines = usual or None
    if settings.get("classes") is not None and not isinstance(task, Annotated):
        _require_same_outputs(settings["classes"], store)
    if isinstance(bound.model, nn.Module):
        bound.origin.require_settings(bound.composite, task_of(bound.task), definitions)
        _require_made_by(bound, bound.origin)
    return bound


def stored_task(store: RelevanceStore) -> BuiltIn | None:
    """The task as the training data has settled it. None for one of the user's own."""
    if store.task_name == "custom":
        return None
    settings = store.description.get("task") or {"name": store.task_name}
    return restored_task(settings, store.learned_by_task())


def _require_same_task(given: Any, task: BuiltIn, store: RelevanceStore) -> None:
    """A name agrees with any settings, and so does a setting that was left open."""
    if is_auto(given):
        return
    asked = settings_of(task_of(given)) or {"name": type(given).__name__}
    if isinstance(given, str):
        asked = {"name": asked["name"]}
    stored = settings_of(task) or {}
    if any(value is not None and stored.get(key) != value for key, value in asked.items()):
        require_match({"task": repr(task)}, {"task": repr(given)}, store.path, REFIT)


def _require_made_by(model: ConceptModel, *origins: Origin) -> None:
    """Refuse a model whose weights or behaviour differ from those behind any of the stores."""
    digest = model.digest()
    for origin in origins:
        origin.require_weights(digest)
    with model._cache.lock:
        network = _network_of(model)
        for origin in origins:
            origin.require_network(network)


def _network_of(model: ConceptModel) -> Network:
    """Any private copy will do. A new one is not kept, since no real batch has checked it."""
    head = model.task.centres if isinstance(model.task, Embedding) else None
    for engine in model._cache.engines():
        has_no_head = head is None and engine.network.head is None
        if has_no_head and model.output in (None, engine.network.output):
            return engine.network
    with torch.inference_mode(False):
        private = private_copy(model.module, model.device)
        return Network(private, "input_x_gradient", model.output, head)


def rows_of(model: ConceptModel, data: Any, **keep: Any) -> tuple[Rows, Source | RelevanceStore]:
    """The predictions of a run's model, and the opened data. A store spares the pass.

    `keep` goes to the `Extractor`.
    """
    if not isinstance(data, RelevanceStore):
        with model.unchanged():
            source = model.open(data)
            batches = model._lazy_rows(source, "prediction", **keep)
        return joined_rows(list(batches)), source
    assert model.origin is not None and model.expectations is not None
    keys = ("weights", "composite", "classes", "task", "centres", "output")
    made_with = {key: model.origin.fingerprint.get(key) for key in keys}
    require_match(data.fingerprint, made_with, data.path, REFIT)
    origin = Origin.of(data)
    if not origin.compare_probes(model.origin) and isinstance(model.model, nn.Module):
        _require_made_by(model, model.origin, origin)
    rows = data.rows(model.layers)
    for layer in rows.layers:
        stored, needed = (
            _concepts_in(f, layer) for f in (data.fingerprint, model.origin.fingerprint)
        )
        require_match(stored, needed, data.path, REFIT)
    require_normalisation(model.expectations.normalisation, data.description["normalisation"])
    return rows, data


def held_out_rows(
    model: ConceptModel, data: Any, keep_outputs: bool, labels: Any = None
) -> tuple[Rows, list[str]]:
    """The rows of the valid samples, and any reasons not to use their labels."""
    assert model.expectations is not None and model.class_map is not None
    problems: list[str] = []
    if isinstance(data, RelevanceStore):
        folders = data.description.get("folders")
    else:
        data = model.with_labels(model.open(data), labels)
        folders = data.class_names
    if isinstance(model.task, MultiLabel) and isinstance(data, Source):
        require_absent_labels(data)
    if isinstance(model.task, MultiLabel | Regression):
        require_same_headings(model.expectations.folders, folders)
        folders = None
    try:
        known = None if isinstance(model.task, Annotated) else model.class_map.names
        require_class_folders(model.expectations.folders or known or folders or [], folders)
    except DataError as problem:
        problems.append(str(problem))
    rows, _ = rows_of(model, data, keep_outputs=keep_outputs, label_problems=problems)
    return rows[rows.prediction >= 0], problems


def _concepts_in(fingerprint: Mapping[str, Any], layer: str) -> dict[str, Any]:
    axis = fingerprint["concept_axes"][fingerprint["layers"].index(layer)]
    return {"concept_axis": axis, "concepts": (fingerprint["concepts"] or {}).get(layer)}


def can_explain(model: ConceptModel) -> bool:
    """Whether the model is at hand. One that a run only names may be out of reach, or another."""
    if isinstance(model.model, str) and model.origin is not None:
        name = model.model
        try:
            model.origin.require_weights(model.digest())
        except PCXError as error:
            warnings.warn(f"Going on without the model {name}. {error}", stacklevel=3)
            model.model = None
    return model.model is not None


def _require_same_outputs(classes: Any, store: RelevanceStore) -> None:
    stored = store.classes.outputs
    values = store.classes.values
    if isinstance(classes, Mapping) and values is not None and set(classes) == set(values):
        outputs = [int(classes[value]) for value in values]
    elif isinstance(classes, Mapping):  # a mapping by name has no order to compare
        by_name = all(isinstance(key, str) for key in classes)
        outputs = [int(classes[key]) for key in sorted(classes)]
        outputs = stored if by_name and set(stored) <= set(outputs) else outputs
    else:
        outputs = as_python(classes)
    require_match(store.fingerprint, {"classes": outputs}, store.path, REFIT)


def _expectations(store: RelevanceStore) -> Expectations:
    description = store.description
    normalisation, preprocessing = description["normalisation"], description["preprocessing"]
    black, white = description["value_range"]
    stored_display = Display(np.array(black), np.array(white))
    display = Display.known(*normalisation) if normalisation else stored_display
    return Expectations(
        shape=description["input_shape"],
        normalisation=normalisation,
        display=Display(display.black, display.white, description.get("channel_axis", 1)),
        folders=description.get("folders"),
        columns=description.get("columns"),
        from_files=description["has_files"],
        transform=Preprocessing(**preprocessing) if preprocessing else None,
    )
