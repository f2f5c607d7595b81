"""What an OOD benchmark has measured."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pcx.errors import PCXError
from pcx.evaluation.metrics import METRICS, resampled
from pcx.support.tables import as_latex, as_markdown, write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEAN = "mean"


class Scores(NamedTuple):
    test: np.ndarray
    ood: dict[str, np.ndarray]


class OODResults:
    """
    Attributes
    ----------
    scores : by (model, detector), the scores of the test set and of each OOD set
    table : a row for each `model`, `detector` and `ood_set` (and their "mean"), with the metrics
        of `ood_metrics`, each with its 95 % bootstrap interval in `..._low` and `..._high`
    """

    def __init__(self, scores: dict[tuple[str, str], Scores], resamples: int = 500) -> None:
        self.scores, rows = scores, []
        for (model, detector), own in scores.items():
            values = resampled(own.test, list(own.ood.values()), resamples)
            for name, draws in zip([*own.ood, MEAN], [*values, values.mean(0)], strict=True):
                row: dict[str, Any] = {"model": model, "detector": detector, "ood_set": name}
                for metric, column in zip(METRICS, draws.T, strict=True):
                    low, high = (
                        np.percentile(column[1:], [2.5, 97.5]) if resamples else [np.nan] * 2
                    )
                    row |= {metric: column[0], f"{metric}_low": low, f"{metric}_high": high}
                rows.append(row)
        self.table = pd.DataFrame(rows)

    def overview(self, metric: str = "auroc") -> pd.DataFrame:
        """One metric, with a row for each model and detector and a column for each OOD set."""
        if metric not in METRICS:
            raise PCXError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}.")
        keys = ["model", "detector"]
        wide = self.table.pivot_table(metric, keys, "ood_set", sort=False).rename_axis(columns=None)
        means = self.table[self.table["ood_set"] == MEAN].set_index(keys)
        low, high = (means[f"{metric}_{end}"].map("{:.2f}".format) for end in ("low", "high"))
        return wide.assign(**{"95% interval": low + " to " + high}).reset_index()

    def to_csv(self, path: str | Path) -> None:
        write_csv(self.table, path)

    def to_markdown(self, metric: str = "auroc") -> str:
        return as_markdown(self.overview(metric))

    def to_latex(self, metric: str = "auroc") -> str:
        return as_latex(self.overview(metric))

    def plot_roc(self, ood_set: str, model: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Every detector's ROC curve for one OOD set; by default for the first model."""
        from pcx.views.scores import plot_roc

        own = self._of_model(model)
        pairs = {name: (s.test, _pick(s.ood, ood_set, "OOD set")) for name, s in own.items()}
        return plot_roc(ood_set, pairs, ax)

    def plot_scores(
        self, detector: str = "pcx", model: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Histograms of one detector's scores."""
        from pcx.views.scores import plot_histograms

        own = _pick(self._of_model(model), detector, "detector")
        return plot_histograms(detector, own.test, own.ood, ax)

    def save_plots(self, folder: str | Path) -> None:
        """For each model, the ROC curves of every OOD set and the histograms of every detector."""
        from matplotlib.figure import Figure

        Path(folder).mkdir(parents=True, exist_ok=True)
        for model in self.table["model"].unique():
            own = self._of_model(model)
            jobs: Any = [("roc", self.plot_roc, name) for name in next(iter(own.values())).ood]
            for kind, draw, name in jobs + [("scores", self.plot_scores, name) for name in own]:
                figure = Figure((6.0, 3.8), layout="constrained")
                draw(name, model, figure.add_subplot())
                figure.savefig(
                    Path(folder, re.sub(r"[^\w.-]", "_", f"{model}-{kind}-{name}.png")), dpi=150
                )

    def _of_model(self, model: str | None) -> dict[str, Scores]:
        nested: dict[str, dict[str, Scores]] = {}
        for (name, detector), scores in self.scores.items():
            nested.setdefault(name, {})[detector] = scores
        return _pick(nested, model or next(iter(nested)), "model")

    def __repr__(self) -> str:
        return f"AUROC\n{self.overview().round(2).to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<p>AUROC</p>{self.overview().round(2).to_html(index=False)}"


def _pick(options: dict[str, Any], name: str, what: str) -> Any:
    if name not in options:
        raise PCXError(f"There is no {what} {name!r}. Choose from {list(options)}.")
    return options[name]
