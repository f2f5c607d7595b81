"""Concept vectors for batches of inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from zennit.core import Composite

from pcx.data.batches import Inputs, SharedKey, main_input, map_tensors, take, with_shared
from pcx.errors import DataError, ModelError, PCXError
from pcx.relevance import graph
from pcx.relevance.arrangements import Arrangement, Reordered
from pcx.relevance.bases import relevance_of
from pcx.relevance.centres import Centres
from pcx.relevance.composites import ACTIVATION_SCORES
from pcx.relevance.frozen_norms import call_batch_norm
from pcx.relevance.independence import require_independent
from pcx.relevance.keys import require_read, shared_keys
from pcx.relevance.layers import Layer, Layers
from pcx.relevance.network import Network, Site, Taps, Trace
from pcx.relevance.order import ReorderedBatchError, rows_of_samples
from pcx.relevance.outputs import largest_change, select_scores
from pcx.relevance.private import device_of, own_torch_state, private_copy
from pcx.relevance.redirect import nonzero
from pcx.relevance.shrinking import cropped, is_large_image, small_passes
from pcx.relevance.signature import MODEL_FAULTS
from pcx.relevance.weights import remove_reparametrisations, share_weights
from pcx.support.devices import is_out_of_memory
from pcx.support.limits import MAX_CONCEPTS, MAX_INPUT_VALUES

PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16}


class ConceptScores(NamedTuple):
    """One layer's scores for a batch."""

    vectors: Tensor  # (samples, concepts); L1-normalised, except for activation scores
    totals: Tensor  # (samples,) signed sum before normalising
    norms: Tensor  # (samples,) what the vectors were divided by
    maps: Tensor  # (samples, concepts, positions)
    # (samples, positions): the length of the backward signal. Only for boxes and maps.
    attention: Tensor | None = None


