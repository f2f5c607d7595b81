"""The OOD benchmark: one pass over the images serves every detector."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import nn
from zennit.core import Composite

from pcx.data.classes import Classes
from pcx.data.opening import open_source
from pcx.data.preprocessing import require_normalisation
from pcx.data.sources import Indexed, Source
from pcx.errors import DataError, PCXError
from pcx.evaluation.detectors import BUILT_IN, Training
from pcx.evaluation.ood_results import MEAN, OODResults, Scores
from pcx.extraction.extract import fill_store
from pcx.extraction.extractor import Extractor, Target, build_extractor
from pcx.interpretation import CODE
from pcx.store.reader import RelevanceStore


def ood_benchmark(
    models: nn.Module | Mapping[str, nn.Module],
    train: Any,
    test: Any,
    ood: Mapping[str, Any],
    *,
    detectors: Sequence[str] | Mapping[str, Any] = tuple(BUILT_IN),
    layer: str | None = None,
    composite: str | Composite = "epsilon",
    classes: Classes = None,
    cache: str | Path | None = None,
    resamples: int = 500,
    device: str | torch.device | None = None,
    precision: str = "float32",
    progress: bool = True,
) -> OODResults:
    """Fit detectors on `train`, and see how well they tell each set in `ood` from `test`.

    Data is anything that `PCX.fit` takes; folders get each model's own preprocessing. A detector
    is a name (built in, or of pytorch-ood), a pair of a pytorch-ood name and its arguments, or a
    pytorch-ood object, which makes passes of its own. Give a mapping to choose their titles.
    Passes are kept in the folder `cache`, and reused when model and data are the same.
    """
    if not isinstance(ood, Mapping) or not ood or MEAN in ood:
        raise DataError(f"ood must map at least one name, other than {MEAN!r}, to its data.")
    if isinstance(models, nn.Module):
        models = {getattr(models, "hub_name", type(models).__name__): models}
    detectors = [detectors] if isinstance(detectors, str) else detectors
    named = detectors if isinstance(detectors, Mapping) else {_title(d): d for d in detectors}
    if len(named) < len(detectors):
        raise PCXError("Two detectors have the same name. Pass a mapping from titles to detectors.")
    makers = {title: _maker(given) for title, given in named.items()}
    if len(models) > 1 and not all(isinstance(d, str | tuple) for d in named.values()):
        raise PCXError("A detector object belongs to one model. Benchmark the models one by one.")
    scores = {}
    for name, model in models.items():
        fitted_on, *sources = (open_source(data, model) for data in (train, test, *ood.values()))
        if None in makers.values() and not all(
            isinstance(s, Indexed) for s in (fitted_on, *sources)
        ):
            raise DataError("CODE and detector objects read the data again, so it is no stream.")
        for source in sources:
            require_normalisation(fitted_on.normalisation, source.normalisation)
        extractor = build_extractor(
            model, fitted_on, [layer], composite=composite, classes=classes, device=device,
            precision=precision, keep_outputs=True,
        )  # fmt: skip
        passed = partial(
            _stored_pass, extractor, cache and Path(cache, quote(name, safe="")), progress
        )
        training = Training(store := passed(fitted_on, "train", "label"), _head(extractor, store))
        titles = ["test", *(f"ood {title}" for title in ood)]
        stores = [passed(s, title, "prediction") for s, title in zip(sources, titles, strict=True)]
        for title, maker in makers.items():
            if maker:
                found: Any = map(maker(training), stores)
            elif isinstance(named[title], str):
                code = CODE(extractor.engine.network.model, layer, extractor.classes.outputs)
                found = map(code.fit(fitted_on).outlier_scores, sources)
            else:
                found = _on_images(named[title], fitted_on, sources)
            inside, *outside = found
            scores[name, title] = Scores(inside, dict(zip(ood, outside, strict=True)))
    return OODResults(scores, resamples)


def _title(detector: Any) -> str:
    if isinstance(detector, tuple):
        return f"{detector[0]}({', '.join(f'{k}={v}' for k, v in detector[1].items())})"
    return detector if isinstance(detector, str) else type(detector).__name__


def _maker(detector: Any) -> Any:
    """What fits this detector on a stored pass; None for one that needs the images."""
    if not isinstance(detector, str | tuple):
        if not callable(getattr(detector, "predict", None)) or isinstance(detector, type):
            raise PCXError(f"{detector!r} is neither a detector's name nor a detector object.")
        return None
    name, options = detector if isinstance(detector, tuple) else (detector, {})
    if isinstance(detector, str) and name.upper() == "CODE":
        return None
    own = {key.lower(): maker for key, maker in BUILT_IN.items()}
    if name.lower() in own and not options:
        return own[name.lower()]
    from pcx.evaluation import pytorch_ood

    return partial(pytorch_ood.on_stored_pass, pytorch_ood.detector_class(name), options)


def _on_images(detector: Any, train: Source, sources: list[Source]) -> list[np.ndarray]:
    from pcx.evaluation import pytorch_ood

    pytorch_ood.fit_on_images(detector, train)
    return [pytorch_ood.score_images(detector, source) for source in sources]


def _stored_pass(
    extractor: Extractor, folder: Any, progress: bool, source: Source, title: str, target: Target
) -> RelevanceStore:
    path = folder and folder / f"{quote(title, safe=' ')}.h5"
    # It is a cache, so a pass for other weights or data is made again, not refused.
    return fill_store(extractor, source, path, target, "if different", True, progress)


def _head(extractor: Extractor, store: RelevanceStore) -> nn.Linear | None:
    """The last dense layer, cut to the data's classes, if it alone makes the logits."""
    if extractor.engine.last_dense is None:
        return None
    weight, bias = extractor.engine.last_dense
    weight, bias = (
        weight.cpu().float(),
        torch.zeros(len(weight)) if bias is None else bias.cpu().float(),
    )
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
    features, logits = (
        torch.from_numpy(store.outputs(k, slice(8))) for k in ("features", "logits")
    )
    if weight.shape != (extractor.engine.n_outputs, features.shape[1]):
        return None
    head = nn.utils.skip_init(nn.Linear, weight.shape[1], len(store.classes))
    head.load_state_dict(
        {"weight": weight[store.classes.outputs], "bias": bias[store.classes.outputs]}
    )
    fits = torch.allclose(head(features), logits, atol=0.03 * float(logits.abs().max()))
    return head if fits else None  # type: ignore[return-value]
