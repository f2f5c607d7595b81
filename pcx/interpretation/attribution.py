"""Baselines that give one map for the class: Captum's methods, RISE, edges and noise."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pcx.data.classes import Classes
from pcx.data.display import Display
from pcx.data.maps import random_maps, resized, smoothed_maps, unit_range
from pcx.errors import PCXError
from pcx.interpretation.method import Explained, Method
from pcx.interpretation.response import Response, Targets
from pcx.relevance.engine import Engine
from pcx.relevance.signature import plain_logits
from pcx.support.devices import forked_generators, seed_generators

CAPTUM = ("saliency", "smoothgrad", "integrated_gradients", "gradcam", "lime", "shap")
KINDS = (*CAPTUM, "rise", "edges", "random")
_GRID = 7  # LIME, SHAP and RISE hide squares of such a grid


class Attribution(Method):
    """One map for each image. The one unit is the predicted class, scored by its probability.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        The classifier, whose settings are inherited.
    kind : str
        "rise", "edges" or "random"; or with Captum "saliency", "smoothgrad",
        "integrated_gradients", "gradcam", "lime" or "shap".
    layer : str, optional
        The feature map of Grad-CAM. By default that of `model`, or else the last one.
    classes : list or dict, optional
        As for `Method`. By default those of `model`.
    samples : int, default 500
        The number of masks for LIME, SHAP and RISE.
    progress : bool, optional
        As for `Method`. By default as for `model`.
    """

    has_units = False

    def __init__(
        self,
        model: Any,
        kind: str,
        layer: str | None = None,
        classes: Classes = None,
        samples: int = 500,
        *,
        progress: bool | None = None,
    ) -> None:
        if kind not in KINDS:
            raise PCXError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
        if kind in CAPTUM and importlib.util.find_spec("captum") is None:
            raise PCXError(f'{kind} needs Captum. In a clone of pcx: pip install ".[captum]"')
        super().__init__(model, layer, classes, progress=progress)
        self.kind, self.samples, self.is_noise = kind, samples, kind == "random"

    def choose_layers(self, engine: Engine) -> list[str | None]:
        """Name one layer. Only to Grad-CAM does it matter which of several that is."""
        names = self._named_layers()
        if names and self.kind != "gradcam":
            return [names[-1]]
        return super().choose_layers(engine)

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Give the classes' probabilities, as one field `(samples, classes, 1, 1)`."""
        return [logits.softmax(1)[..., None, None]]

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give all weight to the class in `labels`, `(samples, classes)`."""
        return nn.functional.one_hot(labels, response.logits.shape[1]).float()

    def explain(self, data: Any, top: int = 1, display: Display | None = None) -> Explained:
        """Explain as `Method.explain` does, but with one unit whatever `top` is."""
        return super().explain(data, 1, display)

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        """Give the map for each sample's class, `(samples, 1, height, width)`."""
        network = self.engine(x)[0].network
        maps = []
        with self.concept_model.running_on(network.device), forked_generators(network.device):
            for image, label in zip(x.split(1), targets.labels.tolist(), strict=True):
                seed_generators(self.seed(image), network.device)
                maps.append(self._map(network.place(image, fast=False), label).detach().cpu())
        return torch.stack(maps)

    def _map(self, x: Tensor, label: int) -> Tensor:
        if self.kind == "random":
            return random_maps((1, *x.shape[2:]))
        if self.kind == "edges":
            return smoothed_maps(torch.hypot(*torch.gradient(x.mean(1), dim=(1, 2))))
        if self.kind == "rise":
            return unit_range(self._rise(x, label))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input Tensor .* did not already require")
            return self._by_captum(x, label)

    def _rise(self, x: Tensor, label: int) -> Tensor:
        """Smooth random masks, weighted by the class's probability under each."""
        height, width = x.shape[2:]
        step = -(-height // _GRID), -(-width // _GRID)
        weighted, shown = torch.zeros(2, 1, height, width)
        for count in map(len, torch.arange(self.samples).split(50)):
            coarse = (torch.rand(count, _GRID, _GRID) < 0.5).float()
            large = resized(coarse, (height + step[0], width + step[1]), "bilinear")
            shifts = zip(large, *(torch.randint(s, (count,)) for s in step), strict=True)
            masks = torch.stack([m[i : i + height, j : j + width] for m, i, j in shifts])
            chances = self.scores_at(x.cpu() * masks[:, None], label, 0)
            weighted += (masks * chances[:, None, None]).sum(0)
            shown += masks.sum(0)
        return weighted / shown.clamp_min(1e-6)

    def _by_captum(self, x: Tensor, label: int) -> Tensor:
        from captum import attr

        engine, (layer,) = self.engine(x)
        model = self._plain_copy()
        outputs = self.class_map(x).outputs

        def logits(inputs: Tensor) -> Tensor:
            return plain_logits(model, inputs.clone(), engine.network.output)[:, outputs]

        if self.kind == "gradcam":
            if len(layer.shape) != 4 or layer.axis != 1 or layer.name != layer.site.module:
                raise PCXError(f"Grad-CAM needs a channels-first feature map, not {layer.name!r}.")
            coarse = attr.LayerGradCam(logits, model.get_submodule(layer.name)).attribute(
                x, label, relu_attributions=True
            )
            return unit_range(resized(coarse[:, 0], x.shape[2:], "bilinear"))
        squares = resized(torch.arange(_GRID**2.0).view(1, 1, _GRID, _GRID), x.shape[2:], "nearest")
        hiding = {
            "feature_mask": squares.long().to(x.device),
            "n_samples": self.samples,
            "perturbations_per_eval": 10,
        }
        noise = {"nt_samples": 10, "stdevs": 0.2 * float(x.max() - x.min())}
        adapters: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
            "saliency": (attr.Saliency, {}),
            "smoothgrad": (lambda f: attr.NoiseTunnel(attr.Saliency(f)), noise),
            "integrated_gradients": (attr.IntegratedGradients, {"internal_batch_size": 10}),
            "lime": (attr.Lime, hiding),
            "shap": (attr.KernelShap, hiding),
        }
        make, options = adapters[self.kind]
        attributions = make(logits).attribute(x, target=label, **options)
        return smoothed_maps(attributions.sum(1).relu().float())
