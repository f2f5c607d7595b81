"""The scores of benchmarks."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from pcx.views import style


def plot_roc(
    title: str, pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], ax: Axes | None
) -> Axes:
    ax = style.axes_or_new(ax, (6.0, 3.8))
    for number, (name, (inside, outside)) in enumerate(pairs.items()):
        truth = np.arange(len(inside) + len(outside)) >= len(inside)
        flagged, caught, _ = roc_curve(truth, np.nan_to_num(np.r_[inside, outside]))
        line = ("-", "--", ":")[number // 8 % 3]
        ax.plot(
            100 * flagged,
            100 * caught,
            line,
            color=style.COLOURS[number % 8],
            label=style.plain(name),
        )
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)  # good detectors differ at the very left
    ax.set_xticks([0, 1, 5, 20, 100], ["0", "1", "5", "20", "100"])
    ax.set(xlabel="In-distribution samples flagged (%)", ylabel="OOD samples caught (%)")
    ax.set(xlim=(0, 100), title=style.plain(title))
    style.legend_beside(ax)
    return ax


def plot_risk_coverage(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the error rate of the accepted predictions against their share."""
    ax = style.axes_or_new(ax, (5.2, 3.6))
    coverage, risk, bound = (100 * table[name] for name in ("coverage", "risk", "risk_at_most"))
    ax.fill_between(coverage, risk, bound, alpha=0.2, linewidth=0, label="up to its 95 % bound")
    ax.plot(coverage, risk, label="measured")
    ax.set(xlim=(0, 100), ylim=(0, 1.3 * bound.iloc[-1]), ylabel="Wrong among the accepted (%)")
    ax.set_xlabel("Predictions accepted, lowest p_error first (%)")
    ax.legend(frameon=False, loc="upper center")
    marks = [20, 40, 60, 80, 100]
    thresholds = np.interp(marks, coverage, table["threshold"])
    top = ax.secondary_xaxis("top")
    top.set_xticks(marks, [f"{threshold:.2g}" for threshold in thresholds])
    top.set_xlabel("Threshold on p_error")
    return ax


def plot_histograms(
    title: str, inside: np.ndarray, sets: Mapping[str, np.ndarray], ax: Axes | None
) -> Axes:
    ax = style.axes_or_new(ax, (6.0, 3.4))
    every = np.concatenate([inside, *sets.values()])
    usual = every[np.abs(every) < 1e30]  # not those of classes without prototypes
    edges = np.histogram_bin_edges(usual, 50, tuple(np.percentile(usual, [0.1, 99.5])))
    ax.hist(
        inside.clip(edges[0], edges[-1]),
        edges.tolist(),
        density=True,
        color="#c8c8c8",
        label="in-distribution",
    )
    for number, (name, scores) in enumerate(sets.items()):
        heights, _ = np.histogram(scores.clip(edges[0], edges[-1]), edges, density=True)
        ax.stairs(
            heights, edges, color=style.COLOURS[number % 8], linewidth=1.5, label=style.plain(name)
        )
    ax.set(xlabel="Outlier score", ylabel="Density", yticks=[], title=style.plain(title))
    style.legend_beside(ax)
    return ax


def plot_parts(coverage: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw a row for each part, and in it a marker for each method."""
    parts = coverage.mean().sort_values().index
    ax = style.axes_or_new(ax, (7.0, 1.2 + 0.28 * len(parts)))
    for number, (name, row) in enumerate(coverage[parts].iterrows()):
        ax.scatter(
            100 * row,
            range(len(parts)),
            label=style.plain(name),
            marker="osD^vP*Xh"[number % 9],
            color=style.COLOURS[number % 8],
            alpha=0.85,
        )
    ax.set_yticks(range(len(parts)), map(style.plain, parts))
    ax.set(xlabel="Intersection over union (%)", xlim=(0, None), title="Coverage of parts")
    ax.grid(axis="y", color="#e6e6e6")
    ax.set_axisbelow(True)
    style.legend_beside(ax)
    return ax


def plot_bars(table: pd.DataFrame) -> Figure:
    """Draw a panel for each column, and in it a bar for each row."""
    size = (1.4 + 2.1 * table.shape[1], 0.9 + 0.35 * len(table))
    figure = plt.figure(figsize=size, layout="constrained", FigureClass=style.SignedFigure)
    axes = figure.subplots(1, table.shape[1], sharey=True)
    colours = [style.GREY] + [style.BLUE] * (len(table) - 1)
    for ax, (name, values) in zip(axes, table.items(), strict=True):
        bars = ax.barh([style.plain(str(row)) for row in table.index], values, color=colours)
        ax.bar_label(bars, fmt="%.1f", padding=2, fontsize=9)
        ax.set_title(name, fontsize=10)
        ax.set(xticks=[])
        ax.margins(x=0.25)
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    return figure
