"""This looks like that: the prototypes behind one prediction."""

import html
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcx.casebased.explaining.localise import localise, require_localisation
from pcx.casebased.explaining.overview import source_pictures
from pcx.casebased.model import CaseBasedModel, require_count
from pcx.casebased.models.prototree import ProtoTree
from pcx.casebased.parts.tree import END
from pcx.data.batches import main_input
from pcx.data.opening import single_input
from pcx.model.inference import fast_inference

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class CaseExplanation:
    """Why one image gets a class's score.

    Attributes
    ----------
    label, class_name, score : the class that is explained, and the model's output for it
    prototypes : a row for each, with its `similarity`, `weight` and `points`, most points first.
        The points and `bias` add up to `score`. For a tree the rows are the path, from the root:
        `similarity`, `present`, and as `points` the log-probability of that turn.
    shown : the prototypes that have `maps`, `(shown, height, width)` in 0 to 1
    """

    label: int
    class_name: str
    score: float
    bias: float
    prototypes: pd.DataFrame
    shown: list[int]
    maps: np.ndarray
    headline: str
    _model: CaseBasedModel = field(kw_only=True)
    _picture: np.ndarray = field(kw_only=True)
    _localisation: str = field(kw_only=True)

    @cached_property
    def _captions(self) -> list[str]:
        rows = self.prototypes.loc[self.shown]
        if "present" in rows:
            return [
                f"prototype {j}\n{'present' if row.present else 'absent'}: {np.exp(row.points):.0%}"
                for j, row in rows.iterrows()
            ]
        return [
            f"prototype {j}\n{row.similarity:.2f} x {row.weight:.2f} = {row.points:.2f}"
            for j, row in rows.iterrows()
        ]

    def __repr__(self) -> str:
        return "\n".join([self.headline, *(text.replace("\n", ": ") for text in self._captions)])

    def _repr_html_(self) -> str:
        table = self.prototypes.loc[self.shown].round(3).to_html()
        return f"<p>{html.escape(self.headline)}</p>{table}"

    def plot(self, view: str = "box") -> "Figure":
        """The image's patches above the prototypes' own, as "box", "crop" or "heatmap"."""
        from pcx.views.patches import Column, marked, plot_columns

        model, rows, columns = self._model, ["This"], []
        present = self.prototypes.get("present", pd.Series(True, self.shown))
        sources = model.sources and source_pictures(model, self.shown, self._localisation, view)
        for i, (j, heat, caption) in enumerate(
            zip(self.shown, self.maps, self._captions, strict=True)
        ):
            pictures: Any = [marked(self._picture, heat, view) if present[j] else self._picture]
            if model.sources and sources:
                rows, name = ["This", "is compared with"], model.class_names[model.sources.label[j]]
                pictures.append(sources[i])
                caption += f"\n{textwrap.fill(name, 20, max_lines=2, placeholder='...')}"
            columns.append(Column(pictures, caption))
        return plot_columns(self.headline, rows, columns or [Column([self._picture], "")])


def points_of(model: CaseBasedModel, scores: Tensor, label: int) -> pd.DataFrame:
    """The table of a `CaseExplanation`, from one image's prototype scores."""
    if isinstance(model, ProtoTree):
        path = model.head.paths[model.leaf_taken(scores[None], label)[0]]
        path = path[path != END]
        ids = path // 2
        columns = {"present": path % 2 == 1, "points": model.head.edges(scores[None])[0, path]}
    else:
        weights = model.head.weights()[label].detach()
        ids = (weights * scores).argsort(descending=True, stable=True)
        columns = {"weight": weights[ids], "points": (weights * scores)[ids]}
    table = {k: v.cpu().numpy() for k, v in {"similarity": scores[ids], **columns}.items()}
    return pd.DataFrame(table, pd.Index(ids.tolist(), name="prototype"))


def explain(
    model: CaseBasedModel, data: Any, class_: int | str | None, top: int, localisation: str
) -> CaseExplanation:
    require_localisation(localisation)
    require_count("top", top)
    model.require_explainable()
    x = main_input(single_input(model.open(data)))
    with torch.no_grad(), model.evaluating():
        z = fast_inference(model.extractor)(x)
        (output,), (scores,) = model.judge(z)
        label = int(output.argmax()) if class_ is None else model.classes.label(class_)
        table, name = points_of(model, scores, label), model.class_names[label]
        cells = model.similarity.nearest(z)[1]
    bias = 0.0
    if isinstance(model, ProtoTree):
        shown = table.index.tolist()
        leaf = model.head.leaves[model.leaf_taken(scores[None], label)[0]].softmax(0)
        chance = output[label].exp() if model.settings["log_probabilities"] else output[label]
        headline = (
            f"{name}: {chance:.0%}. This path, {np.exp(table.points.sum()):.0%} likely, "
            f"ends in {model.class_names[int(leaf.argmax())]} ({leaf.max():.0%})"
        )
    else:
        support, best = model.support(scores, label).sort(descending=True, stable=True)
        shown = best[support > 0][:top].tolist()
        bias = 0.0 if model.head.bias is None else float(model.head.bias[label].detach())
        own = table["points"][shown].sum()
        headline = (
            f"{name}: {output[label]:.2f} points, {own:.2f} from these {len(shown)} prototypes and "
            f"{output[label] - own:.2f} from the rest"
        )
        headline = headline if output.any() else "The model abstains: it finds no prototype"
    ids = torch.tensor([shown], dtype=torch.long, device=z.device)
    maps = localise(model, x, ids, cells.gather(1, ids), localisation, z)[0].numpy()
    return CaseExplanation(
        label, name, float(output[label]), bias, table, shown, maps, headline,
        _model=model, _picture=model.display(x)(x[0]), _localisation=localisation,
    )  # fmt: skip