class Engine:
    """A model's private copy, surveyed and checked on a real batch."""

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        composite: str | Composite = "epsilon",
        *,
        device: str | torch.device | None = None,
        precision: str = "float32",
        output: int | str | None = None,
        head: Centres | None = None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ModelError(f"precision must be one of {list(PRECISIONS)}, not {precision!r}.")
        values = main_input(example)[0].numel()
        if values > MAX_INPUT_VALUES:
            raise DataError(f"A sample has {values:,} values; the limit is {MAX_INPUT_VALUES:,}.")
        self.dtype = PRECISIONS[precision]
        with torch.inference_mode(False):
            private = private_copy(model, device)
            remove_reparametrisations(private)
            call_batch_norm(private)
        self.device = device_of(private)
        with own_torch_state(self.device), small_passes():
            self.network = Network(private, composite, output, head)
            self.composite = self.network.rules.name
            # A model with built-in prototypes brings its own rules, and names its concepts.
            prepare = getattr(private, "prepare_for_relevance", None)
            declared = prepare and prepare(self.network.rules.is_lrp)
            network = self.network
            # If so, `pair` and the layers' shapes are those of a corner of the example.
            self.is_cropped = is_large_image(example) and self._is_dense(cropped(example))
            if self.is_cropped:
                example = cropped(example)
            example = with_shared(example, shared_keys(network.plain_output, example))
            # Two samples tell the batch axis from an axis of length one.
            pair = take(example, [0, -1])
            expected = self._run_as_written(pair)
            if not isinstance(pair, Tensor):
                network.shared_keys = [key for key in pair if isinstance(key, SharedKey)]
                require_read(private, map_tensors(pair, partial(network.place, fast=False)))
            trace = self._survey(pair, expected)
            if not (trace.source.requires_grad or trace.source.is_complex()):
                trace = self._survey_as_floats(pair, expected) or trace
            require_independent(network, pair, expected)
            network.input_axis = trace.axes.input_axis(main_input(pair))
            self.layers = Layers(network, trace, pair, declared)
            network.arrangements = self.layers.arrangements()
            self.last_dense = trace.last_dense and trace.last_dense[1:]
            self.n_outputs = trace.logits.shape[1]
            self.kind = network.kind
            share_weights(private)
        self.pair = pair
        self._expected = pair, expected

    def _is_dense(self, inputs: Inputs) -> bool:
        """Say whether the model takes these inputs, and gives boxes or maps for them."""
        try:
            output = self.network.plain_output(take(inputs, [0, -1]))
            return select_scores(output, self.network.output, 2)[0] != "flat"
        except (*MODEL_FAULTS, ValueError, PCXError):
            return False

    def _survey(self, pair: Inputs, expected: object) -> Trace:
        trace = self.network.forward(pair, None, to_input=True)
        try:
            self._require_same_logits(trace, expected)
        except ModelError:  # perhaps the model relies on changing such an alias in place
            self.network.may_split_aliases = False
            trace = self.network.forward(pair, None, to_input=True)
            self._require_same_logits(trace, expected)
        return trace

    def _survey_as_floats(self, pair: Inputs, expected: object) -> Trace | None:
        """Integers that are not embedded may be pixels. Find the floats that stand for them.

        A model either scales any input, or scales integers alone, as torchvision's ToDtype does.
        """
        dtype = main_input(pair).dtype
        scales = [1.0] if dtype == torch.bool else [1.0, 1 / torch.iinfo(dtype).max]
        logits, found = self.network.returned_in(expected), []
        for candidate in scales:
            self.network.integer_scale = candidate
            with suppress(*MODEL_FAULTS, ValueError):
                trace = self.network.forward(pair, None, to_input=True)
                self._require_same_logits(trace, expected)
                top = trace.logits.grad_fn
                if top is not None and get_gradient_edge(trace.source).node in graph.below(top):
                    error = largest_change(self.network.kind, trace.returned, logits)
                    found.append((error, candidate, trace))
        _, scale, best = min(found, key=lambda each: each[0], default=(0, None, None))
        self.network.integer_scale = scale
        return best

    def _run_as_written(self, pair: Inputs) -> object:
        try:
            return self.network.plain_output(pair)
        except MODEL_FAULTS as error:
            if is_out_of_memory(error):
                raise
            raise input_error(main_input(pair), error) from error

    def _require_same_logits(self, trace: Trace, output: object) -> None:
        expected = self.network.returned_in(output)
        if not expected.isfinite().all():
            raise ModelError("The model's output is NaN or infinite. Check weights and inputs.")
        error = largest_change(self.network.kind, trace.returned, expected)
        if not error <= 1e-3 * float(expected.abs().max()) + 1e-6:
            raise ModelError(
                f"Two runs of the model on one batch differ by {error:.3g}. It must be "
                "deterministic in eval mode: look for noise, or for F.dropout without "
                "training=self.training."
            )

    def select(
        self, names: Sequence[str | None], axis: Any = None, concept: Any = None
    ) -> list[Layer]:
        """Find layers by name, and check that recording them leaves the logits as they are.

        `axis` and `concept` define the concepts, for all layers or as mappings by layer.
        """
        layers = [
            self.layers.find(name, for_layer(axis, name), for_layer(concept, name))
            for name in names
        ]
        rules = self.network.rules
        is_product = rules.is_lrp or rules.name == "input_x_gradient"
        for layer in layers:
            if layer.basis is not None and not (is_product or rules.name in ACTIVATION_SCORES):
                raise ModelError(
                    f"{rules.name!r} gives no relevance that a basis could share out. Use an LRP "
                    "composite."
                )
            if layer.concepts > MAX_CONCEPTS:
                raise ModelError(
                    f"{layer.name!r} has {layer.concepts:,} concepts; the limit is "
                    f"{MAX_CONCEPTS:,}. Choose a layer before the flattening."
                )
            made_by = self.layers.site_info[layer.site].role.made_by
            if made_by and self.composite in (*ACTIVATION_SCORES, "input_x_gradient"):
                self.network.folds.keep_apart(made_by[0])  # these scores read the raw output
        pair, expected = self._expected
        with own_torch_state(self.device), small_passes():
            self._require_same_logits(
                self.network.forward(pair, [x.site for x in layers]), expected
            )
        return layers

    def forward(
        self,
        inputs: Inputs,
        layers: Sequence[Layer],
        to_input: bool = False,
        taps: Taps | None = None,
    ) -> Trace:
        """Call this, and use its result, inside `own_torch_state`.

        The recorded layers have their samples in the order of `inputs`, whatever the model does.
        """
        trace = self._forward(inputs, layers, to_input, taps)
        if not trace.may_be_reordered:
            return trace
        if taps is not None:  # summaries have no gradient to find their samples by
            raise ReorderedBatchError
        arrangements: dict[Site, Arrangement] = {}
        for layer in layers:
            axis = layer.batch_axis or 0
            rows = rows_of_samples(trace.logits, trace.recorded[layer.site], axis)
            arrangements[layer.site] = Reordered(layer.arrangement, axis, rows.to(self.device))
        return self._forward(inputs, layers, to_input, None, arrangements) if layers else trace

    def _forward(
        self,
        inputs: Inputs,
        layers: Sequence[Layer],
        to_input: bool,
        taps: Taps | None,
        arrangements: Mapping[Site, Arrangement] | None = None,
    ) -> Trace:
        try:
            trace = self.network.forward(
                inputs,
                [layer.site for layer in layers],
                to_input=to_input,
                dtype=None if to_input else self.dtype,
                taps=taps,
                arrangements=arrangements,
            )
        except MODEL_FAULTS as error:
            if isinstance(error, PCXError) or is_out_of_memory(error):
                raise
            self._run_as_written(inputs)  # blames the input where the model itself refuses it
            raise
        if trace.logits.shape[1] != self.n_outputs:
            raise DataError(
                f"The model gives {trace.logits.shape[1]} logits for this batch, but gave "
                f"{self.n_outputs} before. Give every batch the same prompts."
            )
        for layer in layers:
            calls = self.layers.calls[layer.site.module]
            if trace.calls[layer.site.module] != calls and "@" not in layer.name:
                ran = trace.calls[layer.site.module]
                raise ModelError(
                    f"{layer.name!r} runs {ran} times for some inputs and {calls} for others. "
                    "Choose a layer that runs once for every input."
                )
            if layer.site not in trace.recorded:
                raise ModelError(f"{layer.name!r} does not run for every input. Choose another.")
            if trace.recorded[layer.site].shape[layer.batch_axis or 0] != len(trace.logits):
                raise ModelError(f"{layer.name!r} has no axis of samples in front. Choose another.")
        if self.network.rules.is_lrp and trace.logits.grad_fn is not None:
            graph.require_rules(trace.logits.grad_fn)
        return trace

    def start(self, logits: Tensor, selected: Tensor) -> Tensor:
        """The signal that begins a backward pass, so that the relevance equals the logit."""
        return selected if self.network.rules.is_lrp else selected * logits.detach()

    def read(self, activation: Tensor, signal: Tensor) -> Tensor:
        """Relevance, from a tensor and the backward signal that arrived at it."""
        rules = self.network.rules
        if rules.keep_zeros:
            return nonzero(activation).float() * signal
        if rules.is_lrp or rules.name == "input_x_gradient":
            return activation.detach().float() * signal
        return signal.float()

    def concept_relevance(self, layer: Layer, activation: Tensor, signal: Tensor) -> Tensor:
        """Each concept's relevance, as `(samples, concepts, positions)`."""
        if layer.basis is None:
            return layer.flat(self.read(activation, signal))
        return relevance_of(layer.basis, layer.flat(activation), layer.flat(signal))

    def concepts(
        self, trace: Trace, layers: Sequence[Layer], weights: Tensor
    ) -> list[ConceptScores]:
        """Each layer's concept scores for a weighted sum of each sample's logits.

        `weights` have the shape of `trace.scores` or of `trace.logits`.
        """
        activations = [trace.recorded[layer.site] for layer in layers]
        if self.composite in ACTIVATION_SCORES:
            return list(map(self._activation_scores, layers, activations, strict=True))
        top, weights = trace.weighted_by(weights)
        if not self.network.rules.is_lrp:
            target = (top.detach() * weights).sum(tuple(range(1, top.ndim)), keepdim=True)
            weights = self.start(target, weights)
        signals = torch.autograd.grad(
            top, activations, weights, retain_graph=True, materialize_grads=True
        )
        return list(map(self._relevance_scores, layers, activations, signals, strict=True))

    def _relevance_scores(self, layer: Layer, activation: Tensor, signal: Tensor) -> ConceptScores:
        relevance = self.concept_relevance(layer, activation, signal)
        sums, attention = relevance.sum(2), None
        if self.kind != "flat":
            signal = layer.concepts_first(signal.float())
            attention = signal.reshape(len(sums), -1, relevance.shape[2]).square().sum(1).sqrt()
        return ConceptScores(normalise(sums), sums.sum(1), sums.abs().sum(1), relevance, attention)

    def _activation_scores(self, layer: Layer, activation: Tensor) -> ConceptScores:
        maps = layer.codes(activation.detach().float())
        pooled = maps.amax(2) if self.composite == "max_activation" else maps.mean(2)
        return ConceptScores(pooled, pooled.sum(1), torch.ones_like(pooled[:, 0]), maps)


def input_error(x: Tensor, error: Exception) -> DataError:
    """The error for a batch that the model itself refuses."""
    return DataError(
        f"The model fails on a batch of shape {tuple(x.shape)} ({x.dtype}): {error}\n"
        "Check that the inputs have a batch axis and the model's preprocessing."
    )


def for_layer(option: Any, name: str | None) -> Any:
    """A layer's value of an option that is given for all layers, or as a mapping by layer."""
    return option.get(name) if isinstance(option, Mapping) else option


def one_hot(trace: Trace, outputs: Tensor) -> Tensor:
    """The weights that select one model output of each sample."""
    return torch.zeros_like(trace.logits).scatter_(1, outputs[:, None], 1)


def normalise(sums: Tensor) -> Tensor:
    """Each row as shares whose absolute values add up to one. A row of zeros stays zero."""
    return sums / sums.abs().sum(-1, keepdim=True).clamp_min(torch.finfo(sums.dtype).tiny)
