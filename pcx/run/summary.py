"""A fit in a few lines and one table."""

import html
from typing import NamedTuple

import numpy as np
import pandas as pd

from pcx.data.batches import NO_LABEL
from pcx.memorisation import may_have_memorised
from pcx.prototypes.crossfit import FEW_SAMPLES
from pcx.prototypes.fitting import Fit, usable
from pcx.store.reader import RelevanceStore

_CALIBRATIONS = {
    "held-out": "held-out samples",
    "cross-fitted": "cross-fitted training samples",
    "cross-fitted, shifted": "cross-fitted training samples, shifted towards their changed views",
    "cross-fitted views": "cross-fitted, changed views of the training images, which the network "
    "has memorised",
}


class Summary(NamedTuple):
    lines: list[str]
    classes: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join([*self.lines, self.classes.to_string(index=False, max_rows=24)])

    def _repr_html_(self) -> str:
        text = "<br>".join(map(html.escape, self.lines))
        return f"<p>{text}</p>{self.classes.to_html(index=False, max_rows=24)}"


def summarise(store: RelevanceStore, fit: Fit, rate: float, asked: list[int | None]) -> Summary:
    """`asked` is the number of prototypes that was asked for, by label."""
    total, mixtures = len(store.classes), fit.bank.mixtures
    samples = np.bincount(store.targets, minlength=total)
    used = np.bincount(store.targets[usable(store, fit.layer)], minlength=total)
    counts = [len(mixtures.means(c)) if c in mixtures else 0 for c in range(total)]
    classes = pd.DataFrame(
        {
            "label": range(total),
            "class": store.classes.names,
            "samples": samples,
            "used": used,
            "prototypes": counts,
            "note": list(map(_note, used, counts, asked)),
        }
    )
    classes = classes[(samples > 0) | (total <= 2 * np.count_nonzero(samples))]
    concepts = store.n_concepts(fit.layer)
    labelled = store.labels != NO_LABEL
    basis = "fitted by predicted class"
    if store.fingerprint["target"] == "label" and labelled.any():
        basis = f"{(store.labels == store.predictions)[labelled].mean():.1%} predicted correctly"
    calibration = fit.calibration
    lines = [
        f"PCX at {fit.layer} ({concepts:,} concepts, {store.fingerprint['composite']}): "
        f"{sum(counts):,} prototypes in {len(mixtures):,} of {total:,} classes",
        f"{len(store):,} samples, {basis}",
        f"False-alarm rate {100 * rate:g}%, from {len(calibration.scores):,} "
        f"{_CALIBRATIONS[calibration.kind]}",
    ]
    if not calibration.can_flag(rate):
        lines.append("That is too few to flag anything at this rate. Calibrate on more samples.")
    if calibration.kind != "held-out" and may_have_memorised(store):
        lines.append(
            "Training accuracy is near 100%: for a guaranteed rate, calibrate on new data."
        )
    weak = classes[classes["used"] < FEW_SAMPLES]["class"].tolist()
    if weak:
        more = f" and {len(weak) - 20:,} more" if len(weak) > 20 else ""
        lines.append(f"Fewer than {FEW_SAMPLES} usable samples: {', '.join(weak[:20])}{more}")
    return Summary(lines, classes if classes["note"].any() else classes.drop(columns="note"))


def _note(used: int, count: int, asked: int | None) -> str:
    if not used:
        return "no usable sample: its predictions are flagged"
    if used < FEW_SAMPLES:
        return "few samples: one broad prototype"
    return f"too few samples for {asked}" if asked and count < asked else ""
