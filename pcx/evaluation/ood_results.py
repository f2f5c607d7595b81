"""What an OOD benchmark has measured."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from pcx.errors import PCXError
from pcx.evaluation.metrics import METRICS, resampled
from pcx.support.signed import require_figures, write_figure
from pcx.support.tables import OOD_SCORES, as_latex, as_markdown, write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEAN = "mean"
PLOT_NAMES = ("*-roc-*.png", "*-scores-*.png")


class Scores(NamedTuple):
    """One detector's outlier scores, for the test set and for each OOD set by name."""

    test: np.ndarray
    ood: dict[str, np.ndarray]


class OODResults:
    """The scores and metrics that `ood_benchmark` returns.

    Parameters
    ----------
    scores : dict of (str, str) to Scores
        For each model and detector, the outlier scores of the test set and of each OOD set.
    resamples : int, default=500
        The number of bootstrap resamples. With 0, the intervals are NaN.
    is_wrong : dict of str to ndarray of shape (n_test_samples,), optional
        For each model, which test samples it misclassifies. For a model that is left out, `aurc`
        counts only the OOD samples as errors.

    Attributes
    ----------
    scores : dict of (str, str) to Scores
        The scores as given.
    is_wrong : dict of str to ndarray of shape (n_test_samples,)
        As given. `ood_benchmark` leaves out a model if no test labels match its classes.
    table : DataFrame
        A row for each `model`, `detector` and `ood_set`, and for the "mean" of the OOD sets. It
        has the metrics of `ood_metrics` and the `aurc` of the test and OOD samples together, each
        with its 95 % interval in `..._low` and `..._high`.
    """

    def __init__(
        self,
        scores: dict[tuple[str, str], Scores],
        resamples: int = 500,
        is_wrong: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.scores, self.is_wrong = scores, dict(is_wrong or {})
        rows = []
        for (model, detector), (test, ood) in scores.items():
            values = resampled(
                test, list(ood.values()), resamples, is_wrong=self.is_wrong.get(model)
            )
            for name, draws in zip([*ood, MEAN], [*values, values.mean(0)], strict=True):
                row: dict[str, str | float] = {
                    "model": model,
                    "detector": detector,
                    "ood_set": name,
                }
                for metric, column in zip(METRICS, draws.T, strict=True):
                    low = high = np.nan
                    if resamples:
                        low, high = np.percentile(column[1:], [2.5, 97.5])
                    row |= {metric: column[0], f"{metric}_low": low, f"{metric}_high": high}
                rows.append(row)
        self.table = pd.DataFrame(rows)

    def overview(self, metric: str = "auroc") -> pd.DataFrame:
        """Tabulate one metric for all detectors and OOD sets.

        Parameters
        ----------
        metric : str, default="auroc"
            One of the metrics of `ood_metrics`, or "aurc".

        Returns
        -------
        DataFrame
            A row for each model and detector. It has a column for each OOD set, one for their
            mean, and one for the mean's 95 % interval.
        """
        if metric not in METRICS:
            raise PCXError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}.")
        keys = ["model", "detector"]
        wide = self.table.pivot_table(metric, keys, "ood_set", sort=False).rename_axis(columns=None)
        means = self.table[self.table["ood_set"] == MEAN].set_index(keys)
        low, high = (means[f"{metric}_{end}"].map("{:.2f}".format) for end in ("low", "high"))
        return wide.assign(**{"95% interval": low + " to " + high}).reset_index()

    def to_csv(self, path: str | Path) -> None:
        """Write `table`, with all metrics and intervals, as a CSV file.

        Parameters
        ----------
        path : str or Path
            The file to write.
        """
        write_csv(self.table, path, OOD_SCORES)

    def to_markdown(self, metric: str = "auroc") -> str:
        """Format the `overview` of one metric as Markdown.

        Parameters
        ----------
        metric : str, default="auroc"
            One of the metrics of `ood_metrics`, or "aurc".

        Returns
        -------
        str
            The table, rounded to two decimals.
        """
        return as_markdown(self.overview(metric))

    def to_latex(self, metric: str = "auroc") -> str:
        """Format the `overview` of one metric as LaTeX.

        Parameters
        ----------
        metric : str, default="auroc"
            One of the metrics of `ood_metrics`, or "aurc".

        Returns
        -------
        str
            The table, rounded to two decimals.
        """
        return as_latex(self.overview(metric))

    def plot_roc(self, ood_set: str, model: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw every detector's ROC curve for one OOD set.

        Parameters
        ----------
        ood_set : str
            The name of the OOD set.
        model : str or None, default=None
            The name of the model; by default the first.
        ax : Axes or None, default=None
            The axes to draw in; by default those of a new figure.

        Returns
        -------
        Axes
            The axes with the curves.
        """
        from pcx.views.scores import plot_roc

        pairs = {
            detector: (scores.test, _pick(scores.ood, ood_set, "OOD set"))
            for detector, scores in self._of_model(model).items()
        }
        return plot_roc(ood_set, pairs, ax)

    def plot_scores(
        self, detector: str = "pcx", model: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw histograms of one detector's scores, for the test set and each OOD set.

        Parameters
        ----------
        detector : str, default="pcx"
            The name of the detector.
        model : str or None, default=None
            The name of the model; by default the first.
        ax : Axes or None, default=None
            The axes to draw in; by default those of a new figure.

        Returns
        -------
        Axes
            The axes with the histograms.
        """
        from pcx.views.scores import plot_histograms

        scores = _pick(self._of_model(model), detector, "detector")
        return plot_histograms(detector, scores.test, scores.ood, ax)

    def save_plots(self, folder: str | Path) -> None:
        """Save each model's ROC curves for every OOD set, and histograms for every detector.

        Parameters
        ----------
        folder : str or Path
            The folder for the PNG files. It is made if necessary.
        """
        from matplotlib.figure import Figure

        def save(kind: str, draw: Callable[..., "Axes"], name: str, model: str) -> None:
            figure = Figure((6.0, 3.8), layout="constrained")
            draw(name, model, figure.add_subplot())
            file = re.sub(r"[^\w.-]", "_", f"{model}-{kind}-{name}.png")
            write_figure(figure, Path(folder, file))

        require_figures(Path(folder), PLOT_NAMES)
        for model in self.table["model"].unique():
            by_detector = self._of_model(model)
            for ood_set in next(iter(by_detector.values())).ood:
                save("roc", self.plot_roc, ood_set, model)
            for detector in by_detector:
                save("scores", self.plot_scores, detector, model)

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
