"""One training loop for every case-based model."""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pcx.casebased.training.feed import Feed
from pcx.casebased.training.folder import RunFolder
from pcx.casebased.training.plan import Change, Epoch, Group, Outcome, Recipe, TrainableNetwork
from pcx.casebased.training.projection import collapsed_classes
from pcx.errors import DataError, ModelError
from pcx.relevance.private import device_of, own_torch_state
from pcx.support.devices import forked_generators, image_layout, seed_generators
from pcx.support.progress import progress_bar

_LEAST_BATCHES = 30


def train(
    model: TrainableNetwork,
    data: Any,
    plain: Any,
    recipe: Recipe,
    out: str | Path | None,
    overwrite: bool,
    progress: bool,
) -> None:
    """Train a model in place. `CaseBasedModel.fit` describes the arguments."""
    if next(model.parameters()).dtype != torch.float32:
        raise ModelError("Training needs float32 weights. Call model.float(), and see precision=.")
    with _kept_random_state(device_of(model)), torch.inference_mode(False):
        feed = Feed(model, data, plain, recipe.augment, progress)
        if "batch_size" not in recipe.model_fields_set and feed.source.loader is not None:
            size = feed.source.loader.batch_size or recipe.batch_size
            recipe = recipe.model_copy(update={"batch_size": size})
        _adopt_description(model, feed)
        with RunFolder.opened(out, model, recipe, feed, overwrite) as folder:
            Trainer(model, feed, recipe, folder).run()
    collapsed = [] if model.sources is None else collapsed_classes(model)
    if collapsed:
        names = ", ".join(model.class_names[label] for label in collapsed[:10])
        warnings.warn(
            f"All prototypes of {len(collapsed)} classes ({names}) lie on one patch. Pass "
            "distinct=True to give each its own.",
            stacklevel=3,
        )


def _adopt_description(model: TrainableNetwork, feed: Feed) -> None:
    """The model will meet new images as it met these."""
    if names := feed.source.class_names:
        if len(names) > model.n_classes:
            raise DataError(f"The data has {len(names)} classes, but n_classes={model.n_classes}.")
        model.class_names = [*names, *model.class_names[len(names) :]]
    if preprocessing := feed.plain.preprocessing:
        model.preprocessing = preprocessing


