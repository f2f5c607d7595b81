"""Settling a model's task, layers and classes on its training data."""

import copy
import logging
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from pcx.data.batches import Batch, Inputs, main_input
from pcx.data.classes import NO_CLASS, ClassMap, class_names_of, map_classes
from pcx.data.decoding import size_and_orientation
from pcx.data.labels import label_tensor
from pcx.data.sources import Indexed, Source
from pcx.data.table import Columns, concatenated, depth_column, layer_group
from pcx.errors import DataError
from pcx.model.loading import class_names_in
from pcx.model.settling import ranges
from pcx.model.settling.annotations import label_outputs, names_of_outputs
from pcx.model.settling.centres import with_centres
from pcx.model.settling.choice import choose_task, example_output, require_output_for
from pcx.model.settling.columns import by_headings, require_absent_labels
from pcx.model.settling.protocol import Unsettled
from pcx.model.tasks import Classification, Embedding, MultiLabel, Regression, task_of
from pcx.model.tasks.annotated import Annotated
from pcx.model.tasks.names import is_auto, name_of
from pcx.model.tasks.regression import as_numbers
from pcx.relevance.engine import Engine

logger = logging.getLogger(__name__)
_SAMPLES_FOR_RANGES = 1_000


def settle_task(model: Unsettled, source: Source, labelled: bool) -> None:
    """Choose the task and fit any centres, which together say what the engine's logits are."""
    engine = model.engine(source.example())
    if is_auto(model.task):
        with model.running_on(engine.device):
            has_classes = model.classes is not None
            model.task = choose_task(model.module, engine, source, labelled, has_classes)
        logger.info("Chose the task %s.", name_of(model.task))
    task = model.task = task_of(model.task)
    require_output_for(task, engine)
    if isinstance(task, Annotated):
        _warn_of_crop(source)
    if isinstance(task, Embedding) and task.centres is None:
        if model.classes is not None:
            raise DataError("An embedding has no output for each class. Leave classes out.")
        names, embed = class_names_of(model.class_names), partial(_embeddings, model, engine)
        model.task, model.class_map = with_centres(
            task, model.module, _indexed(source, "An embedding"), names, labelled, embed
        )


def settle_classes(model: Unsettled, source: Source, labelled: bool) -> None:
    """Map labels to outputs, once the layers are known. A regression also finds its ranges."""
    task, outputs = task_of(model.task), model.engine(source.example()).n_outputs
    if isinstance(task, Regression):
        _settle_regression(model, task, _indexed(source, "A regression"), labelled)
    elif model.class_map is not None and not (
        type(task) is Classification and labelled and source.class_names
    ):
        return
    elif isinstance(task, Annotated):
        given, known = source.class_names if labelled else None, _output_names(model, outputs)
        mapping = label_outputs(model.classes, given, known, outputs)
        model.task = replace(task, label_outputs=mapping)
        names = names_of_outputs(mapping, given, known, outputs)
        model.class_map = ClassMap(list(range(outputs)), names)
    else:
        model.class_map = _map_classes(model, source, outputs, labelled)


def _warn_of_crop(source: Source) -> None:
    if not (isinstance(source, Indexed) and source.files and source.preprocessing):
        return
    size, _ = size_and_orientation(source.files[source.indices[0]])
    corners = source.preprocessing.crop.window(size).clip(0, size * 2)
    if (seen := np.prod(corners[2:] - corners[:2]) / np.prod(size)) < 0.95:
        warnings.warn(
            f"The preprocessing crops the first image to {seen:.0%} of it, and objects in the rest "
            "are never seen. For the whole image, use Preprocessing(size, resize=(height, width)) "
            "or crop_mode='border'.",
            stacklevel=6,
        )


def _map_classes(model: Unsettled, source: Source, outputs: int, labelled: bool) -> ClassMap:
    task, names = task_of(model.task), class_names_of(model.class_names)
    task_names = getattr(task, "class_names", None)
    given, known = model.classes, class_names_in(model.module)
    if isinstance(task, MultiLabel) and labelled:
        require_absent_labels(source)
        if (matched := by_headings(given, source.class_names, names or known)) is not None:
            given, names = matched, None
    classes = map_classes(
        given,
        source.class_names,
        outputs,
        labelled=labelled,
        names=names if task_names is None else None,
        output_names=known,
        labels=source.labels() if labelled and isinstance(task, Classification) else (),
    )
    if isinstance(task, MultiLabel):
        return ClassMap(classes.outputs, [*classes.names, NO_CLASS])
    if task_names is None:
        return classes
    if names is not None and len(names) != len(task_names):
        raise DataError(f"class_names needs {len(task_names)} names, as the task has classes.")
    return ClassMap(classes.outputs, [str(name) for name in names or task_names])


