"""`ConceptModel`: a model with all the settings that say how to explain it."""

import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from zennit.core import Composite

from pcx.data.annotated import with_annotations
from pcx.data.batches import Batch, Inputs, map_tensors
from pcx.data.classes import Classes, ClassMap
from pcx.data.collating import loader_faults
from pcx.data.expectations import Expectations
from pcx.data.opening import open_source, single_input, with_labels
from pcx.data.plain import plain_training_data
from pcx.data.preprocessing import preprocessing_of
from pcx.data.rows import Rows
from pcx.data.sources import Source
from pcx.data.table import MemoryTable
from pcx.data.tokens import Tokenizer, is_tokenizer
from pcx.data.transfer import sent_ahead
from pcx.errors import DataError, ModelError, PCXError
from pcx.model.cache import WeightCache
from pcx.model.depths import Depths, choose_depths
from pcx.model.extractor import Extractor, Target
from pcx.model.invalid import finite_example, with_invalid_rows
from pcx.model.keys import keys_of, with_shared_marked
from pcx.model.loading import load_model
from pcx.model.origin import Origin
from pcx.model.passes import BatchLimit
from pcx.model.settling.settle import settle_classes, settle_task
from pcx.model.tasks import Classification, Embedding, Regression, Task, task_of
from pcx.model.tasks.names import name_of
from pcx.relevance.bases import ConceptBasis
from pcx.relevance.composites import ACTIVATION_SCORES
from pcx.relevance.conditional import Condition, Propagation
from pcx.relevance.engine import Engine, for_layer
from pcx.relevance.gamma import heatmap_composite as default_heatmap_composite
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state, private_copy, weights_digest
from pcx.relevance.upper import UpperNetwork
from pcx.support.progress import progress_bar

T = TypeVar("T")
logger = logging.getLogger(__name__)
_SHARED_CACHES: WeakKeyDictionary[nn.Module, WeightCache] = WeakKeyDictionary()


