"""The scores of an explanation benchmark, as tables and figures."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd

from pcx.data.batches import NO_LABEL
from pcx.errors import PCXError
from pcx.support.tables import as_markdown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PART = "part_iou:"
_ABOUT_SAMPLE = ["index", "label", "prediction", "file"]
# The columns of the overview, and whether higher is better.
HEADLINES = {
    "accuracy": True, "pointing_peak": True, "pointing_mask": True, "pointing_energy": True,
    "object_iou": True, "part_iou": True, "perturbation": True, "perturbation_dual": False,
    "deletion": False, "jpeg_score_change": False, "misalignment_score_drop": False,
    "randomised_all": False,
}  # fmt: skip


class Pictures(NamedTuple):
    """Each sample's image and combined map, in 8 bits."""

    images: list[np.ndarray]
    maps: list[np.ndarray]

    def add(self, images: Any, maps: Any) -> None:
        for kept, new in zip(self, (images, maps), strict=True):
            kept.extend((255 * values).round().astype(np.uint8) for values in new)


@dataclass(repr=False)
class ExplanationResults:
    """What `explanation_benchmark` returns.

    Attributes
    ----------
    samples : a row for each method and sample
    not_applicable : the reason, for each method and metric that has no scores
    completeness : of each method with topics
    """

    samples: pd.DataFrame = field(default_factory=pd.DataFrame)
    not_applicable: dict[tuple[str, str], str] = field(default_factory=dict)
    completeness: dict[str, float] = field(default_factory=dict)
    pictures: dict[str, Pictures] = field(default_factory=dict)

    def _grouped(self) -> Any:
        samples = self.samples
        correct = (samples["label"] == samples["prediction"]).astype(float)
        scores = samples.drop(columns=_ABOUT_SAMPLE, errors="ignore")
        scores.insert(1, "accuracy", correct.where(samples["label"] != NO_LABEL))
        return scores.groupby("method", sort=False)

    @property
    def table(self) -> pd.DataFrame:
        """The mean of every score, by method. `part_iou` is the mean of all visible parts."""
        grouped = self._grouped()
        table, parts = grouped.mean(), [c for c in self.samples if c.startswith(PART)]
        if parts:
            table["part_iou"] = grouped[parts].sum().sum(axis=1) / grouped[parts].count().sum(
                axis=1
            )
        if self.completeness:
            table["completeness"] = pd.Series(self.completeness)
        return table.drop(columns=parts).dropna(axis=1, how="all")

    @property
    def standard_errors(self) -> pd.DataFrame:
        return self._grouped().sem()

    @property
    def parts(self) -> pd.DataFrame:
        """The mean coverage of each part, by method."""
        means = self._grouped().mean()
        return means[[c for c in means if c.startswith(PART)]].rename(
            columns=lambda c: c[len(PART) :]
        )

    def overview(self) -> pd.DataFrame:
        """The main columns in percent, with n/a where a metric does not apply."""
        table = self.table
        shown = table[[name for name in HEADLINES if name in table]]
        return shown.map(lambda v: "n/a" if np.isnan(v) else f"{100 * v:.1f}").reset_index()

    def notes(self) -> list[str]:
        methods: dict[tuple[str, str], list[str]] = {}
        for (method, metric), reason in self.not_applicable.items():
            methods.setdefault((metric, reason), []).append(method)
        lower = [name for name in self.overview() if HEADLINES.get(name) is False]
        lower = [name.replace("randomised_all", "the size of randomised_all") for name in lower]
        return [
            f"Percent, over {len(self.samples) // len(self.pictures):,} images."
            + (f" Lower is better for {', '.join(lower)}." if lower else ""),
            *(
                f"{m} does not apply to {', '.join(names)}: {why}."
                for (m, why), names in methods.items()
            ),
            *(
                f"The completeness of {name} is {value:.2f}."
                for name, value in self.completeness.items()
            ),
        ]

    def __repr__(self) -> str:
        turned = self.overview().set_index("method").T.rename_axis(columns=None)
        return "\n".join([turned.to_string(), *self.notes()])

    def _repr_html_(self) -> str:
        notes = pd.DataFrame({"": self.notes()}).to_html(index=False, header=False, border=0)
        return self.overview().to_html(index=False) + notes

    def to_markdown(self) -> str:
        return as_markdown(self.overview())

    def plot_parts(self, ax: "Axes | None" = None) -> "Axes":
        from pcx.views.scores import plot_parts

        if self.parts.empty:
            raise PCXError("There is no coverage of parts. Give annotations that have parts.")
        return plot_parts(self.parts, ax)

    def plot_examples(self, method: str, metric: str | None = None, count: int = 6) -> "Figure":
        """The best and the worst samples by one of the overview's metrics."""
        from pcx.views.patches import Column, marked, plot_columns

        if method not in self.pictures:
            raise PCXError(f"There is no method {method!r}. These are: {', '.join(self.pictures)}.")
        own = self.samples[self.samples["method"] == method].reset_index()
        known = [name for name in HEADLINES if name in own and own[name].notna().any()]
        metric = metric or next((n for n in ("pointing_energy", *known) if n in known), None)
        if metric not in known:
            raise PCXError(f"{method} has no scores for {metric!r}. It has: {', '.join(known)}.")
        scores = own[metric].abs() if metric == "randomised_all" else own[metric]
        order = scores.dropna().sort_values(ascending=not HEADLINES[metric])
        count, (images, maps) = min(count, max(1, len(order) // 2)), self.pictures[method]
        columns = [
            Column(
                [marked(images[row] / 255, maps[row] / 255, "heatmap") for row in pair],
                f"best: {order[pair[0]]:.0%}\nworst: {order[pair[1]]:.0%}",
            )
            for pair in zip(order.index[:count], order.index[::-1], strict=False)
        ]
        return plot_columns(f"{method}, by {metric}", ["Best", "Worst"], columns)

    def save_plots(self, folder: str | Path) -> None:
        import matplotlib.pyplot as plt

        Path(folder).mkdir(parents=True, exist_ok=True)
        scored = self.samples.dropna(how="all", subset=[n for n in HEADLINES if n in self.samples])
        figures: Any = {f"examples {m}": self.plot_examples(m) for m in scored["method"].unique()}
        figures |= {} if self.parts.empty else {"parts": self.plot_parts().figure}
        for name, figure in figures.items():
            figure.savefig(Path(folder, f"{quote(name, safe=' ')}.png"), dpi=150)
            plt.close(figure)
