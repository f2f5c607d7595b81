"""`PCX.show` and `PCX.neighbours`: pictures for whatever a run has given."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcx.audit.findings import Audit, rows_of_finding
from pcx.concepts.explorer import Explorer
from pcx.concepts.factors.wording import main_factors
from pcx.concepts.inputs import subject_of, training_row
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.explore.classes import title_of
from pcx.explore.space import Space
from pcx.results import Prediction
from pcx.support.devices import host_array
from pcx.views.sheets import Sheet, Shown

_FINDINGS, _OF_EACH, _CLASSES = 5, 6, 10
_WHAT = (
    "Give data set indices, a finding, an audit, a table of samples or factors, or a Prediction."
)


def show(explorer: Explorer, thing: Any, count: int) -> Sheet:
    if isinstance(thing, Audit):
        return _audit(explorer, thing)
    if isinstance(thing, Prediction):
        return _predictions(explorer, thing, count)
    if isinstance(thing, pd.DataFrame) and "samples" in thing:
        return Sheet([_finding(explorer, x, _OF_EACH) for x in thing.head(count).itertuples()])
    if isinstance(thing, pd.Series | tuple) and hasattr(thing, "sentence"):
        return Sheet([_finding(explorer, thing, count)])
    if isinstance(thing, pd.Series) and ("factor" in thing or "index" in thing):
        thing = pd.DataFrame([thing]).pipe(_with_attrs, thing.attrs)
    if isinstance(thing, pd.DataFrame) and "factor" in thing:
        return _factors(explorer, thing.head(count))
    if isinstance(thing, pd.DataFrame):
        if "index" not in thing or ("is_outlier" in thing and "finding" not in thing):
            raise DataError(f"This table does not list training samples. {_WHAT}")
        thing = thing["index"]
    if isinstance(thing, str | Path):
        return _named(explorer, thing, count)
    rows = _rows_of(explorer, thing)
    said = f"The first {count} of {len(rows):,} samples" if len(rows) > count else ""
    return Sheet([(said, _samples(explorer, rows[:count]))])


def _named(explorer: Explorer, name: str | Path, count: int) -> Sheet:
    """A class, a training file, or any other image file."""
    store = explorer.store
    if name in store.classes.names:
        return show(explorer, store.indices[store.targets == store.classes.label(str(name))], count)
    if (row := training_row(explorer, name)) is not None:
        return Sheet([("", _samples(explorer, np.array([row])))])
    if not Path(name).is_file():
        raise DataError(f"{name} is neither a class nor a file. {_WHAT}")
    picture = explorer.training.picture(explorer.model.one_input(Path(name)))
    return Sheet([("", [Shown(picture, str(name))])])


def _with_attrs(table: pd.DataFrame, attrs: dict[Any, Any]) -> pd.DataFrame:
    table.attrs = attrs
    return table


def _rows_of(explorer: Explorer, samples: Any) -> np.ndarray:
    indices = explorer.store.indices
    asked = checked_indices(indices, samples)
    order = np.argsort(indices, kind="stable")
    return order[indices[order].searchsorted(asked)]


def checked_indices(known: np.ndarray, samples: Any) -> np.ndarray:
    """Data set indices, from a list of them or from a mask over the stored rows."""
    try:
        asked = np.atleast_1d(host_array(list(samples) if isinstance(samples, set) else samples))
    except TypeError, ValueError:
        raise DataError(_WHAT) from None
    if asked.dtype == bool and asked.shape == known.shape:
        return known[asked]
    if asked.ndim != 1 or (asked.size and asked.dtype.kind not in "iu"):
        raise DataError(_WHAT)
    if (unknown := np.setdiff1d(asked, known)).size:
        raise DataError(
            f"No training sample has the index {unknown[0]}. sample_table() lists them."
        )
    return asked.astype(int)


def _samples(explorer: Explorer, rows: np.ndarray, places: Any = ()) -> list[Shown]:
    store, training, names = explorer.store, explorer.training, explorer.store.classes.names
    pictures = training.pictures(rows) if training.has_pictures else [None] * len(rows)
    shown = []
    for place, (row, picture) in enumerate(zip(rows, pictures, strict=True)):
        label, predicted = store.targets[row], store.predictions[row]
        caption = f"{store.indices[row]}: {names[label]}"
        caption += f", predicted {names[predicted]}" if predicted != label else ""
        caption += "" if store.files is None else f" ({store.files[row].rpartition('/')[2]})"
        shown.append(Shown(picture, caption, places[place] if place < len(places) else None))
    return shown


def _finding(explorer: Explorer, finding: Any, count: int) -> tuple[str, list[Shown]]:
    search, rows = explorer.fit.search, rows_of_finding(explorer.store, finding)[:count]
    shown = _samples(explorer, rows, search.places_of(finding.samples) if search else ())
    return f"[{finding.kind}] {finding.sentence}", shown


def _audit(explorer: Explorer, audit: Audit) -> Sheet:
    sections = []
    for place, finding in enumerate(audit.findings.head(2 * _FINDINGS).itertuples(), 1):
        text, shown = _finding(explorer, finding, _OF_EACH if place <= _FINDINGS else 0)
        sections.append((f"{place}. {text}", shown))
    return Sheet(sections + [(line, []) for line in audit.closing_lines()])


def _predictions(explorer: Explorer, result: Prediction, count: int) -> Sheet:
    table = result.to_frame().rename(columns={"index": "sample"}).nlargest(count, "p_error")
    data, training, shown = result.origin.data(), explorer.training, []
    source = None if data is None else explorer.model.open(data)
    for row in table.itertuples():
        inputs = None
        if isinstance(source, Indexed):
            inputs = source.load([row.sample]).inputs
        elif hasattr(row, "file"):
            inputs = explorer.model.one_input(row.file)
        picture = (
            training.picture(inputs) if inputs is not None and training.can_draw(inputs) else None
        )
        caption = f"{row.sample}: {row.class_name}, {row.p_error:.0%} risk"
        shown.append(Shown(picture, caption + (", unusual" if row.is_outlier else "")))
    return Sheet([("The predictions that are most likely to be wrong:", shown)])


def _factors(explorer: Explorer, table: pd.DataFrame) -> Sheet:
    if "label" not in table and "label" not in table.attrs:
        raise DataError(f"This table does not say whose factors they are. {_WHAT}")
    factors, sections = explorer.factors, []
    count = _OF_EACH if explorer.training.has_pictures else 0
    for row in table.itertuples():
        label = int(row.label) if "label" in table else table.attrs["label"]
        name, k = explorer.store.classes.names[label], int(row.factor)
        crops = factors.examples(label, [k], count)[k]
        text = f"{name}, {title_of(factors.names(label)[k])}: {row.share:z.0%} of the evidence"
        sections.append((text, [Shown(crop, "") for crop in crops]))
    return Sheet(sections)


def classes(explorer: Explorer) -> Sheet:
    """The first classes, by their main factors if those are fitted, or else by typical samples."""
    factors, sections = explorer.factors, []
    for label in list(explorer.fit.prototypes.mixtures_)[:_CLASSES]:
        members = factors.members(label)
        if label in explorer.fit.factors:
            main = main_factors(
                factors.names(label), factors.of(label).of_class(members)[:-1], _OF_EACH
            )
            crops = factors.examples(label, [name.factor for name in main], 1)
            shown = [Shown(x, text) for name, text in main.items() for x in crops[name.factor]]
        else:
            each = max(1, _OF_EACH // len(members.shares))
            shown = [
                Shown(picture, f"prototype {k}")
                for k in range(min(len(members.shares), _OF_EACH))
                for picture in explorer.training.pictures(members.typical(k, each))
            ]
        sections.append((members.name, shown))
    return Sheet(sections)


def neighbours(explorer: Explorer, x: Any, count: int) -> pd.DataFrame:
    store = explorer.store
    stored, row = store.rows(explorer.layers), training_row(explorer, x)
    asked = explorer.target(*subject_of(explorer, x)).row if row is None else stored[row]
    rows, cosines = Space(stored).neighbours(
        asked, count, -1 if row is None else store.indices[row]
    )
    table = {
        "index": store.indices[rows],
        "label": store.classes.in_data_labels(store.targets[rows]),
        "class_name": np.array(store.classes.names, object)[store.targets[rows]],
        "similarity": cosines,
    }
    return pd.DataFrame(table | ({} if store.files is None else {"file": store.files[rows]}))
