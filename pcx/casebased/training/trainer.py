"""One training loop for every case-based model."""

import math
import random
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pcx.casebased.model import CaseBasedModel
from pcx.casebased.training.feed import Feed
from pcx.casebased.training.folder import RunFolder
from pcx.casebased.training.plan import Change, Epoch, Group, Outcome, Recipe
from pcx.casebased.training.projection import collapsed_classes
from pcx.errors import DataError, ModelError
from pcx.relevance.private import own_torch_state
from pcx.support.progress import progress_bar

_LEAST_BATCHES = 30


def train(
    model: CaseBasedModel,
    data: Any,
    plain: Any,
    recipe: Recipe,
    out: str | Path | None,
    overwrite: bool,
    progress: bool,
) -> None:
    if next(model.parameters()).dtype != torch.float32:
        raise ModelError("Training needs float32 weights. Call model.float(), and see precision=.")
    with _own_generators(), torch.inference_mode(False):
        feed = Feed(model, data, plain, recipe.augment, progress)
        if "batch_size" not in recipe.model_fields_set and feed.source.loader is not None:
            size = feed.source.loader.batch_size or recipe.batch_size
            recipe = recipe.model_copy(update={"batch_size": size})
        _adopt_description(model, feed)
        with RunFolder.opened(out, model, recipe, feed, overwrite) as folder:
            Trainer(model, feed, recipe, folder).run()
    if model.sources is not None and (collapsed := collapsed_classes(model)):
        names = ", ".join(model.class_names[label] for label in collapsed[:10])
        warnings.warn(
            f"All prototypes of {len(collapsed)} classes ({names}) lie on one patch. Pass "
            "distinct=True to give each its own.",
            stacklevel=3,
        )


def _adopt_description(model: CaseBasedModel, feed: Feed) -> None:
    """The model will meet new images as it met these."""
    if names := feed.source.class_names:
        if len(names) > model.n_classes:
            raise DataError(f"The data has {len(names)} classes, but n_classes={model.n_classes}.")
        model.class_names = [*names, *model.class_names[len(names) :]]
    if preprocessing := feed.plain.preprocessing:
        model.preprocessing = preprocessing


class Trainer:
    def __init__(
        self, model: CaseBasedModel, feed: Feed, recipe: Recipe, folder: RunFolder
    ) -> None:
        self.model, self.feed, self.recipe, self.folder = model, feed, recipe, folder
        self.optimiser: Any = None

    def run(self) -> None:
        model, steps = self.model, self.model.plan(self.recipe)
        history, moments = self.folder.resume()
        todo = range(len(history), len(steps))
        model.extractor.to(memory_format=torch.channels_last)
        try:
            with own_torch_state(self.feed.device):
                for number in progress_bar("Training", self.feed.progress, todo):
                    step = steps[number]
                    # Each step starts from its own seed, which is all that resuming must restore.
                    _seed(self.recipe.random_state, number)
                    model.eval()
                    if isinstance(step, Change):
                        step.apply(self.feed)
                        results, self.optimiser = {}, None
                    else:
                        goes_on = bool(number) and steps[number - 1].phase == step.phase
                        if self.optimiser is None or not goes_on:
                            self._start_phase(step, moments if goes_on else {})
                        results = self._epoch(step)
                    model.is_trained = True
                    history.append(
                        {"phase": step.phase, "prototypes": model.n_prototypes} | results
                    )
                    self.folder.note(history, self.optimiser)
        finally:
            model.eval().requires_grad_().zero_grad()
            model.extractor.to(memory_format=torch.contiguous_format)
        model.history_ = pd.DataFrame(history)  # type: ignore[assignment]
        self.folder.finish(history)

    def _groups(self) -> dict[Group, list[nn.Parameter]]:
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

    def _start_phase(self, epoch: Epoch, moments: dict[int, Any]) -> None:
        groups = self._groups()
        self.optimiser = torch.optim.Adam(
            [
                {"params": groups[name], "name": name, "weight_decay": epoch.decay.get(name, 0)}
                for name in epoch.rates
            ],
            eps=epoch.epsilon,
        )
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})

    def _thaw(self, epoch: Epoch) -> None:
        self.model.train().requires_grad_(False)
        for group in self.optimiser.param_groups:
            for parameter in group["params"]:
                parameter.requires_grad_()
        for module in self.model.modules():  # a frozen layer keeps its statistics too
            if hasattr(module, "running_mean") and not any(
                parameter.requires_grad for parameter in module.parameters()
            ):
                module.training = False
        if set(epoch.rates) != {"head"}:
            self.model.sources = None  # the prototypes leave their patches

    def _epoch(self, epoch: Epoch) -> dict[str, float]:
        self._thaw(epoch)
        count, size = len(self.feed.source.indices), self.recipe.batch_size * epoch.batch_factor
        each_pass = math.ceil(count / size)
        groups = [
            rows
            for _ in range(self.recipe.passes or math.ceil(_LEAST_BATCHES / each_pass))
            for rows in np.array_split(self.feed.order(), each_pass)
        ]
        sums: Counter[str] = Counter()
        outcomes = self._outcomes(epoch, groups)
        bar = progress_bar(
            epoch.phase.capitalize(), self.feed.progress, outcomes, total=len(groups)
        )
        for number, (outcome, labels) in enumerate(bar):
            for group in self.optimiser.param_groups:
                rate = epoch.rates[group["name"]]
                group["lr"] = rate(number / len(groups)) if callable(rate) else rate
            terms = {name: term for name, term in outcome.terms.items() if name in epoch.weights}
            loss: Any = sum(epoch.weights[name] * term for name, term in terms.items())
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
            with torch.no_grad():
                if outcome.after_step is not None:
                    outcome.after_step(number, len(groups))
                correct = outcome.class_scores[: len(labels)].argmax(1) == labels
                values = {"loss": loss, "accuracy": correct.float().mean(), **terms}
                sums.update({name: value.detach() for name, value in values.items()})  # type: ignore[misc]
        if not math.isfinite(sums["loss"]):
            raise ModelError(
                f"The loss became NaN or infinite in the phase {epoch.phase!r}. Check the images, "
                "or lower the rates."
            )
        return {name: float(total) / len(groups) for name, total in sums.items()}

    def _outcomes(self, epoch: Epoch, groups: list[np.ndarray]) -> Iterator[tuple[Outcome, Tensor]]:
        model, feed = self.model, self.feed
        frozen = not {"early", "late"} & set(epoch.rates)
        if set(epoch.rates) == {"head"} and not epoch.changes_images:
            for scores, labels in feed.frozen("scores", groups):
                yield model.assess_head(scores, labels), labels
        elif frozen and not epoch.changes_images:
            for values, labels in feed.frozen("backbone", groups):
                yield model.assess(model.extractor.add_on(values), labels, epoch), labels
        else:
            lowered = self.recipe.precision == "bfloat16"
            for x, labels in feed.images(groups):
                x, targets = model.views(x, labels, epoch) if epoch.changes_images else (x, labels)
                if frozen:
                    values = feed.run_backbone(x)
                else:
                    with torch.autocast(feed.device.type, torch.bfloat16, enabled=lowered):
                        values = model.extractor.backbone(x.to(memory_format=torch.channels_last))
                yield model.assess(model.extractor.add_on(values.float()), targets, epoch), labels


def _seed(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (users' transforms draw from it)
    torch.manual_seed(seed)


@contextmanager
def _own_generators() -> Iterator[None]:
    """The caller's random generators are afterwards as they were."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
