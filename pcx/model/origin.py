"""Refusing a model or settings that a store was not made with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn
from zennit.core import Composite

from pcx.data.classes import ClassMap
from pcx.errors import MismatchError
from pcx.model.targets import behaviour_of
from pcx.model.tasks import Classification, Task
from pcx.model.tasks.names import is_built_in
from pcx.relevance.bases import Directions
from pcx.relevance.composites import describe, describe_object
from pcx.relevance.engine import Engine
from pcx.relevance.network import Network
from pcx.relevance.private import weights_digest
from pcx.relevance.probe import Probe, are_of_one_model, behaves_as, starts_with
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore

REFIT = "Use what it was made with (on the command line, also its --weights), or fit again."


def describe_task(task: Task, classes: ClassMap) -> str | None:
    """A task in a fingerprint. Those with one class for each sample are None."""
    if isinstance(task, Classification):
        return None
    if is_built_in(task):
        return repr(task)
    n_classes = max(len(classes), len(getattr(task, "class_names", ())))
    return f"{describe_object(task)}-{behaviour_of(task, len(classes.outputs), n_classes)}"


def describe_concepts(definition: object) -> str | None:
    """A basis or a zennit-crp concept in a fingerprint. Channels are None."""
    if definition is None or type(definition).__name__ == "ChannelConcept":
        return None
    if isinstance(definition, nn.Module):
        return f"{type(definition).__name__}#{weights_digest(definition)[:16]}"
    if isinstance(definition, Directions):  # its inverse rounds differently on other machines
        return f"Directions#{describe_object(definition.vectors).partition('#')[2]}"
    return describe_object(definition)


@dataclass(frozen=True)
class Origin:
    """What a store says of the model that it came from."""

    path: Path
    id: str
    fingerprint: Mapping[str, Any]
    classes: ClassMap
    input_shape: list[int]
    probe: Probe | list[float] | None  # a list in format version 1

    @classmethod
    def of(cls, store: RelevanceStore) -> Self:
        description = store.description
        shape, probe = description["input_shape"], description["probe"]
        return cls(store.path, store.id, store.fingerprint, store.classes, shape, probe)

    def require_settings(
        self, composite: str | Composite, task: Task, definitions: Mapping[str, object]
    ) -> None:
        """`definitions` has the basis or zennit-crp concept of each layer in use."""
        if isinstance(composite, str) and "#" in composite:
            raise MismatchError(
                f"{self.path} was made with the customised composite {composite}, which a file "
                "cannot hold. Pass it again: PCX.load(path, model, composite=...)."
            )
        require_match(self.fingerprint, {"composite": describe(composite)}, self.path, REFIT)
        again = "A file cannot hold code, so pass the same again: PCX.load(path, model, {}=...)."
        require_match(
            self.fingerprint,
            {"task": describe_task(task, self.classes)},
            self.path,
            again.format("task"),
        )
        for layer, definition in definitions.items():
            stored = {"concepts": (self.fingerprint["concepts"] or {}).get(layer)}
            now = {"concepts": describe_concepts(definition)}
            require_match(stored, now, self.path, again.format("basis=... or concept"))

    def require_weights(self, digest: str) -> None:
        require_match(self.fingerprint, {"weights": digest}, self.path, REFIT)

    def require_behaviour(self, engine: Engine, remedy: str = REFIT) -> None:
        self.require_network(engine.network, remedy)

    def require_network(self, network: Network, remedy: str = REFIT) -> None:
        if isinstance(self.probe, list):
            is_alike = starts_with(network, self.input_shape, self.probe)
        else:
            is_alike = self.probe is None or behaves_as(network, self.probe)
        if not is_alike:
            raise _other_behaviour(self.path, remedy)

    def compare_probes(self, other: "Origin") -> bool:
        """Refuse to have come from another model than `other`. False if the probes cannot tell."""
        if not (isinstance(self.probe, dict) and isinstance(other.probe, dict)):
            return False
        verdict = are_of_one_model(self.probe, other.probe)
        if verdict is False:
            raise _other_behaviour(self.path, REFIT)
        return verdict is not None


def require_probe(engine: Engine, probe: Probe | None, path: Path, remedy: str) -> None:
    """Refuse a model that does not behave as the one whose results are at `path`."""
    if probe is not None and not behaves_as(engine.network, probe):
        raise _other_behaviour(path, remedy)


def _other_behaviour(path: Path, remedy: str) -> MismatchError:
    return MismatchError(
        f"{path} was made with the same weights in a model that computes something else, such as "
        f"with another adapter or activation. {remedy}"
    )
