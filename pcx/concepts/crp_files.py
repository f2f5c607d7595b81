"""The reference index, in the files that zennit-crp's `FeatureVisualization` reads."""

from pathlib import Path

import numpy as np

from pcx.concepts.ranking import By, rank
from pcx.prototypes.matching import by_class
from pcx.store.reader import RelevanceStore
from pcx.support.signed import write_array

_SAMPLES = 40
_MODES: dict[By, str] = {"relevance": "Rel", "activation": "Act"}


def export_crp(store: RelevanceStore, folder: str | Path) -> None:
    """Write each concept's reference samples in the files that zennit-crp reads.

    They are its default lists: by the sum over positions, normalised within each sample.

    Parameters
    ----------
    store : RelevanceStore
        Every layer of it is written.
    folder : str or Path
        The folder to give to `FeatureVisualization(..., path=folder)`.
    """
    classes = dict(by_class(store.targets))
    for by, mode in _MODES.items():
        overall, per_class = (Path(folder, f"{mode}{kind}_sum_normed") for kind in ("Max", "Stats"))
        for layer in store.layers:
            _write(store, layer, by, None, overall / f"{layer}_")
            for label, rows in classes.items():
                _write(store, layer, by, rows, per_class / layer / f"{label}_")
        write_array(list(classes), per_class / "targets.npy")


def _write(store: RelevanceStore, layer: str, by: By, rows: np.ndarray | None, stem: Path) -> None:
    best = rank(store, layer, slice(None), _SAMPLES, by, rows, as_shares=True)
    needed, places = np.unique(best.rows, return_inverse=True)
    peaks = store.by_concept(layer, f"{by}_peaks", needed)
    positions = np.take_along_axis(peaks, places.reshape(best.rows.shape), 0).astype(np.int64)
    for name, values in {
        "data": store.indices[best.rows],
        "rel": best.values,
        "rf": positions,
    }.items():
        write_array(values, Path(f"{stem}{name}.npy"))