def _output_names(model: Unsettled, outputs: int) -> list[str] | None:
    if (names := class_names_of(model.class_names)) is None:
        own = class_names_in(model.module)
        return own if own and len(own) == outputs else None
    if len(names) != outputs:
        raise DataError(f"class_names has {len(names)} names, but the model has {outputs} classes.")
    return list(names)


def _indexed(source: Source, what: str) -> Indexed:
    if not isinstance(source, Indexed):
        raise DataError(
            f"{what} reads its training data twice, so it cannot take a stream. Pass tensors, a "
            "Dataset or a folder."
        )
    return source


def _embeddings(model: Unsettled, engine: Engine, source: Indexed) -> np.ndarray:
    def embed(batch: Batch) -> np.ndarray:
        with model.running_on(engine.device):
            return engine.forward(batch.inputs, []).returned.detach().flatten(1).cpu().numpy()

    results = model.run(source, embed, "Finding centres", engine.device)
    return np.concatenate([embeddings for _, embeddings in results])


def _settle_regression(model: Unsettled, task: Regression, source: Indexed, labelled: bool) -> None:
    """The relevance at the reference belongs to the layers, so it is always found anew."""
    engine, settled = model.engine(source.example()), model.class_map
    with model.running_on(engine.device):
        width = example_output(engine).shape[1]
    names, headings = class_names_of(model.class_names), source.class_names if labelled else None
    matched = by_headings(model.classes, headings, names or class_names_in(model.module))
    if settled is not None:
        outputs = settled.outputs
    else:  # the engine gives a single output z as -z and z
        outputs = (
            [1]
            if width == 1
            else map_classes(model.classes if matched is None else matched, None, width).outputs
        )
    plain = copy.copy(model)
    plain.task = ranges.unreferenced(len(outputs))
    plain.class_map, plain.baselines = ClassMap(outputs, [""] * (2 * len(outputs))), None
    some = source.sampled(_SAMPLES_FOR_RANGES, np.random.default_rng(0))
    columns, observed = _plain_rows(plain, some, labelled, len(outputs))
    values = observed.values
    if settled is None:
        capacity = sum(x.numel() for x in model.module.parameters()) / len(source.indices)
        means = observed.features.mean(0) if _is_table(source.example()) else None
        task = model.task = replace(
            ranges.with_ranges(task, observed, capacity), column_means=means
        )
        names = names if names and matched is None else headings
        if names is None or len(names) != len(outputs):
            names = ["output"] if width == 1 else [f"output {output}" for output in outputs]
        model.class_map = ClassMap(outputs, task.range_names(names))
    assert task.references is not None
    model.baselines = {}
    for layer in model.find_layers(engine):
        vectors, norms = (columns[f"{layer_group(layer.name)}/{x}"] for x in ("vectors", "norms"))
        by_output = (vectors * norms[:, None]).reshape(*values.shape, -1).swapaxes(0, 1)
        usual = map(ranges.relevance_at, task.references, values.T, by_output, strict=True)
        model.baselines[layer.name] = np.array(list(usual), np.float32)


def _is_table(inputs: Inputs) -> bool:
    return main_input(inputs).ndim == 2 and main_input(inputs).is_floating_point()


def _plain_rows(
    model: Unsettled, source: Indexed, labelled: bool, outputs: int
) -> tuple[Columns, ranges.Observed]:
    extractor = model.extractor(source.example())
    parts, labels, features = [], [], []
    work = partial(extractor.columns, target="prediction")
    for batch, columns in model.run(source, work, "Finding ranges", extractor.engine.device):
        parts.append(columns)
        x, last = main_input(batch.inputs), columns[depth_column(model.depths[-1])][::outputs]
        features.append(x.float().cpu().numpy() if _is_table(x) else last)
        has_labels = labelled and batch.labels is not None
        given = label_tensor(batch, torch.device("cpu")) if has_labels else None
        unknown = np.full((len(batch.indices), outputs), np.nan)
        labels.append(unknown if given is None else as_numbers(given, outputs).double().numpy())
    columns, found = concatenated(parts), np.concatenate(labels)
    values = columns["samples/value"].astype(float).reshape(-1, outputs)
    known = None if np.isnan(found).all() else found
    return columns, ranges.Observed(values, known, np.nan_to_num(np.concatenate(features)))