class Trainer:
    """Carries out a model's plan, step by step."""

    def __init__(
        self, model: TrainableNetwork, feed: Feed, recipe: Recipe, folder: RunFolder
    ) -> None:
        self.model, self.feed, self.recipe, self.folder = model, feed, recipe, folder
        self.layout = image_layout(feed.device)

    def run(self) -> None:
        """Take the steps that the folder does not hold yet, and save the result."""
        model = self.model
        steps = model.plan(self.recipe)
        history, moments = self.folder.resume()
        remaining = range(len(history), len(steps))
        optimiser = None
        _set_memory_format(model.extractor, self.layout)
        try:
            with own_torch_state(self.feed.device):
                for number in progress_bar("Training", self.feed.progress, remaining):
                    step = steps[number]
                    # Each step starts from its own seed, which is all that resuming must restore.
                    _seed(self.feed.device, self.recipe.random_state, number)
                    model.eval()
                    if isinstance(step, Change):
                        step.apply(self.feed)
                        optimiser = None
                        results = {}
                    else:
                        continues_phase = number > 0 and steps[number - 1].phase == step.phase
                        if optimiser is None or not continues_phase:
                            optimiser = self._optimiser(step, moments if continues_phase else {})
                        results = self._epoch(step, optimiser)
                    model.is_trained = True
                    history.append(
                        {"phase": step.phase, "prototypes": model.n_prototypes} | results
                    )
                    self.folder.note(history, optimiser)
        finally:
            model.eval().requires_grad_().zero_grad()
            _set_memory_format(model.extractor, torch.contiguous_format)
        model.history_ = pd.DataFrame(history)
        self.folder.finish(history)

    def _parameter_groups(self) -> dict[Group, list[nn.Parameter]]:
        model = self.model
        early, late = model.extractor.backbone.early_and_late()
        head = dict(model.head.named_parameters())
        return {
            "early": early,
            "late": late,
            "add_on": list(model.extractor.add_on.parameters()),
            "prototypes": [model.similarity.prototypes],
            "slots": [head.pop("choice")] if "choice" in head else [],
            "head": list(head.values()),
        }

    def _optimiser(self, epoch: Epoch, moments: dict[int, Any]) -> Optimizer:
        groups = self._parameter_groups()
        optimiser = torch.optim.Adam(
            [
                {"params": groups[name], "name": name, "weight_decay": epoch.decay.get(name, 0)}
                for name in epoch.rates
            ],
            eps=epoch.epsilon,
        )
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        return optimiser

    def _unfreeze(self, epoch: Epoch, optimiser: Optimizer) -> None:
        self.model.train().requires_grad_(False)
        for group in optimiser.param_groups:
            for parameter in group["params"]:
                parameter.requires_grad_()
        for module in self.model.modules():  # a frozen layer keeps its statistics too
            learns = any(parameter.requires_grad for parameter in module.parameters())
            if hasattr(module, "running_mean") and not learns:
                module.training = False
        if set(epoch.rates) != {"head"}:
            self.model.sources = None  # the prototypes leave their patches

    def _batch_rows(self, epoch: Epoch) -> list[np.ndarray]:
        """Draw the rows of each batch of an epoch."""
        batch_size = self.recipe.batch_size * epoch.batch_factor
        batches_per_pass = math.ceil(len(self.feed.source.indices) / batch_size)
        passes = self.recipe.passes or math.ceil(_LEAST_BATCHES / batches_per_pass)
        groups = []
        for _ in range(passes):
            groups += np.array_split(self.feed.order(), batches_per_pass)
        return groups

    def _epoch(self, epoch: Epoch, optimiser: Optimizer) -> dict[str, float]:
        """Train for one epoch, and return the means of its loss, accuracy and terms."""
        self._unfreeze(epoch, optimiser)
        groups = self._batch_rows(epoch)
        sums: dict[str, Tensor] = {}
        outcomes = self._outcomes(epoch, groups)
        title = epoch.phase.capitalize()
        bar = progress_bar(title, self.feed.progress, outcomes, total=len(groups))
        for number, (outcome, labels) in enumerate(bar):
            for group in optimiser.param_groups:
                rate = epoch.rates[group["name"]]
                group["lr"] = rate(number / len(groups)) if callable(rate) else rate
            terms = {name: term for name, term in outcome.terms.items() if name in epoch.weights}
            loss = cast(Tensor, sum(epoch.weights[name] * term for name, term in terms.items()))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            with torch.no_grad():
                if outcome.after_step is not None:
                    outcome.after_step(number, len(groups))
                correct = outcome.class_scores[: len(labels)].argmax(1) == labels
                values = {"loss": loss, "accuracy": correct.float().mean(), **terms}
                for name, value in values.items():
                    sums[name] = sums.get(name, 0) + value.detach()
        if not math.isfinite(sums["loss"]):
            raise ModelError(
                f"The loss became NaN or infinite in the phase {epoch.phase!r}. Check the images, "
                "or lower the rates."
            )
        return {name: float(total) / len(groups) for name, total in sums.items()}

    def _outcomes(self, epoch: Epoch, groups: list[np.ndarray]) -> Iterator[tuple[Outcome, Tensor]]:
        """Assess each batch, running only as much of the model as this epoch needs."""
        model, feed = self.model, self.feed
        frozen = "early" not in epoch.rates and "late" not in epoch.rates
        if set(epoch.rates) == {"head"} and not epoch.changes_images:
            for scores, labels in feed.frozen("scores", groups):
                yield model.assess_head(scores, labels), labels
        elif frozen and not epoch.changes_images:
            for values, labels in feed.frozen("backbone", groups):
                yield model.assess(model.extractor.add_on(values), labels, epoch), labels
        else:
            in_bfloat16 = self.recipe.precision == "bfloat16"
            for x, labels in feed.images(groups):
                x, targets = model.views(x, labels, epoch) if epoch.changes_images else (x, labels)
                if frozen:
                    values = feed.run_backbone(x)
                else:
                    with torch.autocast(feed.device.type, torch.bfloat16, enabled=in_bfloat16):
                        values = model.extractor.backbone(x.to(memory_format=self.layout))
                yield model.assess(model.extractor.add_on(values.float()), targets, epoch), labels


def _set_memory_format(module: nn.Module, layout: torch.memory_format) -> None:
    module.to(memory_format=layout)  # type: ignore[call-overload]


def _seed(device: torch.device, *entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (users' transforms draw from it)
    seed_generators(seed, device)


@contextmanager
def _kept_random_state(device: torch.device) -> Iterator[None]:
    """The caller's random generators are afterwards as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    with forked_generators(device):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
