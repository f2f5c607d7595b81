"""The prototypes behind one prediction: "this looks like that", as the paper says."""

import html
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcx.casebased.inspection.localise import localise, require_localisation
from pcx.casebased.inspection.overview import source_pictures
from pcx.casebased.network import PrototypeNetwork, require_count
from pcx.casebased.parts.heads import LinearHead
from pcx.casebased.parts.tree import END, TreeHead
from pcx.data.batches import main_input
from pcx.data.opening import single_input
from pcx.model.inference import fast_inference

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class CaseExplanation:
    """Why one image gets a class's score. `CaseBasedModel.explain` returns it.

    Attributes
    ----------
    label : int
        The class that is explained.
    class_name : str
        Its name.
    score : float
        The model's output for it.
    bias : float
        The part of `score` that comes from no prototype.
    prototypes : DataFrame
        A row for each prototype, with its `similarity`, `weight` and `points`, most points first.
        The points and `bias` add up to `score`. For a tree the rows are the path, from the root:
        `similarity`, `present`, and as `points` the log-probability of that turn.
    shown : list of int
        The prototypes that have a map.
    maps : ndarray of shape (len(shown), height, width)
        Where each of those is found in the image, from 0 to 1.
    headline : str
        The explanation in one line.
    """

    label: int
    class_name: str
    score: float
    bias: float
    prototypes: pd.DataFrame
    shown: list[int]
    maps: np.ndarray
    headline: str
    _model: PrototypeNetwork = field(kw_only=True)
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
        """Draw the image's patches above the training patches that they are compared with.

        Parameters
        ----------
        view : {"box", "crop", "heatmap"}, default="box"
            How a patch is shown. The box and the crop enclose the top 5 % of its map.

        Returns
        -------
        matplotlib.figure.Figure
            A column for each prototype in `shown`.
        """
        from pcx.views.patches import Column, marked, plot_columns  # matplotlib loads slowly

        if not self.shown:
            return plot_columns(self.headline, ["This"], [Column([self._picture], "")])
        present = self.prototypes.get("present", pd.Series(True, self.shown))
        patches = [
            marked(self._picture, heat, view) if present[j] else self._picture
            for j, heat in zip(self.shown, self.maps, strict=True)
        ]
        model = self._model
        if model.sources is None:
            columns = [Column([p], text) for p, text in zip(patches, self._captions, strict=True)]
            return plot_columns(self.headline, ["This"], columns)
        sources = source_pictures(model, self.shown, self._localisation, view)
        columns = []
        for i, j in enumerate(self.shown):
            source_class = model.class_names[model.sources.label[j]]
            source_class = textwrap.fill(source_class, 20, max_lines=2, placeholder="...")
            columns.append(Column([patches[i], sources[i]], f"{self._captions[i]}\n{source_class}"))
        return plot_columns(self.headline, ["This", "is compared with"], columns)


class _Reasons(NamedTuple):
    """The parts of a `CaseExplanation` that depend on the kind of head."""

    table: pd.DataFrame
    shown: list[int]
    headline: str
    bias: float = 0.0


def explain(
    model: PrototypeNetwork, data: Any, class_: int | str | None, top: int, localisation: str
) -> CaseExplanation:
    """Explain one image. `CaseBasedModel.explain` describes the arguments."""
    require_localisation(localisation)
    require_count("top", top)
    model.require_explainable()
    x = main_input(single_input(model.open(data)))
    with torch.no_grad(), model.evaluating():
        z = fast_inference(model.extractor)(x)
        (output,), (scores,) = model.judge(z)
        label = int(output.argmax()) if class_ is None else model.classes.label(class_)
        if isinstance(model.head, TreeHead):
            reasons = _path_reasons(model, model.head, scores, output, label)
        else:
            reasons = _point_reasons(model, model.head, scores, output, label, top)
        _, cells = model.similarity.nearest(z)
    ids = torch.tensor([reasons.shown], dtype=torch.long, device=z.device)
    maps = localise(model, x, ids, cells.gather(1, ids), localisation, z)
    return CaseExplanation(
        label=label,
        class_name=model.class_names[label],
        score=float(output[label]),
        bias=reasons.bias,
        prototypes=reasons.table,
        shown=reasons.shown,
        maps=maps[0].numpy(),
        headline=reasons.headline,
        _model=model,
        _picture=model.display(x)(x[0]),
        _localisation=localisation,
    )


def _path_reasons(
    model: PrototypeNetwork, head: TreeHead, scores: Tensor, output: Tensor, label: int
) -> _Reasons:
    """Follow a tree's path to the leaf that adds most to the class."""
    leaf = head.leaf_taken(scores[None], model.settings["inference"], label)[0]
    path = head.paths[leaf]
    path = path[path != END]
    ids = path // 2
    points = head.edges(scores[None])[0, path]
    table = _table(ids, similarity=scores[ids], present=path % 2 == 1, points=points)
    chance = output[label].exp() if model.settings["log_probabilities"] else output[label]
    distribution = head.leaves[leaf].softmax(0)
    leaf_class = model.class_names[int(distribution.argmax())]
    headline = (
        f"{model.class_names[label]}: {chance:.0%}. This path, {np.exp(table.points.sum()):.0%} "
        f"likely, ends in {leaf_class} ({distribution.max():.0%})"
    )
    return _Reasons(table, ids.tolist(), headline)


def _point_reasons(
    model: PrototypeNetwork, head: LinearHead, scores: Tensor, output: Tensor, label: int, top: int
) -> _Reasons:
    """Split a linear head's class score into each prototype's points."""
    weights = head.weights()[label].detach()
    points = weights * scores
    ids = points.argsort(descending=True, stable=True)
    table = _table(ids, similarity=scores[ids], weight=weights[ids], points=points[ids])
    support, strongest = model.support(scores, label).sort(descending=True, stable=True)
    shown = strongest[support > 0][:top].tolist()
    if output.any():
        shown_points = table["points"][shown].sum()
        headline = (
            f"{model.class_names[label]}: {output[label]:.2f} points, {shown_points:.2f} from "
            f"these {len(shown)} prototypes and {output[label] - shown_points:.2f} from the rest"
        )
    else:
        headline = "The model abstains: it finds no prototype"
    bias = 0.0 if head.bias is None else float(head.bias[label].detach())
    return _Reasons(table, shown, headline, bias)


def _table(ids: Tensor, **columns: Tensor) -> pd.DataFrame:
    arrays = {name: column.cpu().numpy() for name, column in columns.items()}
    return pd.DataFrame(arrays, pd.Index(ids.tolist(), name="prototype"))
