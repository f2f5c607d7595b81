"""Class Artifact Compensation (Anders et al. 2022; Dreyer et al. 2024), and an oblique form."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pcx.errors import ModelError, PCXError
from pcx.model.loading import read_weights, with_weights
from pcx.prototypes.precision import from_deviations
from pcx.relevance.private import (
    device_of,
    own_torch_state,
    private_copy,
    unwrapped_copy,
    weights_digest,
)
from pcx.relevance.shift import attach, shifted
from pcx.relevance.upper import UpperNetwork
from pcx.revise.direction import Direction, find_direction, fit_svm
from pcx.support.progress import progress_bar

METHODS = ("oblique", "p-clarc", "reactive", "a-clarc", "rr-clarc")
_BATCH = 64
Edit = Callable[[Tensor], Tensor]


def correct(
    model: nn.Module,
    layer: str | None,
    data: Any,
    samples: Any,
    *,
    method: str = "oblique",
    steps: int = 500,
    rate: float = 0.1,
    penalty: float = 1.0,
    random_state: int = 0,
    progress: bool = True,
    **options: Any,
) -> nn.Module:
    """A copy of `model` that does not rely on what `samples` of `data` have in common.

    `samples` and `options` are those of `find_direction`; `samples` may also be its result.

    "p-clarc" moves every input to the clean level along the direction, and "reactive" only those in
    which a classifier finds the artifact. "oblique" moves each only as far as it has the artifact.
    "a-clarc" and "rr-clarc" train the layers above `layer` for `steps`: with the artifact added, or
    with a `penalty` on the gradient along it. `rate` is relative to the size of a layer's weights.
    """
    known = {re.sub(r"\W", "", name): name for name in METHODS} | {"reactivepclarc": "reactive"}
    if (name := known.get(re.sub(r"[\W_]", "", str(method)).lower())) is None:
        raise PCXError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    if not (steps > 0 and rate > 0 and penalty > 0):
        raise PCXError("steps, rate and penalty must be positive.")
    direction = samples
    if not isinstance(direction, Direction):
        direction = find_direction(model, layer, data, samples, progress=progress, **options)
    elif (
        options
        or layer not in (None, direction.layer.name)
        or weights_digest(model) != direction.extractor.weights
    ):
        raise PCXError("The direction was found with another model, layer or options. Pass those.")
    with torch.inference_mode(False):
        corrected = unwrapped_copy(model).eval()
        vars(corrected).pop("hub_name", None)  # it is no longer the hub's model
        if name not in ("a-clarc", "rr-clarc"):
            _project(corrected, direction, name)
        else:
            tuning = _Tuning(direction, penalty if name == "rr-clarc" else None, random_state)
            corrected.load_state_dict(corrected.state_dict() | tuning.run(steps, rate, progress))
    return corrected


def load(model: nn.Module, path: str | Path) -> nn.Module:
    """A corrected model, from a file of its state dict and a model like the uncorrected one."""
    state = read_weights(Path(path))
    return with_weights(unwrapped_copy(model), state, path, type(model).__name__).eval()


def _project(model: nn.Module, direction: Direction, method: str) -> None:
    layer, engine = direction.layer, direction.extractor.engine
    if engine.layers.calls[layer.site.module] > 1:
        raise ModelError(
            f"{layer.site.module!r} runs several times. Choose a layer that runs once."
        )
    numbers: dict[str, Any] = {"vector": direction.vector, "level": direction.clean_level}
    features, clean = direction.features, direction.clean
    if method == "reactive":
        numbers["gate"] = np.append(*fit_svm(features[direction.given], features[clean]))
    elif method == "oblique":
        numbers["meter"] = meter = _quietest_meter(features[clean], direction.vector)
        numbers["level"] = (features[clean] @ meter).mean()
    like = next(model.parameters(), torch.empty(0))
    numbers = {
        k: torch.tensor(v, dtype=like.dtype, device=device_of(model)) for k, v in numbers.items()
    }
    part = [site for site in engine.layers.all if site[:2] == layer.site[:2]].index(layer.site)
    layout: Any = [part, layer.batch_axis, layer.axis, int(direction.pooling == "max")]
    attach(model.get_submodule(layer.site.module), layout, numbers)


def _quietest_meter(clean: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The linear function that reads 1 for `vector`, and varies least among clean samples.

    Ordinary samples also differ along the vector itself. Reading that, as P-ClArC does, takes
    useful evidence away with the artifact.
    """
    count, concepts = clean.shape
    deviations = (clean - clean.mean(0, dtype=np.float64)) / np.sqrt(count)
    ridge = np.square(deviations).sum() / (count + concepts) or 1.0
    meter = from_deviations(deviations, np.full(concepts, ridge), None).times(vector)
    return meter / (meter @ vector)