class ConceptModel:
    """A model, with all the settings that say how to explain it.

    Give it to `PCX`, `extract`, `CRP`, `check`, `revise`, the benchmarks or an interpretation
    method in place of the module, and they inherit its settings. It works on a private copy of
    the model, which it makes anew when the model changes. The model itself is never changed.

    Parameters
    ----------
    model : nn.Module or str
        The network, or a name that `load_model` loads when it is first needed.
    layers : str or list of str, optional
        Names from `named_modules()`. By default the last feature map, or one for each branch.
    task : str or Task, default "auto"
        What is explained: "classification", "multilabel", "regression", "embedding", "zero-shot",
        "detection" or "segmentation". "auto" goes by the model's output and the labels.
    basis : ConceptBasis, optional
        What a concept is, for all `layers` or as a mapping by layer. By default a channel.
    concept : zennit-crp Concept, optional
        Groups of neurons as concepts, in place of `basis`.
    composite : str or zennit Composite, default "epsilon"
        The rules for concept vectors.
    heatmap_composite : str or zennit Composite, optional
        The rules for heatmaps. By default "epsilon_plus_flat" for CNNs, "signed_gamma" for
        networks with LayerNorm, and "epsilon" for MLPs.
    classes : list or dict, optional
        `classes[label]` is the model output for a label. Folder names work as keys too.
    class_names : list of str, or path, optional
        A name for each label, or a file of them. By default those of the data or the model.
    concept_axis : int, optional
        The axis of concepts, for all `layers` or as a mapping by layer, where pcx cannot tell.
    output : int or str, optional
        The model output that holds the logits, where pcx cannot tell.
    preprocessing : callable, optional
        Turns a PIL image into a tensor, for data given as files. By default the model's own.
    tokenizer : Hugging Face tokenizer, optional
        For a model of text: reads strings, and shows tokens as words. By default the model's own.
    device : str or torch.device, optional
        Where to run. By default where the model is.
    precision : {"float32", "bfloat16"}, default "float32"
        The precision of concept vectors.
    progress : bool, default True
        Whether long work shows a progress bar.

    Examples
    --------
    >>> layers = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)
    >>> model = ConceptModel(nn.Sequential(*layers), "1")
    >>> [rows.relevance.shape for rows in model.rows(torch.rand(5, 4))]
    [(5, 8)]
    """

    def __init__(
        self,
        model: nn.Module | str | None,
        layers: str | Sequence[str] | None = None,
        *,
        task: str | Task = "auto",
        basis: ConceptBasis | Mapping[str, ConceptBasis] | None = None,
        concept: Any = None,
        composite: str | Composite = "epsilon",
        heatmap_composite: str | Composite | None = None,
        classes: Classes = None,
        class_names: Sequence[str] | str | Path | None = None,
        concept_axis: int | Mapping[str, int] | None = None,
        output: int | str | None = None,
        preprocessing: Callable[..., Any] | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        precision: str = "float32",
        progress: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module | str | None):
            raise ModelError(
                "The model must be a torch.nn.Module, a ConceptModel or a fitted PCX, not "
                f"{type(model).__name__}."
            )
        self.model = model
        self.layers = layers
        self.task = task
        self.basis = basis
        self.concept = concept
        self.composite = composite
        self.heatmap_composite = heatmap_composite
        self.classes = classes
        self.class_names = class_names
        self.concept_axis = concept_axis
        self.output = output
        self.preprocessing = preprocessing
        self.tokenizer = tokenizer
        self.device = device
        self.precision = precision
        self.progress = progress
        # What training data has settled, and the store that the model must stay true to.
        self.class_map: ClassMap | None = None
        self.expectations: Expectations | None = None
        self.depths: list[str] = []
        self.baselines: dict[str, np.ndarray] | None = None  # see `Extractor`
        self.origin: Origin | None = None
        self._cache = WeightCache()

    def __repr__(self) -> str:
        name = self.model if isinstance(self.model, str) else type(self.model).__name__
        return f"ConceptModel({name}, layers={self.layers!r})"

    @classmethod
    def of(cls, model: Any, **settings: Any) -> "ConceptModel":
        """Take a module, a `ConceptModel` or a fitted run, as every entry point does.

        Parameters
        ----------
        model : nn.Module, str, ConceptModel or fitted PCX
            It is left as it is.
        **settings
            Parameters of `ConceptModel`. Those that are None are inherited.

        Returns
        -------
        ConceptModel
            A new one, which shares its private copies with `model`.
        """
        if hasattr(type(model), "concept_model_"):
            model = model.concept_model_
        derived = copy.copy(model) if isinstance(model, ConceptModel) else cls(model)
        derived.origin = None
        given = {name: value for name, value in settings.items() if value is not None}
        if "layers" in given and derived.layers is not None:  # other layers have other concepts
            for name in ("basis", "concept", "concept_axis"):
                option = getattr(derived, name)
                if option is not None and not isinstance(option, Mapping):
                    setattr(derived, name, dict.fromkeys(derived._asked_layers(), option))
        vars(derived).update(given)
        if "basis" in given or "concept" in given:
            derived.basis, derived.concept = given.get("basis"), given.get("concept")
        if given.keys() & {"classes", "class_names", "task"}:
            derived.class_map = None
        if "task" in given:
            derived.baselines = None
        if "preprocessing" in given:
            derived.expectations = None
        return derived

    @classmethod
    def _shared(cls, module: nn.Module) -> Self:
        """With a cache that lasts as long as the module. No cached value may refer to that."""
        shared = cls(module)
        shared._cache = _SHARED_CACHES.setdefault(module, WeightCache())
        return shared

    def with_module(self, module: "nn.Module | ConceptModel") -> "ConceptModel":
        """Use these settings for another model of the same make, such as a corrected one.

        Parameters
        ----------
        module : nn.Module or ConceptModel
            A `ConceptModel` gives its module and its private copies, but none of its settings.

        Returns
        -------
        ConceptModel
        """
        other = ConceptModel.of(self)
        if isinstance(module, ConceptModel):
            other.model, other._cache = module.module, module._cache
        else:
            other.model, other._cache = module, WeightCache()
        return other

    @property
    def module(self) -> nn.Module:
        """The user's model. One that was given by name is loaded now."""
        if self.model is None:
            raise ModelError("This needs the model. Pass it, as in PCX.load(path, model).")
        with self._cache.lock:
            if isinstance(self.model, str):
                logger.info("Loading the model %s.", self.model)
                self.model = load_model(self.model)
            return self.model

    @property
    def transform(self) -> Callable[..., Any] | None:
        """What turns files or strings into inputs: what was given, or what did so in training."""
        expected = self.expectations
        if self.tokenizer is not None or is_tokenizer(self.preprocessing):
            return Tokenizer(self.preprocessing if self.tokenizer is None else self.tokenizer)
        if self.preprocessing is not None:
            return self.preprocessing
        if expected is not None and expected.from_files:
            return expected.transform
        if self.model is None:
            return None
        if isinstance(declared := getattr(self.module, "preprocessing", None), Tokenizer):
            return declared
        models_own = preprocessing_of(self.module)
        if expected is None or (models_own and expected.could_come_from(models_own)):
            return models_own
        return None

    def open(self, data: Any, labelled: bool = False, sample_ndim: int | None = None) -> Source:
        """Open data, and refuse it if it is known to be prepared unlike the training data.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader, path or list of paths
            Anything that `PCX.fit` takes.
        labelled : bool, default False
            Whether its labels will be used, so that its class folders must match too.
        sample_ndim : int, optional
            A tensor with so many axes is one sample. Training data, if there was any, decides.

        Returns
        -------
        Source
            The samples in a fixed order. Every method takes it as data.
        """
        expected = self.expectations
        if expected is not None:
            sample_ndim = len(expected.shape)
        if self.model is not None:
            data = with_shared_marked(
                data, lambda: private_copy(self.module, self.device), self.cached
            )
        source = open_source(data, None, self.transform, sample_ndim)
        if expected is not None:
            any_size = getattr(self.task, "reads", "flat") != "flat"
            expected.require_met_by(source, labelled, any_size=any_size)
        return source

    def open_training(self, data: Any, labelled: bool = True) -> Source:
        """Open training data, to be read without its random augmentation.

        Parameters
        ----------
        data, labelled
            As for `open`.

        Returns
        -------
        Source
        """
        if isinstance(data, str):  # one text is no training set
            data = Path(data)
        return plain_training_data(self.open(data, labelled), self.transform)

    def with_labels(self, source: Source, labels: Any = None) -> Source:
        """Give samples their labels. A detector or segmenter also finds those beside its images.

        Parameters
        ----------
        source : Source
            The data, from `open`.
        labels : array, list or path, optional
            As `y` in `PCX.fit`. By default those of the data.

        Returns
        -------
        Source
        """
        kind = self.engine(source.example()).kind
        if kind != "flat":
            return with_annotations(source, "boxes" if kind == "boxes" else "masks", labels)
        if isinstance(labels, str | Path):
            raise DataError(
                f"Annotations such as {labels} are for detectors and segmenters, but this model "
                "returns one row of numbers for each sample. Pass an array of labels."
            )
        return source if labels is None else with_labels(source, labels)

    def adapted(self, source: Source, labelled: bool = True) -> "ConceptModel":
        """Settle on training data what the settings leave open: task, layers, classes and inputs.

        Parameters
        ----------
        source : Source
            The training data, from `open`.
        labelled : bool, default True
            Whether its class folders stand for the model's outputs.

        Returns
        -------
        ConceptModel
            A new one, which checks all later data against this.
        """
        adapted = ConceptModel.of(self)
        settle_task(adapted, source, labelled)
        engine = adapted.engine(source.example())
        layers = self.find_layers(engine)
        adapted.layers = [layer.name for layer in layers]
        for option in ("basis", "concept", "concept_axis"):
            setattr(adapted, option, self._by_layer(getattr(self, option), layers))
        adapted.depths = choose_depths(engine)
        settle_classes(adapted, source, labelled)
        adapted.expectations = Expectations.of(source, engine.network.input_axis)
        if self.layers is None:
            logger.info("Chose the default layer: %s.", ", ".join(adapted.layers))
        logger.info("Explaining %s with the composite %s.", adapted.layers, engine.composite)
        return adapted

    def rows(self, data: Any, target: Target = "prediction", **keep: bool) -> Iterator[Rows]:
        """Explain data batch by batch.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader, path or list of paths
            Anything that `PCX.fit` takes.
        target : {"prediction", "label"}, default "prediction"
            With "label", the data's labels are checked, and are explained too.
        **keep : bool
            `keep_outputs=True` adds all logits and the last features to the rows.

        Yields
        ------
        Rows
            The explained targets of one batch, in the order of the data. Without labels, a
            sample that gives NaN has one row of NaN, with the prediction -1.
        """
        yield from self._lazy_rows(data, target, **keep)

    def _lazy_rows(self, data: Any, target: Target, **keep: Any) -> Iterator[Rows]:
        """Check the model now, and pass over the data when the rows are asked for."""
        labelled = target == "label"
        with self.unchanged():
            source = data if isinstance(data, Source) else self.open(data, labelled)
            source = self.with_labels(source) if labelled else source
            model = self if self.class_map is not None else self.adapted(source, labelled)
            extractor = model.extractor(source.example(), **keep)
        names = [layer.name for layer in extractor.layers]
        work = partial(extractor.columns, target=target)
        if not labelled:
            work = partial(with_invalid_rows, work)
        results = model.run(source, work, "Explaining", extractor.engine.device)
        tables = (
            MemoryTable(columns | {"inputs/index": batch.indices}, names, model.depths)
            for batch, columns in results
        )
        return map(Rows, tables)

    def run(
        self,
        source: Source,
        work: Callable[[Batch], T],
        title: str | None,
        device: torch.device,
        start: int = 0,
    ) -> Iterator[tuple[Batch, T]]:
        """Pass over data: with prefetching, progress, and smaller batches if memory runs out.

        Parameters
        ----------
        source : Source
            The data, from `open`.
        work : callable
            Takes a batch, and may be called again with less of it.
        title : str or None
            The text of the progress bar; None shows none.
        device : torch.device
            Where `work` runs.
        start : int, default 0
            The number of samples to leave out.

        Yields
        ------
        tuple
            Each batch as it was loaded, and the result of `work`.
        """
        limit = self._cache.get("batch limit", BatchLimit)

        def in_turn(batch: Batch) -> T:
            with self._cache.lock:
                return work(batch)

        show = self.progress and title is not None and source.size != 1
        bar = progress_bar(title or "", show, total=source.size, initial=start)
        with loader_faults(), bar:
            for loaded, sent in sent_ahead(source.batches(device, start), device):
                for rows, result in limit.pieces(sent, in_turn):
                    piece = loaded.rows(rows)
                    yield piece, result
                    bar.update(len(piece.indices))

    def heatmaps(
        self, x: Any, conditions: Condition | Sequence[Condition], exclude_parallel: bool = True
    ) -> np.ndarray:
        """Trace the relevance that passes through chosen concepts back to one input.

        Parameters
        ----------
        x : tensor with a batch axis of one, image or path
        conditions : dict or list of dict
            As in zennit-crp: `{"y": [281], "layer4": [7, 9]}`. "y" lists model outputs; without
            it, relevance starts from the concepts' activations.
        exclude_parallel : bool, default True
            Whether to drop relevance that goes around a listed layer.

        Returns
        -------
        ndarray of shape (conditions, *positions of the input)
        """
        conditions = [conditions] if isinstance(conditions, Mapping) else list(conditions)
        names = [name for condition in conditions for name in condition if name != "y"]
        with self.propagation(self.one_input(x), names) as propagation:
            maps = [propagation.conditional(each, exclude_parallel) for each in conditions]
            return (torch.cat(maps) if maps else propagation.heatmap(0, {})[:0]).cpu().numpy()

    def above(self, example: Inputs, layer: str | None = None) -> UpperNetwork:
        """Give the rest of the model as a function of one layer's output.

        Parameters
        ----------
        example : tensor or dict
            A batch of inputs.
        layer : str, optional
            By default this model's one layer.

        Returns
        -------
        UpperNetwork
            It has a copy of the model to itself, which may be trained.
        """
        engine = self.engine(example)
        found = self.find_layers(engine, None if layer is None else [layer])
        if len(found) > 1:
            raise ModelError(f"This works on one layer. Name one of {[x.name for x in found]}.")
        return UpperNetwork(private_copy(self.module, engine.device), engine, found[0], example)

    def one_input(self, x: Any) -> Inputs:
        """Open one sample as a batch of one. It is a copy, so that a result may keep it."""
        return map_tensors(single_input(self.open(x)), torch.clone)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Give `make()`, which is kept under `key` until the model changes."""
        self._cache.follow(self.module)
        return self._cache.get(key, make)

    def unchanged(self) -> AbstractContextManager[None]:
        """Within this, the model is compared with its copy only once. Other threads wait."""
        return self._cache.following_once()

    def digest(self) -> str:
        """Give a checksum of the model's weights."""
        return self.cached("digest", partial(weights_digest, self.module))

    def engine(self, example: Inputs, composite: str | Composite | None = None) -> Engine:
        """Give the checked private copy under a composite; by default under `composite`."""
        rules = composite or self.composite
        device, precision, output = self.device, self.precision, self.output
        task = self.task if isinstance(self.task, Embedding) else Embedding()

        def build() -> Engine:
            return Engine(
                self.module,
                finite_example(example),
                rules,
                device=device,
                precision=precision,
                output=output,
                head=task.centres,
            )

        key = "engine", rules, device, precision, output, task.checksum, keys_of(example)
        engine = self.cached(key, build)
        if self.origin is not None:
            self._cache.get((engine, self.origin.id), partial(self._require_origin, engine))
        return engine

    def find_layers(self, engine: Engine, names: Sequence[str | None] | None = None) -> list[Layer]:
        """Find layers in an engine, each once; by default this model's `layers`."""
        asked = self._asked_layers() if names is None else list(names)
        if asked == [None] and len(engine.layers.defaults()) > 1:
            asked = [layer.name for layer in engine.layers.defaults()]
        found = self._find_each(engine, asked)
        return list({layer.name: layer for layer in found}.values())

    def aliases(self, engine: Engine) -> dict[str, str]:
        """Give the engine's name for each name in `layers`."""
        names = [name for name in self._asked_layers() if name]
        found = self._find_each(engine, names) if names else []
        return {name: layer.name for name, layer in zip(names, found, strict=True)}

    def extractor(self, example: Inputs, **keep: Any) -> Extractor:
        """Give what turns batches into rows. The model must have been `adapted`."""
        assert self.class_map is not None
        engine = self.engine(example)
        task = task_of(self.task)
        depths = self._cache.get((engine, *self.depths), partial(Depths, engine, self.depths))
        layers = self.find_layers(engine)
        if self.baselines is not None and not {x.name for x in layers} <= self.baselines.keys():
            raise ModelError(
                f"The regression has its reference only in the layers {list(self.baselines)}. Fit "
                "a run on the others."
            )
        return Extractor(engine, layers, self.class_map, task, depths, self.baselines, **keep)

    @contextmanager
    def propagation(self, inputs: Inputs, layers: Sequence[str]) -> Iterator[Propagation]:
        """Run one forward pass under the composite for heatmaps, for any number of them."""
        engine = self.heatmap_engine(inputs)
        names = list(dict.fromkeys(layers))
        found = dict(zip(names, self._find_each(engine, names) if names else [], strict=True))
        is_default = self.heatmap_composite is None and engine.composite == "signed_gamma"
        floor = None
        if is_default and engine.kind == "boxes":
            floor = engine.layers.map_below_tokens(list(found.values()))
        centre = self.task.column_means if isinstance(self.task, Regression) else None
        with self.running_on(engine.device):
            yield Propagation(engine, inputs, found, floor, centre)

    @contextmanager
    def running_on(self, device: torch.device) -> Iterator[None]:
        """Have the private copies to oneself, with gradients on and autocast off."""
        with self._cache.lock, own_torch_state(device):
            yield

    def heatmap_engine(self, example: Inputs) -> Engine:
        """Give the private copy under the composite for heatmaps."""
        composite = self.heatmap_composite
        require_heatmaps(composite)
        if composite is None:
            composite = self.cached("heatmap composite", self._choose_heatmap_composite)
        return self.engine(example, composite)

    def definition(self, layer: str | None) -> Any:
        """Give the `basis` or `concept` of a layer, or None for channels."""
        if self.basis is not None and self.concept is not None:
            raise PCXError("basis= and concept= both say what a concept is. Give only one.")
        return self._option_of(self.concept if self.basis is None else self.basis, layer)

    def require_classification(self, what: str) -> None:
        """Refuse another task, for `what` reads each label as the class with the highest logit."""
        task = task_of(self.task)
        if isinstance(task, Embedding) or not isinstance(task, Classification):
            raise ModelError(
                f"{what} works only for classification, but the task is {name_of(task)}. "
                "For a classifier, pass ConceptModel.of(model, task='classification')."
            )

    def _choose_heatmap_composite(self) -> str:
        composite = default_heatmap_composite(self.module)
        logger.info("Chose the composite %s for heatmaps.", composite)
        return composite

    def _asked_layers(self) -> list[str | None]:
        if self.layers is None or isinstance(self.layers, str):
            return [self.layers]
        if not isinstance(self.layers, Sequence) or not self.layers:
            raise ModelError(
                "Give the layer's name in named_modules(), or a list of names, not "
                f"{self.layers!r:.60}."
            )
        return list(self.layers)

    def _option_of(self, option: Any, layer: str | None) -> Any:
        """An option that is no mapping belongs to `layers`, or to any layer if none is named."""
        applies = self.layers is None or layer in self._asked_layers()
        return for_layer(option, layer) if applies or isinstance(option, Mapping) else None

    def _by_layer(self, option: Any, layers: list[Layer]) -> Any:
        if option is None:
            return None
        if not isinstance(option, Mapping):
            return {layer.name: option for layer in layers}
        pairs = zip(self._asked_layers(), layers, strict=False)
        return dict(option) | {layer.name: option[name] for name, layer in pairs if name in option}

    def _find_each(self, engine: Engine, names: Sequence[str | None]) -> list[Layer]:
        if not all(isinstance(name, str | None) for name in names):
            raise ModelError(f"Give the layer's name in named_modules(), not {names!r:.60}.")
        axes = {name: self._option_of(self.concept_axis, name) for name in names}
        definitions = {name: self.definition(name) for name in names}

        def find() -> tuple[list[Layer], object]:
            # Kept with the layers, the definitions stay alive, and no object takes over their ids.
            return engine.select(names, axes, definitions), definitions

        key = ("layers", engine, *names, *axes.values(), *map(id, definitions.values()))
        return self._cache.get(key, find)[0]

    def _require_origin(self, engine: Engine) -> None:
        assert self.origin is not None
        definitions = {layer: self.definition(layer) for layer in self._asked_layers() if layer}
        self.origin.require_settings(self.composite, task_of(self.task), definitions)
        self.origin.require_weights(self.digest())
        self.origin.require_behaviour(engine)


def require_heatmaps(composite: str | Composite | None) -> None:
    """Refuse a composite that has no backward pass."""
    if composite in ACTIVATION_SCORES:
        raise ModelError(f"{composite!r} has no heatmaps. Use a composite with a backward pass.")
