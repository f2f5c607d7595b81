"""A fit in a few lines and one table."""

import html
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcx.data.labels import NO_LABEL
from pcx.prototypes.crossfit import FEW_SAMPLES
from pcx.prototypes.selection import by_label
from pcx.run.fit import Fit
from pcx.run.wording import words_for
from pcx.store.reader import RelevanceStore

_CALIBRATIONS = {  # the last two occur in format version 1 only
    "held-out": "held-out samples",
    "cross-fitted": "cross-fitted training samples",
    "cross-fitted, shifted": "cross-fitted training samples, shifted towards their changed views",
    "cross-fitted views": "cross-fitted, changed views of the training images, which the network "
    "has memorised",
}


class Summary(NamedTuple):
    """A fit in a few `lines`, and the table `classes` with a row for each class."""

    lines: list[str]
    classes: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join([*self.lines, self.classes.to_string(index=False, max_rows=24)])

    def _repr_html_(self) -> str:
        text = "<br>".join(map(html.escape, self.lines))
        return f"<p>{text}</p>{self.classes.to_html(index=False, max_rows=24)}"


def summarise(store: RelevanceStore, fit: Fit, rate: float, n_prototypes: Any) -> Summary:
    """The summary of a fit with this false-alarm rate, for which `n_prototypes` was asked."""
    total, mixtures = len(store.classes), fit.prototypes.mixtures_
    asked = by_label(n_prototypes, store.classes)
    if not isinstance(asked, Mapping):
        asked = dict.fromkeys(range(total), asked)
    samples = np.bincount(store.targets, minlength=total)
    used = np.bincount(store.targets[fit.usable(store)], minlength=total)
    counts = [len(mixtures.means(c)) if c in mixtures else 0 for c in range(total)]
    classes = pd.DataFrame(
        {
            "label": range(total),
            "class": store.classes.names,
            "samples": samples,
            "used": used,
            "prototypes": counts,
            "note": [_note(int(used[c]), counts[c], asked.get(c), fit) for c in range(total)],
        }
    )
    classes = classes[(samples > 0) | (total <= 2 * np.count_nonzero(samples))]
    concepts = store.n_concepts(fit.layers)
    layers = " and ".join(fit.layers)
    labelled = store.labels != NO_LABEL
    basis = "fitted by predicted class"
    if store.fingerprint["target"] == "label" and labelled.any():
        what = words_for(store).right if store.fingerprint.get("task") else "predicted correctly"
        basis = f"{store.is_correct[labelled].mean():.1%} {what}"
    calibration = fit.calibration
    task = "" if store.task_name in ("classification", "custom") else f" for {store.task_name}"
    lines = [
        f"PCX{task} at {layers} ({concepts:,} concepts, {store.fingerprint['composite']}): "
        f"{sum(counts):,} prototypes in {len(mixtures):,} of {total:,} classes",
        f"{_size(store)}, {basis}",
        f"False-alarm rate {100 * rate:g}%, from {len(calibration.scores):,} "
        f"{_CALIBRATIONS[calibration.kind]}",
    ]
    if fit.score is None and not fit.is_held_out and fit.tests.trust[0] < 0.5:
        lines.append(
            "The network may have memorised its samples, so relevance counts little in "
            "verdicts. For a guaranteed rate and a better p_error, calibrate on new data."
        )
    if fit.score is not None:
        lines.append(f"Verdicts by the score {fit.score.title}")
    if not calibration.can_flag(rate):
        lines.append("That is too few to flag anything at this rate. Calibrate on more samples.")
    weak = classes[classes["used"] < FEW_SAMPLES]["class"].tolist()
    if weak and store.has("samples/box"):  # most of a detector's classes are rare
        lines.append(
            f"{len(weak):,} classes have fewer than {FEW_SAMPLES} usable {words_for(store).many}."
        )
        classes = classes.sort_values("samples", ascending=False, kind="stable")
    elif weak:
        more = f" and {len(weak) - 20:,} more" if len(weak) > 20 else ""
        lines.append(f"Fewer than {FEW_SAMPLES} usable samples: {', '.join(weak[:20])}{more}")
    if store.has("samples/box"):
        lines.append(words_for(store).caveat)
    return Summary(lines, classes if classes["note"].any() else classes.drop(columns="note"))


def _size(store: RelevanceStore) -> str:
    samples, rows = f"{len(store.sample_indices):,} samples", words_for(store).many
    return f"{samples} with {len(store):,} {rows}" if store.fingerprint.get("task") else samples


def _note(used: int, count: int, asked: int | str | None, fit: Fit) -> str:
    if not used:
        fate = "flagged" if fit.tests.needs_prototypes else "judged without prototypes"
        return f"no usable sample: its predictions are {fate}"
    if used < FEW_SAMPLES:
        return "few samples: one broad prototype"
    if asked is None or isinstance(asked, str) or count >= asked:
        return ""
    return f"too few samples for {asked}"
