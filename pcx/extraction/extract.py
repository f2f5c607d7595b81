"""A whole data set into a store: fingerprint, resume, check the labels, publish."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from zennit.core import Composite

from pcx.data import images, preprocessing
from pcx.data.batches import label_array, main_input
from pcx.data.classes import Classes, label_problem
from pcx.data.display import Display
from pcx.data.opening import open_source
from pcx.data.sources import Indexed, Source, loader_faults
from pcx.errors import DataError, MismatchError
from pcx.extraction.extractor import Extractor, Target, build_extractor
from pcx.extraction.rows import extracted_rows
from pcx.extraction.update import updated_rows
from pcx.relevance.composites import describe_object
from pcx.relevance.engine import Engine
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore
from pcx.store.writer import START_OVER, Columns, StoreWriter
from pcx.support.cluster import open_pool
from pcx.support.files import ScratchFolder, only_writer
from pcx.support.pool import Pool
from pcx.support.progress import progress_bar


def extract(
    model: nn.Module,
    data: Any,
    layers: str | Sequence[str] | None = None,
    *,
    path: str | Path | None = None,
    composite: str | Composite = "epsilon",
    target: Target = "label",
    classes: Classes = None,
    device: str | torch.device | None = None,
    precision: str = "float32",
    concept_axis: int | Mapping[str, int] | None = None,
    concept: Any = None,
    output: int | str | None = None,
    overwrite: bool = False,
    backend: str = "local",
    address: str | None = None,
    progress: bool = True,
) -> RelevanceStore:
    """Concept vectors of every sample at all `layers`, in one pass.

    `target` is the class to explain; samples without a label explain their prediction. Without
    `path` the store is a temporary file. With it, an interrupted call resumes and a finished
    store is reused, provided that model, settings and data are the same. The other arguments
    are those of `PCX`.
    """
    source = open_source(data, model)
    names = [layers] if layers is None or isinstance(layers, str) else list(layers)
    extractor = build_extractor(
        model, source, names, composite=composite, classes=classes, labelled=target == "label",
        device=device, precision=precision, output=output, concept_axis=concept_axis,
        concept=concept,
    )  # fmt: skip
    # Named classes that cannot be the outputs are an error; bare numbers may be chosen targets.
    strict = bool(source.class_names) and len(source.class_names or ()) != len(extractor.classes)
    with open_pool(backend, address) as pool:
        return fill_store(extractor, source, path, target, overwrite, strict, progress, pool)


def fill_store(
    extractor: Extractor,
    source: Source,
    path: str | Path | None,
    target: Target,
    overwrite: bool | Literal["if different"],
    strict: bool,
    progress: bool,
    pool: Pool | None = None,
    earlier: RelevanceStore | None = None,
) -> RelevanceStore:
    """`strict` makes labels that do not match the model an error instead of a warning.

    Samples that the store `earlier` holds are copied from it.
    """
    if target not in ("label", "prediction"):
        raise DataError(f"target must be 'label' or 'prediction', not {target!r}.")
    if target == "label" and isinstance(source, Indexed):
        images.require_no_strays(source.dataset)
    scratch = None if path else ScratchFolder()
    file = scratch.path / "store.h5" if scratch else Path(path or "")
    fingerprint = _fingerprint(extractor, source, target)
    with only_writer(file):
        if file.exists() and overwrite is not True:
            try:
                return _reused(extractor, source, RelevanceStore(file), fingerprint)
            except MismatchError:
                if not overwrite or not isinstance(source, Indexed):  # the check uses up a stream
                    raise
        writer = StoreWriter(file, fingerprint, bool(overwrite))
        if writer.rows:
            _check_resumed(source, writer, bool(overwrite))
        if not writer.rows and strict and target == "label":
            _check_labels_early(extractor, source)
        if earlier is None:
            rows = extracted_rows(extractor, source, target, writer.rows, pool)
        else:
            rows = updated_rows(extractor, source, fingerprint, earlier, writer.rows, pool)
        _write(rows, source.size, writer, progress)
        labels, predictions = writer.column("samples/label"), writer.column("samples/prediction")
        if target == "label" and (problem := label_problem(labels, predictions)):
            if strict:
                writer.discard()  # the rows explain the wrong outputs
                raise DataError(problem)
            if len(labels) >= 20:
                warnings.warn(problem, stacklevel=3)
        writer.publish(_description(extractor, source), source.relative_files())
    return RelevanceStore(file, scratch)


def _reused(
    extractor: Extractor, source: Source, store: RelevanceStore, fingerprint: dict[str, Any]
) -> RelevanceStore:
    require_match(store.fingerprint, fingerprint, store.path, START_OVER)
    require_same_behaviour(store, extractor.engine, START_OVER)
    _require_same_rows(source, store.checksums, store.path, whole=True)
    store = store.renamed(extractor.classes.names)
    store.description["root"] = source.root  # the folder may have moved
    return store


def require_same_behaviour(store: RelevanceStore, engine: Engine, remedy: str) -> None:
    stored, now = store.description["probe"], engine.probe(store.description["input_shape"])
    if stored and now and not np.allclose(now, stored, atol=1e-2 * np.abs(stored).max()):
        raise MismatchError(
            f"{store.path} was made with the same weights in a model that computes something "
            f"else, such as with another activation. {remedy}"
        )


def _check_resumed(source: Source, writer: StoreWriter, overwrite: bool) -> None:
    try:
        _require_same_rows(source, writer.column("samples/checksum"), writer.folder)
    except MismatchError:
        if overwrite:
            writer.discard()
        if not overwrite or not isinstance(source, Indexed):  # the check has used up a stream
            raise


def _write(rows: Iterator[Columns], size: int | None, writer: StoreWriter, progress: bool) -> None:
    bar = progress_bar("Extracting", progress, total=size, initial=writer.rows)
    with loader_faults(), bar:
        try:
            for columns in rows:
                writer.append(columns)
                bar.update(len(columns["samples/index"]))
        finally:
            writer.flush()


def _check_labels_early(extractor: Extractor, source: Source) -> None:
    """Spare a long pass whose labels are plainly wrong."""
    if isinstance(source, Indexed) and len(source.indices) > 5_000:
        sample = np.sort(np.random.default_rng(0).choice(source.indices, 200, replace=False))
        batches = source.batches_of(sample, extractor.engine.device)
        pairs = [(label_array(batch), extractor.predicted(batch)[0]) for batch in batches]
        labels, predictions = np.concatenate(pairs, axis=1)
        if (labels == predictions).mean() < 0.2 and (why := label_problem(labels, predictions)):
            raise DataError(why)


def _fingerprint(extractor: Extractor, source: Source, target: Target) -> dict[str, Any]:
    first = main_input(source.example())[0].detach().cpu().double()
    # A transform's text says nothing about a lambda in it, but its result does.
    result = "random" if source.is_random else f"{first.mean():.3g} +- {first.std():.3g}"
    if not source.is_random:  # and this changes if channels or pixels are reordered
        result += f", pattern {first.flatten() @ torch.linspace(-1, 1, first.numel()).double():.3g}"
    defined = {x.name: describe_object(x.definition) for x in extractor.layers if x.definition}
    return {
        "weights": extractor.weights,
        "layers": [layer.name for layer in extractor.layers],
        "concept_axes": [layer.axis for layer in extractor.layers],
        "concepts": defined or None,
        "outputs": extractor.keep_outputs or None,
        "composite": extractor.engine.composite,
        "precision": "bfloat16" if extractor.engine.dtype else "float32",
        "output": extractor.engine.network.output,
        "classes": extractor.classes.outputs,
        "target": target,
        "preprocessing": preprocessing.describe(source.transform),
        "data or preprocessing": f"first sample {result}",
    }


def _description(extractor: Extractor, source: Source) -> dict[str, Any]:
    plain, normalisation = source.preprocessing, source.normalisation
    shape = list(main_input(source.example()).shape[1:])
    display = Display.estimated(main_input(source.example(1 if normalisation else 32)))
    return {
        "value_range": [display.black.tolist(), display.white.tolist()],
        "class_names": extractor.classes.names,
        "aliases": extractor.aliases,
        "probe": extractor.engine.probe(shape),
        "input_shape": shape,
        "normalisation": normalisation,
        "preprocessing": plain and asdict(plain),
        "random": source.is_random,
        "root": source.root,
    }


def _require_same_rows(source: Source, stored: np.ndarray, path: Path, whole: bool = False) -> None:
    now = source.first_checksums(len(stored) + whole)
    if len(now) != len(stored):
        raise MismatchError(
            f"{path} was made with other data: it has {len(stored):,} samples, and this data has "
            f"{source.size or 'another number'}. {START_OVER}"
        )
    if (differs := now != stored).any():
        raise MismatchError(
            f"{path} was made with other data: row {differs.argmax()} has another content, label "
            f"or preprocessing. {START_OVER}"
        )
