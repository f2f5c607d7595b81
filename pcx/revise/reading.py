"""A model's values for pairs of samples, at the layers where a correction can work."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from pcx.artifacts.observer import Change, changed
from pcx.data.batches import Batch, Inputs
from pcx.relevance.layers import Layer
from pcx.relevance.network import INPUT, Site
from pcx.relevance.private import private_copy
from pcx.relevance.upper import editing
from pcx.revise.checking import class_logits
from pcx.revise.copies import can_shift, copy_of
from pcx.revise.erasing import Eraser
from pcx.revise.pairs import Pairs

_MOST_CHANNELS, _MOST_FEATURES = 2048, 4096
_PAIRS = 1000


class Reading:
    """One pass over the pairs, which serves all the methods that do not train."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs, observer = pairs, pairs.observer
        self.model = private_copy(observer.model.module, observer.engine.device)
        self.head = self._last_dense_layer()
        self.erasers = {layer: Eraser() for layer in self._layers()}
        rounds = [(pairs.fitting, pairs.renewal)] if pairs.renewal else []
        rounds += [(pairs.rng.permutation(pairs.fitting), ()) for _ in range(4)]
        rounds = rounds[: -(-_PAIRS // len(pairs.fitting))]
        parts = [
            part
            for indices, first in rounds
            for part in observer.run(indices, partial(self._read, first))
        ]
        self.labels = torch.from_numpy(pairs.labels(np.concatenate([x for x, _ in rounds])))
        self.features = torch.cat(parts, 1) if self.head else None  # (2, samples, features)

    def _layers(self) -> list[Layer]:
        observer = self.pairs.observer
        usable = {layer.name: layer for layer in observer.engine.layers.usable()}
        depths = [usable[name] for name in observer.model.depths if name in usable]
        layers = observer.extractor.layers + ([] if self.pairs.layer else depths)
        fitting = (x for x in layers if can_shift(observer.engine, x))
        return list(dict.fromkeys(x for x in fitting if x.concepts <= _MOST_CHANNELS))

    def _last_dense_layer(self) -> str | None:
        engine = self.pairs.observer.engine
        for site in reversed(engine.layers.all):
            module = self.model.get_submodule(site.module)
            if type(module) is nn.Linear:
                is_plain = engine.layers.calls[site.module] == 1 and not module._forward_hooks
                has_rows = len(engine.layers.all[site].shape) == 2
                is_stored = f"{site.module}.weight" in self.model.state_dict()
                fits = is_plain and has_rows and is_stored and module.in_features <= _MOST_FEATURES
                return site.module if fits else None
        return None

    def _read(self, first: tuple[Change, ...], batch: Batch) -> Tensor:
        pairs, observer = self.pairs, self.pairs.observer
        with observer.model.running_on(observer.engine.device), torch.no_grad():
            clean = self._values(changed(batch, first))
            marked = self._values(changed(batch, (*first, pairs.to_learn)))
            for layer, eraser in self.erasers.items():
                if clean[layer.site].shape == marked[layer.site].shape:
                    eraser.add(*(layer.concepts_first(x[layer.site]) for x in (clean, marked)))
        if self.head is None:
            return torch.empty(0)
        return torch.stack([x[Site(self.head, 0, INPUT)].float().cpu() for x in (clean, marked)])

    def _values(self, inputs: Inputs) -> dict[Site, Tensor]:
        sites = [layer.site for layer in self.erasers]
        sites += [Site(self.head, 0, INPUT)] if self.head else []
        found: dict[Site, Tensor] = {}

        def keep(site: Site, values: Tensor) -> Tensor:
            found[site] = values.clone()
            return values

        with ExitStack() as stack:
            for site in sites:
                stack.enter_context(editing(self.model, site, partial(keep, site), False))
            class_logits(self.model, self.pairs.observer, inputs)
        return found

    def head_weights(self) -> tuple[Tensor, Tensor]:
        """The last dense layer's weight and bias."""
        assert self.head is not None
        dense = self.model.get_submodule(self.head)
        weight = dense.get_parameter("weight").detach().float().cpu()
        has_bias = getattr(dense, "bias", None) is not None
        bias = dense.get_parameter("bias").detach() if has_bias else torch.zeros(len(weight))
        return weight, bias.float().cpu()

    def with_head(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """A head without a bias gets it by way of the features' mean."""
        assert self.features is not None
        state = {f"{self.head}.weight": weight, f"{self.head}.bias": bias}
        if f"{self.head}.bias" not in self.model.state_dict():
            mean = self.features.mean((0, 1))
            state = {f"{self.head}.weight": weight + bias[:, None] * mean / (mean @ mean + 1e-12)}
        return copy_of(self.pairs.observer.model.module, state)