class _Tuning:
    """Trains what lies above the layer. What lies below has run already, if its values fit."""

    def __init__(self, direction: Direction, penalty: float | None, seed: int) -> None:
        self.direction, self.penalty = direction, penalty
        self.engine = engine = direction.extractor.engine
        self.model = private_copy(direction.model, engine.device)
        self.upper = UpperNetwork(self.model, engine, direction.layer, direction.source.example(2))
        self.vector = torch.from_numpy(direction.vector).to(engine.device, engine.network.dtype)
        self.generator = torch.Generator().manual_seed(seed)

    def run(self, steps: int, rate: float, progress: bool) -> dict[str, Tensor]:
        with own_torch_state(self.engine.device):
            weights = self._weights_above()
            sizes = {
                name.rpartition(".")[0]: float(weight.detach().square().mean().sqrt())
                for name, weight in weights.items()
                if weight.ndim > 1
            }
            groups = [
                {"params": w, "lr": rate * sizes[n.rpartition(".")[0]]} for n, w in weights.items()
            ]
            optimiser = torch.optim.Adam(groups)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
            for _ in progress_bar("Correcting", progress, range(steps)):
                rows = torch.randint(
                    len(self.direction.labels), (_BATCH,), generator=self.generator
                )
                optimiser.zero_grad()
                self._loss(rows.numpy()).backward()
                optimiser.step()
                schedule.step()
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise ModelError("The weights became NaN or infinite. Lower rate or penalty.")
        return {name: weight.detach() for name, weight in weights.items()}

    def _weights_above(self) -> dict[str, Tensor]:
        """Those of dense and convolutional layers that read the layer's values. Norms stay."""
        named = dict(self.model.requires_grad_().named_parameters())
        example = self.direction.source.example(2)
        logits = self.upper.edited(example, torch.Tensor.detach)
        slopes = (
            torch.autograd.grad(logits.sum(), list(named.values()), allow_unused=True)
            if logits.requires_grad
            else []
        )
        running = {site.module: place for place, site in enumerate(self.engine.layers.all)}
        start = running[self.direction.layer.site.module]
        used = [name for name, slope in zip(named, slopes, strict=False) if slope is not None]
        owners = {name.rpartition(".")[0] for name in used if named[name].ndim > 1}
        owners = {owner for owner in owners if running.get(owner, -1) > start}
        if not owners:
            raise ModelError("No weights lie above this layer. Choose an earlier one, or p-clarc.")
        self.model.requires_grad_(False)
        return {n: w.requires_grad_() for n, w in named.items() if n.rpartition(".")[0] in owners}

    def _logits(self, rows: np.ndarray, edit: Edit) -> Tensor:
        direction = self.direction
        if direction.activations is not None and self.upper.stands_alone:
            logits = self.upper(edit(direction.activations[rows].to(self.vector)))
        else:
            inputs = direction.source.load(direction.source.indices[rows]).inputs
            logits = self.upper.edited(inputs, edit)
        return logits[:, direction.extractor.classes.outputs]

    def _loss(self, rows: np.ndarray) -> Tensor:
        direction, seen = self.direction, []
        labels = torch.from_numpy(direction.labels[rows]).to(self.engine.device)
        if self.penalty is None:
            # Anywhere from clean to marked, so that the shift can be left out afterwards.
            shares = torch.rand(len(rows), generator=self.generator).to(self.engine.device)
            levels = direction.clean_level + (3 * shares - 1) * (
                direction.artifact_level - direction.clean_level
            )
            logits = self._logits(
                rows, lambda a: shifted(a, direction.pooling, self.vector, levels)
            )
            return functional.cross_entropy(logits, labels)

        def watched(values: Tensor) -> Tensor:
            seen.append(values.detach().requires_grad_())
            return seen[0]

        logits = self._logits(rows, watched)
        signs = torch.randint(2, logits.shape, generator=self.generator).to(logits) * 2 - 1
        (slopes,) = torch.autograd.grad((signs * logits).sum(), seen[0], create_graph=True)
        # In logits for a whole artifact, so that one penalty suits every layer and network.
        effects = direction.effects(slopes)
        return (
            functional.cross_entropy(logits, labels)
            + self.penalty * effects.square().mean() / logits.shape[1]
        )
