"""The scores of an explanation benchmark, as tables and figures."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote

import numpy as np
import pandas as pd

from pcx.data.labels import NO_LABEL
from pcx.errors import PCXError
from pcx.support.signed import require_figures, write_figure
from pcx.support.tables import as_markdown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PART = "part_iou:"
_ABOUT_SAMPLE = ["index", "label", "prediction", "file"]
# The columns of the overview, and whether higher is better.
HEADLINES = {
    "accuracy": True,
    "pointing_peak": True,
    "pointing_mask": True,
    "pointing_energy": True,
    "object_iou": True,
    "part_iou": True,
    "perturbation": True,
    "perturbation_dual": False,
    "deletion": False,
    "jpeg_score_change": False,
    "misalignment_score_drop": False,
    "randomised_all": False,
}

PLOT_NAMES = ("examples *.png", "parts.png")


class Pictures(NamedTuple):
    """Each sample's image and combined map, in 8 bits."""

    images: list[np.ndarray]
    maps: list[np.ndarray]

    def add(self, images: Any, maps: Any) -> None:
        """Append a batch's images and maps, whose values lie between 0 and 1."""
        for kept, new in zip(self, (images, maps), strict=True):
            kept.extend((255 * values).round().astype(np.uint8) for values in new)


@dataclass(repr=False)
class ExplanationResults:
    """The scores that `explanation_benchmark` returns.

    Attributes
    ----------
    samples : DataFrame
        A row for each method and sample, with a column for each score.
    not_applicable : dict of (str, str) to str
        The reason, for each method and metric that has no scores.
    completeness : dict of str to float
        The completeness of each method that has topics.
    pictures : dict of str to Pictures
        Each method's images and maps, which `plot_examples` draws.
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
        """The mean scores, with a row for each method. `part_iou` pools all visible parts."""
        grouped = self._grouped()
        table = grouped.mean()
        parts = [column for column in self.samples if column.startswith(PART)]
        if parts:
            total = grouped[parts].sum().sum(axis=1)
            visible = grouped[parts].count().sum(axis=1)
            table["part_iou"] = total / visible
        if self.completeness:
            table["completeness"] = pd.Series(self.completeness)
        return table.drop(columns=parts).dropna(axis=1, how="all")

    @property
    def standard_errors(self) -> pd.DataFrame:
        """The standard errors of the mean scores, with a row for each method."""
        return self._grouped().sem()

    @property
    def parts(self) -> pd.DataFrame:
        """The mean coverage, with a row for each method and a column for each part."""
        means = self._grouped().mean()
        parts = [column for column in means if column.startswith(PART)]
        return means[parts].rename(columns=lambda column: column.removeprefix(PART))

    def overview(self) -> pd.DataFrame:
        """Tabulate the main scores for reading.

        Returns
        -------
        DataFrame
            A row for each method. Scores are text, in percent, or "n/a" where they do not apply.
        """
        table = self.table
        shown = table[[name for name in HEADLINES if name in table]]
        return shown.map(lambda v: "n/a" if np.isnan(v) else f"{100 * v:.1f}").reset_index()

    def notes(self) -> list[str]:
        """Explain how to read the `overview`.

        Returns
        -------
        list of str
            Lines that give the unit, say where lower is better, and why scores are missing.
        """
        first = f"Percent, over {len(self.samples) // len(self.pictures):,} images."
        lower = [name for name in self.overview() if HEADLINES.get(name) is False]
        lower = [name.replace("randomised_all", "the size of randomised_all") for name in lower]
        if lower:
            first += f" Lower is better for {', '.join(lower)}."
        notes = [first]
        methods: dict[tuple[str, str], list[str]] = {}
        for (method, metric), reason in self.not_applicable.items():
            methods.setdefault((metric, reason), []).append(method)
        for (metric, reason), names in methods.items():
            notes.append(f"{metric} does not apply to {', '.join(names)}: {reason}.")
        for method, value in self.completeness.items():
            notes.append(f"The completeness of {method} is {value:.2f}.")
        return notes

    def __repr__(self) -> str:
        turned = self.overview().set_index("method").T.rename_axis(columns=None)
        return "\n".join([turned.to_string(), *self.notes()])

    def _repr_html_(self) -> str:
        notes = pd.DataFrame({"": self.notes()}).to_html(index=False, header=False, border=0)
        return self.overview().to_html(index=False) + notes

    def to_markdown(self) -> str:
        """Format the `overview` as Markdown.

        Returns
        -------
        str
            The table.
        """
        return as_markdown(self.overview())

    def plot_parts(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each method's coverage of each part. This needs annotations with parts.

        Parameters
        ----------
        ax : Axes or None, default=None
            The axes to draw in; by default those of a new figure.

        Returns
        -------
        Axes
            The axes, with a row for each part.
        """
        from pcx.views.scores import plot_parts

        if self.parts.empty:
            raise PCXError("There is no coverage of parts. Give annotations that have parts.")
        return plot_parts(self.parts, ax)

    def plot_examples(self, method: str, metric: str | None = None, count: int = 6) -> "Figure":
        """Draw a method's maps for its best and its worst samples.

        Parameters
        ----------
        method : str
            The name of the method.
        metric : str or None, default=None
            The column of the `overview` that ranks the samples. By default it is
            `pointing_energy`, or without annotations the first that has scores.
        count : int, default=6
            The most samples to show of each kind.

        Returns
        -------
        Figure
            A row of the best samples, and one of the worst.
        """
        from pcx.views.patches import Column, marked, plot_columns

        if method not in self.pictures:
            raise PCXError(f"There is no method {method!r}. These are: {', '.join(self.pictures)}.")
        samples = self.samples[self.samples["method"] == method].reset_index()
        known = [name for name in HEADLINES if name in samples and samples[name].notna().any()]
        if not metric and known:
            metric = "pointing_energy" if "pointing_energy" in known else known[0]
        if metric not in known:
            raise PCXError(f"{method} has no scores for {metric!r}. It has: {', '.join(known)}.")
        scores = samples[metric].abs() if metric == "randomised_all" else samples[metric]
        order = scores.dropna().sort_values(ascending=not HEADLINES[metric])
        count = min(count, max(1, len(order) // 2))
        images, maps = self.pictures[method]
        columns = [
            Column(
                [marked(images[row] / 255, maps[row] / 255, "heatmap") for row in pair],
                f"best: {order[pair[0]]:.0%}\nworst: {order[pair[1]]:.0%}",
            )
            for pair in zip(order.index[:count], order.index[::-1], strict=False)
        ]
        return plot_columns(f"{method}, by {metric}", ["Best", "Worst"], columns)

    def save_plots(self, folder: str | Path) -> None:
        """Save each method's examples, and the coverage of parts if there is any.

        Parameters
        ----------
        folder : str or Path
            The folder for the PNG files. It is made if necessary.
        """
        import matplotlib.pyplot as plt

        require_figures(Path(folder), PLOT_NAMES)
        Path(folder).mkdir(parents=True, exist_ok=True)
        metrics = [name for name in HEADLINES if name in self.samples]
        methods = self.samples.dropna(how="all", subset=metrics)["method"].unique()
        figures = {f"examples {method}": self.plot_examples(method) for method in methods}
        if not self.parts.empty:
            figures["parts"] = cast("Figure", self.plot_parts().figure)
        for name, figure in figures.items():
            write_figure(figure, Path(folder, f"{quote(name, safe=' ')}.png"))
            plt.close(figure)
