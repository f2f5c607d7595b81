"""pytorch-ood's detectors as scores. They need the extra `ood`."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from pcx.data.rows import Rows
from pcx.errors import PCXError

_BATCH = 4096
# They perturb the input or read whole feature maps, so no stored pass can serve them.
_NEED_IMAGES = ("ODIN", "MahalanobisODIN", "MCD", "Gram", "MultiMahalanobis", "NACUE", "RankFeat")


def pytorch_ood(needed_by: str = "This") -> ModuleType:
    """The package, or an error that says how to get it."""
    try:
        import pytorch_ood.detector
    except ImportError as error:
        raise PCXError(
            f"{needed_by} needs pytorch-ood. Install pcx with the extra: pip install '.[ood]'"
        ) from error
    return pytorch_ood


class ExternalScore:
    """A detector with the model's last layer as its model, and stored features as its inputs."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.kind, self.options = _detector_class(name), dict(options)

    def fit(self, rows: Rows) -> None:
        inputs = self._inputs(rows)
        offered = self._arguments(rows, inputs.shape[1])
        parameters = inspect.signature(self.kind).parameters
        arguments = {name: value for name, value in offered.items() if name in parameters}
        try:
            self.detector = self.kind(**arguments | self.options)
        except TypeError as error:
            raise PCXError(
                f"Cannot build {self.kind.__name__} ({error}). Give its arguments, as in ('DICE', "
                "{'p': 0.7}). If it needs the head, the model must end in one dense layer."
            ) from error
        if self.detector.requires_fit:
            self.detector.fit(DataLoader(TensorDataset(inputs, torch.tensor(rows.label)), _BATCH))

    def score(self, rows: Rows) -> np.ndarray:
        return detector_scores(self.detector, self._inputs(rows).split(_BATCH))

    @property
    def _reads_logits(self) -> bool:
        return issubclass(self.kind, pytorch_ood().api.LogitsDetector)

    def _inputs(self, rows: Rows) -> Tensor:
        return torch.from_numpy(rows.logits if self._reads_logits else rows.features)

    def _arguments(self, rows: Rows, width: int) -> dict[str, Any]:
        """All that a detector might ask for."""
        offered: dict[str, Any] = {"encoder": nn.Identity(), "d": width // 2}
        if self._reads_logits:
            return offered | {"model": nn.Identity()}
        dense = rows.head()
        if dense is None:
            return offered
        weight, bias = map(torch.from_numpy, dense)
        head = nn.utils.skip_init(nn.Linear, weight.shape[1], len(weight))
        head.load_state_dict({"weight": weight, "bias": bias})
        offered |= {"model": head, "head": head, "w": head.weight, "b": head.bias}
        if issubclass(self.kind, pytorch_ood().api.FeatureMapsDetector):
            offered["backbone"] = nn.Unflatten(1, (-1, 1, 1))
            offered["head"] = nn.Sequential(nn.Flatten(), head)
        return offered


def detector_scores(detector: Any, batches: Iterable[Tensor]) -> np.ndarray:
    """A pytorch-ood detector's scores for all batches."""
    return torch.cat([detector.predict(x).detach().cpu() for x in batches]).double().numpy()


def _detector_class(name: str) -> type:
    detectors = vars(pytorch_ood(f"pcx has no score {name!r}. A detector of that name").detector)
    known = {key.lower(): value for key, value in detectors.items() if inspect.isclass(value)}
    found = known.get(name.lower().removeprefix("pytorch-ood/"))
    if found is None:
        close = difflib.get_close_matches(name.lower(), known)
        hint = f" Did you mean {known[close[0]].__name__}?" if close else ""
        raise PCXError(f"Neither pcx nor pytorch-ood has a detector {name!r}.{hint}")
    if found.__name__ in _NEED_IMAGES:
        raise PCXError(
            f"{name} needs the images. In Python, pass it to ood_benchmark as an object built on "
            "the model."
        )
    return found
