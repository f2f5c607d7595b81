"""pytorch-ood's detectors in pcx's table, and pcx as one of them. Needs the extra `ood`."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from pcx.data.batches import label_array, main_input
from pcx.data.sources import Source
from pcx.errors import PCXError
from pcx.estimator import PCX
from pcx.evaluation.detectors import Scorer, Training

try:
    from pytorch_ood import api, detector
except ImportError as error:
    raise PCXError(
        "This needs pytorch-ood. Install pcx with the extra: pip install '.[ood]'"
    ) from error

# They perturb the input or read whole feature maps, so no stored pass can serve them.
_NEED_IMAGES = ("ODIN", "MahalanobisODIN", "MCD", "Gram", "MultiMahalanobis", "NACUE", "RankFeat")


class PCXDetector(api.Detector):
    """pcx's outlier score behind pytorch-ood's interface. Arguments are those of `PCX`."""

    requires_fit = True

    def __init__(self, model: nn.Module, layer: str | None = None, **options: Any) -> None:
        self.model, self.run = model, PCX(model, layer, **options)

    def fit(self, data_loader: Any) -> Self:
        self.run.fit(data_loader)
        return self

    def predict(self, x: Tensor) -> Tensor:
        if not hasattr(self.run, "fit_"):
            raise api.RequiresFittingException
        return torch.from_numpy(self.run.predict(x).outlier_score).float().to(x.device)


def detector_class(name: str) -> type:
    known = {key.lower(): value for key, value in vars(detector).items() if inspect.isclass(value)}
    found = known.get(name.lower().removeprefix("pytorch-ood/"))
    if found is None:
        close = difflib.get_close_matches(name.lower(), known)
        hint = f" Did you mean {known[close[0]].__name__}?" if close else ""
        raise PCXError(f"Neither pcx nor pytorch-ood has a detector {name!r}.{hint}")
    if found.__name__ in _NEED_IMAGES:
        raise PCXError(
            f"{name} needs the images. In Python, pass it as an object built on the model."
        )
    return found


def on_stored_pass(kind: type, options: Mapping[str, Any], training: Training) -> Scorer:
    """The detector with the model's last layer as its model, and stored features as its inputs."""
    column = "logits" if issubclass(kind, api.LogitsDetector) else "features"
    inputs = torch.from_numpy(training.store.outputs(column))
    head = nn.Identity() if column == "logits" else training.head
    offered: dict[str, Any] = {"encoder": nn.Identity(), "d": inputs.shape[1] // 2}
    if head is not None:
        offered |= {
            "model": head,
            "head": head,
            "w": getattr(head, "weight", None),
            "b": getattr(head, "bias", None),
        }
        if issubclass(kind, api.FeatureMapsDetector):
            offered |= {
                "backbone": nn.Unflatten(1, (-1, 1, 1)),
                "head": nn.Sequential(nn.Flatten(), head),
            }
    parameters = inspect.signature(kind).parameters
    try:
        built = kind(**{k: v for k, v in offered.items() if k in parameters} | dict(options))
    except TypeError as error:
        raise PCXError(
            f"Cannot build {kind.__name__} ({error}). Give its arguments, as in ('DICE', "
            "{'p': 0.7}). If it needs the head, the model must end in one dense layer."
        ) from error
    if built.requires_fit:
        built.fit(DataLoader(TensorDataset(inputs, torch.tensor(training.store.targets)), 4096))
    return lambda new: _scores(built, torch.from_numpy(new.outputs(column)).split(4096))


def fit_on_images(built: Any, train: Source) -> None:
    if built.requires_fit:
        built.fit(DataLoader(_Batches(train), batch_size=None))


class _Batches(torch.utils.data.IterableDataset[tuple[Tensor, Tensor]]):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __iter__(self) -> Any:
        for batch in self.source.batches(torch.device("cpu")):
            yield main_input(batch.inputs), torch.from_numpy(label_array(batch))


def score_images(built: Any, data: Source) -> np.ndarray:
    return _scores(built, (main_input(batch.inputs) for batch in data.batches(torch.device("cpu"))))


def _scores(built: Any, batches: Any) -> np.ndarray:
    return torch.cat([built.predict(x).detach().cpu() for x in batches]).double().numpy()
